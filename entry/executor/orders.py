"""What each task of one executor asks for."""

from __future__ import annotations

import math
import os
import sys

from ..utilities.policy import words
from ..utilities.policy.request import Request
from ..utilities.search.claimant import Claimant, TooFewVisible
from ..utilities.search.own_claims import without_jobs
from ..utilities.system.processes import own_program
from ..utilities.vendors.base import Vendor
from .messages import Order, pack


def order_for(vendor: Vendor | None, request: Request) -> Order:
    """Raises if the request can never be met. Without a vendor, tasks run on the CPU."""
    request = request._replace(needs_torch=True)
    if vendor:
        _check_is_possible(vendor, request)
    return Order(pack(vendor), request._replace(timeout=math.inf), own_program(), list(sys.argv), os.getpid())


def with_callers_leases(order: Order) -> Order:
    """The tasks may borrow what this process has leased for itself, which it would else keep for ever."""
    leases = {claim.token for claim in without_jobs() if claim.is_lease}
    return order._replace(request=order.request._replace(borrowed=leases))


def _check_is_possible(vendor: Vendor, request: Request) -> None:
    claimant = Claimant(vendor, request)
    try:
        plan = claimant.plan(claimant.read_devices())
        if needed := plan.needs_passed_over(can_wait=True):
            claimant.retry(needed)
            plan = claimant.plan(claimant.read_devices())
    except TooFewVisible as error:
        raise ValueError(str(error)) from None
    if not plan.is_possible():
        raise words.shortage(plan, words.OptionNames())
