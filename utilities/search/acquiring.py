"""Get devices for a request, making attempts until one succeeds or the time is up."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..claims.ledger import LedgerError, OpenRecord
from ..claims.record import LEASE, Record
from ..exceptions import DevicesUnavailableError, HostError
from ..log import debug
from ..policy.plan import Plan, offered_devices
from ..policy.request import Request
from ..vendors.base import Scan, Vendor
from . import agreement
from .attempt import attempt
from .claimant import Claimant, TooFewVisible, describe_caller
from .own_claims import Claim, undone_on_error
from .scanning import scan

if TYPE_CHECKING:
    from ..policy.words import OptionNames
    from .sleeping import Observer, Waiter


def acquire(
    vendor: Vendor,
    request: Request,
    observer: Observer | None = None,
    command: Sequence[str] = (),
    name: str | None = None,
) -> Claim | Plan:
    """Return the devices, or the plan that explains why there are none once the time is up.

    `command` is the job that this process will become, and `name` is what others are shown in its place.
    """
    debug("searching %s for %s", vendor.name, request)
    claimant = Claimant(vendor, request, command, name)
    with undone_on_error():
        try:
            outcome = _replay(claimant) or _keep_trying(claimant, observer)
        except TooFewVisible as error:
            raise ValueError(str(error)) from None
        except LedgerError as error:
            if request.kind == LEASE and request.hold and not request.lingers:
                raise LedgerError(f"{error} With hold=0, a search only looks.") from None
            raise
        finally:
            claimant.ticket.take_down()
        if isinstance(outcome, Plan):
            agreement.remember(request)
        return outcome


def claim_or_raise(outcome: Claim | Plan, names: OptionNames | None = None) -> Claim:
    if isinstance(outcome, Claim):
        return outcome
    from ..policy.words import OptionNames, shortage
    from .sleeping import explained

    raise shortage(explained(outcome), names or OptionNames())


def _keep_trying(claimant: Claimant, observer: Observer | None) -> Claim | Plan:
    give_up, is_last = time.monotonic() + claimant.request.timeout, not claimant.request.timeout

    @functools.cache
    def waiter() -> Waiter:
        from .sleeping import Waiter

        return Waiter(claimant, observer, give_up)

    while True:
        try:
            outcome = attempt(claimant, is_last)
            if isinstance(outcome, Claim) or not waiter().after_shortage(outcome, is_last):
                return outcome
        except (TooFewVisible, HostError) as fault:
            if is_last or not waiter().after_fault(fault):
                raise
        is_last = waiter().wait.is_over


def _replay(claimant: Claimant) -> Claim | None:
    """Take the answer that rank 0 got at this call, before it started this rank."""
    request = claimant.request
    if not (answer := agreement.replay(request)):
        return None
    token, ids = answer
    debug("rank 0 got %s at this call", ids or "nothing")
    if not ids:
        agreement.remember(request)
        raise DevicesUnavailableError(
            "Rank 0 found too few usable GPUs at this call, and the ranks must agree."
        )
    inventory = scan(claimant.vendor, Scan(usage=False, exact=True))
    if not {device.id for device in offered_devices(inventory, request)}.issuperset(ids):
        return None
    record = claimant.ledger.look(token)
    posted = claimant.ledger.join(record) if record else None
    if posted is None:
        if request.kind != LEASE:
            return None
        # The lease is over, but the ranks must still agree.
        posted = OpenRecord(Record(LEASE, ids, expires=0.0, token=token, granted=True))
    return claimant.settle(posted, inventory, describe_caller(request, inventory, ()))
