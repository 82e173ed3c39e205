"""What each task of one executor asks for."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Set

from ..utilities.claims.record import LEASE
from ..utilities.policy import words
from ..utilities.policy.request import Request, TorchFit
from ..utilities.policy.safety import Flaw
from ..utilities.search.claimant import Claimant
from ..utilities.search.survey import TooFewVisible
from ..utilities.system import locks
from ..utilities.system.processes import own_program
from ..utilities.vendors.base import Vendor
from .parcels import pack
from .task import Order


class Demand:
    """Creating one raises if the request can never be met. Without a vendor, tasks run on the CPU."""

    def __init__(self, vendor: Vendor | None, request: Request, is_named: bool) -> None:
        self._order = Order(pack(vendor), is_named, request, own_program(), list(sys.argv), os.getpid())
        self._shared_out: Set[str] | None = None  # Where there are no claims, the devices to deal to tasks.
        if vendor is None:
            return
        flaws = _flaws_of_devices(vendor, request)
        suitable = {device_id for device_id, flaw in flaws.items() if flaw is None}
        if not locks.CAN_LOCK:
            self._shared_out = suitable
            request = request._replace(kind=LEASE)
        elif Flaw.TORCH_CANNOT_RUN in flaws.values():  # Finding that out is too slow to repeat for each task.
            request = request._replace(among=suitable)
        self._order = self._order._replace(request=request._replace(timeout=math.inf))

    def order_beside(self, taken: Set[str]) -> Order | None:
        """Return the next task's order, or None if it has to wait for those that have `taken` devices."""
        if self._shared_out is None:
            return self._order
        left, request = self._shared_out - taken, self._order.request
        if len(left) < request.fewest:
            return None
        return self._order._replace(request=request._replace(among=left))


def _flaws_of_devices(vendor: Vendor, request: Request) -> dict[str, Flaw | None]:
    claimant = Claimant(vendor, request._replace(torch_fit=TorchFit.REQUIRED), (), None)
    try:
        plan = claimant.plan(claimant.read_devices())
        if needed := plan.needs_passed_over(can_wait=True):
            claimant.retry(needed)
            plan = claimant.plan(claimant.read_devices())
    except TooFewVisible as error:
        raise ValueError(str(error)) from None
    if not plan.is_possible():
        raise words.shortage(plan, words.Spelling())
    return {
        verdict.device.id: verdict.refusal
        if isinstance(verdict.refusal, Flaw) and not verdict.device.starting
        else None
        for verdict in plan.verdicts
    }
