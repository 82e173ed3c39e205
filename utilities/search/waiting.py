"""Get devices for a request, waiting in the queue if it allows that."""

from __future__ import annotations

import contextlib
import math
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
from .observers import Observer, TellOnce
from .scanning import known_inventory
from .sleeping import await_change, follow
from .survey import TooFewVisible

# A job's memory can outlast its claim. That moment must not cost a large waiter its turn.
_STUCK_AFTER_SECONDS = 2.0
_FAULT_RETRY_SECONDS = 1.0
_FAULT_KEEPS_TURN_SECONDS = 15.0  # After that others pass, since the fault may be this waiter's alone.
_LONGEST_FAULT_SECONDS = 600.0
_SICK_RELOOK_SECONDS = 300.0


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


class _Spell:
    """How long something has been so without a break."""

    def __init__(self) -> None:
        self.began = math.inf

    def note(self, is_so: bool) -> None:
        self.began = min(self.began, time.monotonic()) if is_so else math.inf

    def has_lasted(self, seconds: float) -> bool:
        return time.monotonic() >= self.began + seconds


class _Waiter:
    def __init__(self, claimant: Claimant, observer: Observer) -> None:
        self._claimant, self._observer = claimant, observer
        self._give_up = time.monotonic() + claimant.request.timeout
        self._plan: Plan | None = None  # The latest, once a ticket has been posted.
        self._stuck, self._fault = _Spell(), _Spell()

    def run(self) -> Grant | Plan:
        while True:
            is_last = time.monotonic() >= self._give_up
            try:
                outcome = attempt(self._claimant, is_last)
                if isinstance(outcome, Grant) or is_last:
                    return outcome
                if not (outcome.is_possible() or self._outlasts_fault()):
                    return outcome
                self._sleep(outcome)
            except (TooFewVisible, HostError) as fault:
                is_starting = isinstance(fault, TooFewVisible) and fault.starting
                if is_last or not self._outlasts_fault(is_starting):
                    raise
                self._sit_out(fault)

    def _outlasts_fault(self, is_starting: bool = False) -> bool:
        """What is wrong from the start is for the caller to mend. What goes wrong later may pass."""
        self._fault.note(True)
        return (self._plan is not None or is_starting) and not self._fault.has_lasted(_LONGEST_FAULT_SECONDS)

    def _sleep(self, plan: Plan) -> None:
        claimant, ticket = self._claimant, plan.ticket(self._claimant.identity)
        is_following = self._can_follow(plan) and bool(leaders_of(ticket, plan.ahead))
        self._stuck.note(not is_following and plan.is_stuck(ticket))
        if self._plan is None:  # A newcomer has no turn to lose, so it needs no grace.
            self._stuck.began -= _STUCK_AFTER_SECONDS
        says_stuck = self._stuck.has_lasted(_STUCK_AFTER_SECONDS)
        claimant.ticket.show(ticket, says_stuck)
        self._plan = plan
        self._fault.note(not plan.is_possible())

        wake_times = [self._give_up, claimant.next_retry]
        if is_following:
            # The leader's mask may hide a sick device, whose recovery would then go unnoticed.
            if any(verdict.device.fault for verdict in plan.verdicts):
                wake_times.append(time.monotonic() + _SICK_RELOOK_SECONDS)
            follow(claimant.ledger, ticket, min(wake_times), self._tick, self._show_place)
            return
        if not says_stuck:
            wake_times.append(self._stuck.began + _STUCK_AFTER_SECONDS)
        if plan.choose():  # The attempt has only run out of rounds.
            wake_times.append(time.monotonic() + _FAULT_RETRY_SECONDS)
        self._observer.on_place(len(plan.ahead) + 1, words.summary(plan))
        await_change(claimant, plan, min(wake_times), self._tick)

    def _can_follow(self, plan: Plan) -> bool:
        """A device that it holds or uses may serve this caller and nobody else, and so may a sick one."""
        caller = plan.caller
        has_own_devices = caller.mine or caller.reserved or caller.jobs or caller.contexts
        return plan.is_possible() and not has_own_devices and not self._claimant.identity.job

    def _sit_out(self, fault: Exception) -> None:
        self._observer.on_place(len(self._plan.ahead) + 1 if self._plan else 1, f"a fault to pass. {fault}")
        self._claimant.ticket.is_silent = self._fault.has_lasted(_FAULT_KEEPS_TURN_SECONDS)
        # A deleted ticket cannot be posted again while the disk is full.
        with contextlib.suppress(HostError):
            self._tick()
        time.sleep(max(0, min(_FAULT_RETRY_SECONDS, self._give_up - time.monotonic())))

    def _tick(self) -> None:
        self._claimant.ticket.beat()
        if self._plan:
            self._observer.on_tick(self._plan)

    def _show_place(self, place: int) -> None:
        self._observer.on_place(place, f"{plural(self._claimant.request.fewest, 'GPU')}; others asked first")
