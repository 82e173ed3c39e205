"""The wait in the queue, as a state machine. `search.sleeping` does what each state asks.

an attempt --+-- got the devices --------------------------------------------> (done)
    ^        +-- failed, and waiting cannot help or the time is up ----------> GIVING_UP
    |        +-- failed, and an earlier waiter needs no more than we do -----> FOLLOWING --+
    |        +-- failed otherwise -------------------------------------------> WATCHING ---+
    |        +-- met a fault that may pass ----------------------------------> SITTING_OUT +
    +------------------------------ on news, or at the step's time ------------------------+
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from ..claims.record import Record
from .plan import Plan
from .queue import leaders_of

_STUCK_AFTER_SECONDS = 2.0  # A job's memory can outlast its claim. That must not cost a waiter its turn.
_RETRY_SECONDS = 1.0
_FAULT_KEEPS_TURN_SECONDS = 15.0  # After that others pass, since the fault may be this waiter's alone.
_LONGEST_FAULT_SECONDS = 600.0
_SICK_RETRY_SECONDS = 300.0


class State(Enum):
    FOLLOWING = auto()  # Watch only the tickets ahead, which costs next to nothing.
    WATCHING = auto()  # Watch the claims in the way, and keep reading the other devices.
    SITTING_OUT = auto()  # The driver or the ledger has failed. Sleep.
    GIVING_UP = auto()


class Step(NamedTuple):
    state: State
    until: float = 0.0  # When to try again at the latest, by the wait's clock.
    lets_others_pass: bool = False


class Wait:
    def __init__(self, timeout: float, clock: Callable[[], float]) -> None:
        self._clock, self._give_up = clock, clock() + timeout
        self.has_queued = False  # Its user sets this once a ticket has been posted.
        self._was_extended = False
        self._stuck_since = self._fault_since = math.inf

    @property
    def is_over(self) -> bool:
        return self._clock() >= self._give_up

    def after_shortage(self, plan: Plan, ticket: Record, was_last: bool) -> Step:
        """`was_last` says that the wait was over when the attempt began."""
        now = self._clock()
        if was_last:
            # `anydevice find` may have printed GPUs that nobody took, and this caller would fail in vain.
            if self._was_extended or not (seconds := plan.seconds_until_served()):
                return Step(State.GIVING_UP)
            self._give_up, self._was_extended = now + seconds, True
        if plan.is_possible():
            self._fault_since = math.inf
        elif not self._outlasts_fault(now):
            return Step(State.GIVING_UP)
        if plan.waits_for_each_other_with(ticket):
            return Step(State.GIVING_UP)
        if _can_follow(plan, ticket):
            self._stuck_since = math.inf
            # The leader's mask may hide a sick device, whose recovery would then go unnoticed.
            is_any_sick = any(verdict.device.fault for verdict in plan.verdicts)
            return Step(State.FOLLOWING, self._within(_SICK_RETRY_SECONDS if is_any_sick else math.inf))
        if not plan.is_stuck(ticket):
            self._stuck_since = math.inf
        else:  # One that was stuck on arrival has never had a turn to keep.
            self._stuck_since = min(self._stuck_since, now) if self.has_queued else -math.inf
        grace = self._stuck_since + _STUCK_AFTER_SECONDS - now
        if plan.choose():  # The attempt has only run out of rounds.
            return Step(State.WATCHING, self._within(_RETRY_SECONDS))
        return Step(State.WATCHING, self._within(grace if grace > 0 else math.inf), grace <= 0)

    def after_fault(self, ends_by_itself: bool = False) -> Step:
        now = self._clock()
        if not self._outlasts_fault(now, ends_by_itself):
            return Step(State.GIVING_UP)
        has_lasted = now - self._fault_since >= _FAULT_KEEPS_TURN_SECONDS
        return Step(State.SITTING_OUT, self._within(_RETRY_SECONDS), has_lasted)

    def _outlasts_fault(self, now: float, ends_by_itself: bool = False) -> bool:
        """What is wrong from the start is for the caller to mend. What goes wrong later may pass."""
        self._fault_since = min(self._fault_since, now)
        return (self.has_queued or ends_by_itself) and now - self._fault_since < _LONGEST_FAULT_SECONDS

    def _within(self, seconds: float) -> float:
        return min(self._give_up, self._clock() + seconds)


def _can_follow(plan: Plan, ticket: Record) -> bool:
    """A device that the caller holds or uses may serve it and nobody else, and so may a sick one."""
    caller = plan.caller
    has_own_devices = caller.own or caller.reserved or caller.pins or caller.jobs or caller.contexts
    is_like_others = plan.is_possible() and not (has_own_devices or ticket.job)
    return is_like_others and bool(leaders_of(ticket, plan.ahead))
