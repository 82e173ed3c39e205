"""Get devices for a request, waiting in the queue if it allows that."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Sequence

from ..claims.entry import Entry
from ..claims.record import LEASE, Record
from ..exceptions import DevicesUnavailableError, HostError
from ..policy import words
from ..policy.plan import Plan, offered_devices
from ..policy.queue import leaders_of
from ..policy.request import Request
from ..units import plural
from ..vendors.base import Vendor
from . import holdings, ranks
from .attempt import attempt
from .claimant import Claimant
from .holding import Grant
from .introspection import describe_caller
from .scanning import known_inventory
from .sleeping import await_change, follow
from .survey import TooFewVisible

_TELL_AFTER_SECONDS = 5.0
# A job's memory can outlast its claim. That moment must not cost a large waiter its turn.
_STUCK_AFTER_SECONDS = 2.0
_FAULT_RETRY_SECONDS = 1.0
_FAULT_KEEPS_TURN_SECONDS = 15.0  # After that others pass, since the fault may be this waiter's alone.
_LONGEST_FAULT_SECONDS = 600.0


class Observer:
    """Is told how a wait goes. Its methods must return at once, and may raise to end the wait."""

    def on_place(self, place: int, waiting_for: str) -> None:
        """The place in the queue, or what stands in the way, may have changed."""

    def on_tick(self, plan: Plan) -> None:
        """Called at least once a second, other than during a driver call."""


class TellOnce(Observer):
    """Says who is in the way, once a wait has lasted long enough to look like a hang."""

    def __init__(self) -> None:
        self._tell_at = time.monotonic() + _TELL_AFTER_SECONDS

    def on_tick(self, plan: Plan) -> None:
        if time.monotonic() >= self._tell_at:
            import logging

            self._tell_at = math.inf
            # From a thread, since stderr may be a terminal under Ctrl-S.
            tell = logging.getLogger("anydevice").warning
            threading.Thread(target=tell, args=(words.who_is_in_the_way(plan),), daemon=True).start()


def acquire(
    vendor: Vendor,
    request: Request,
    observer: Observer | None = None,
    command: Sequence[str] = (),
    name: str | None = None,
) -> Grant | Plan:
    """Return the devices, or the plan that explains why there are none once the time is up.

    `command` is the job that this process will become, and `name` is what others are shown in its place.
    """
    claimant = Claimant(vendor, request, command, name)
    try:
        outcome = _replay(claimant) or _Waiter(claimant, observer or TellOnce()).run()
    except TooFewVisible as error:
        raise ValueError(str(error)) from None
    finally:
        claimant.ticket.take_down()
    if isinstance(outcome, Plan):
        ranks.remember(request)
        return outcome
    offered = offered_devices(outcome.inventory, request)
    try:
        ranks.warn_about_answer(request, len(outcome.devices), len(offered), command)
    except Warning:  # Under `python -W error`, the caller never gets the devices.
        holdings.release(outcome.holding)
        raise
    return outcome


def granted(outcome: Grant | Plan, spelling: words.Spelling | None = None) -> Grant:
    if isinstance(outcome, Plan):
        raise words.shortage(outcome, spelling or words.Spelling())
    return outcome


def _replay(claimant: Claimant) -> Grant | None:
    """Take the answer that rank 0 got at this call, before it started this rank."""
    request = claimant.request
    if not (answer := ranks.replay(request)):
        return None
    if not answer.ids:
        ranks.remember(request)
        raise DevicesUnavailableError(
            "Rank 0 found too few usable GPUs at this call, and the ranks must agree."
        )
    inventory = known_inventory(claimant.vendor)
    if not {device.id for device in offered_devices(inventory, request)}.issuperset(answer.ids):
        return None
    record = claimant.ledger.look(answer.token)
    entry = claimant.ledger.join(record) if record else None
    if entry is None:
        if request.kind != LEASE:
            return None
        # The lease is over, but the ranks must still agree.
        entry = Entry(Record(LEASE, answer.ids, expires=0.0, token=answer.token, granted=True))
    return claimant.settle(entry, inventory, describe_caller(request, inventory))


class _Waiter:
    def __init__(self, claimant: Claimant, observer: Observer) -> None:
        self._claimant, self._observer = claimant, observer
        self._give_up = time.monotonic() + claimant.request.timeout
        self._plan: Plan | None = None  # The latest, once there has been reason to wait.
        self._stuck_at = (
            0.0  # From when on the ticket says so. One that is stuck from the start does at once.
        )
        self._fault_since: float | None = None

    def run(self) -> Grant | Plan:
        while True:
            is_last = time.monotonic() >= self._give_up
            try:
                outcome = attempt(self._claimant, is_last)
                if isinstance(outcome, Grant) or is_last or not self._has_hope(outcome):
                    return outcome
                self._plan = outcome
                self._sleep(outcome)
            except (TooFewVisible, HostError) as fault:
                # What is wrong from the start is for the caller to mend. What goes wrong later may pass.
                may_pass = self._plan is not None or (isinstance(fault, TooFewVisible) and fault.starting)
                if is_last or not may_pass or self._fault_seconds() > _LONGEST_FAULT_SECONDS:
                    raise
                self._sit_out(fault)

    def _has_hope(self, plan: Plan) -> bool:
        """A device that sickens during the wait may recover, as after a reset or a change of partitions."""
        return plan.is_possible() or (
            self._plan is not None and self._fault_seconds() <= _LONGEST_FAULT_SECONDS
        )

    def _fault_seconds(self) -> float:
        if self._fault_since is None:
            self._fault_since = time.monotonic()
        return time.monotonic() - self._fault_since

    def _sleep(self, plan: Plan) -> None:
        claimant, ticket = self._claimant, plan.ticket(self._claimant.identity)
        # A device that it holds or uses may serve this caller and nobody else, so it has to look for itself.
        can_follow = not (
            plan.caller.mine or plan.caller.jobs or plan.caller.contexts or claimant.identity.job
        )
        is_following = can_follow and bool(leaders_of(ticket, plan.ahead))
        is_stuck = self._says_it_is_stuck(not is_following and plan.is_stuck(ticket))
        claimant.ticket.show(ticket, is_stuck)
        if plan.is_possible():
            self._fault_since = None
        if is_following:
            follow(claimant.ledger, ticket, self._give_up, self._tick, self._show_place)
            return
        self._observer.on_place(len(plan.ahead) + 1, words.summary(plan))
        # With a choice left, the attempt has only run out of rounds.
        rest = _FAULT_RETRY_SECONDS if plan.choose() else math.inf
        wake_at = min(time.monotonic() + rest, claimant.next_retry, math.inf if is_stuck else self._stuck_at)
        await_change(claimant, plan, min(self._give_up, wake_at), self._tick)

    def _says_it_is_stuck(self, is_stuck: bool) -> bool:
        now = time.monotonic()
        self._stuck_at = min(self._stuck_at, now + _STUCK_AFTER_SECONDS) if is_stuck else math.inf
        return now >= self._stuck_at

    def _sit_out(self, fault: Exception) -> None:
        self._observer.on_place(len(self._plan.ahead) + 1 if self._plan else 1, f"a fault to pass. {fault}")
        self._claimant.ticket.is_silent = self._fault_seconds() > _FAULT_KEEPS_TURN_SECONDS
        with contextlib.suppress(
            HostError
        ):  # A deleted ticket cannot be posted again while the disk is full.
            self._tick()
        time.sleep(max(0, min(_FAULT_RETRY_SECONDS, self._give_up - time.monotonic())))

    def _tick(self) -> None:
        self._claimant.ticket.beat()
        if self._plan:
            self._observer.on_tick(self._plan)

    def _show_place(self, place: int) -> None:
        self._observer.on_place(place, f"{plural(self._claimant.request.fewest, 'GPU')}; others asked first")
