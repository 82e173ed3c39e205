"""May this caller have this device?"""

from collections.abc import Sequence
from enum import Enum, auto

from ..claims.record import LEASE, Record
from ..vendors.device import NOISE, Condition, Device
from .occupancy import Level
from .request import ALL, Request, may_be_of_model
from .situation import Situation


class Flaw(Enum):
    """Why a device will not serve a request, however long it waits."""

    UNHEALTHY = auto()
    NOT_ASKED_FOR = auto()
    TORCH_CANNOT_RUN = auto()
    ONLY_ALONE = auto()
    TAKES_NO_BUDGET = auto()
    MEMORY_UNKNOWN = auto()
    TOO_SMALL = auto()
    WEAK = auto()


class Obstacle(Enum):
    """Why a device cannot be had now."""

    RESERVED = auto()
    LEASED = auto()
    FULL = auto()
    LOCKED = auto()
    BUSY = auto()
    NO_ROOM = auto()
    KEPT = auto()  # For an earlier waiter. The queue decides that.


def flaw_of(device: Device, request: Request) -> Flaw | None:
    if device.fault:
        return Flaw.UNHEALTHY
    if not is_asked_for(device, request):
        return Flaw.NOT_ASKED_FOR
    if device.torch_problem and request.needs_torch:
        return Flaw.TORCH_CANNOT_RUN
    if device.alone and request.size > 1:
        return Flaw.ONLY_ALONE
    if device.exclusive and request.budget is not None:
        return Flaw.TAKES_NO_BUDGET
    return _memory_flaw(device, request) if request.memory_needs else None


def is_asked_for(device: Device, request: Request) -> bool:
    is_among = request.among is None or device.id in request.among
    return is_among and (not request.models or may_be_of_model(device, request.models))


def _memory_flaw(device: Device, request: Request) -> Flaw | None:
    reading, needs_total = device.reading, request.min_free.share or request.budget
    if reading.total is None and reading.free is not None and not needs_total:
        return None  # A plug-in may know what is free, and not of how much.
    if reading.capacity is None or (reading.measured and reading.free is None):
        return Flaw.MEMORY_UNKNOWN
    return Flaw.TOO_SMALL if request.bytes_needed_on(device) > reading.capacity else None


def leaves_out_weak(request: Request) -> bool:
    """A caller that takes all, reserves or can wait would not want a display adapter, unless it says so."""
    names_it = request.models or request.among is not None or any(request.min_free) or request.allow_busy
    return not names_it and (request.size == ALL or request.kind != LEASE or request.timeout > 0)


def obstacle_of(situation: Situation, request: Request) -> Obstacle | None:
    device, reservations = situation.device, situation.reservations
    may_share = request.allow_busy or (request.has_no_choice and not situation.is_other_users)
    if reservations and not budget_fits(device, request.budget_on(device), reservations, situation.parents):
        return Obstacle.RESERVED
    if device.is_(Condition.FULL):
        return Obstacle.FULL
    if situation.leases and (device.exclusive or not may_share):
        return Obstacle.LEASED
    if situation.use.level is Level.LOCKED and not situation.is_at_work:
        return Obstacle.LOCKED
    if is_busy(situation) and not may_share:
        return Obstacle.BUSY
    if device.reading.measured and request.bytes_needed_on(device) > (situation.free or 0):
        return Obstacle.NO_ROOM
    return None


def is_busy(situation: Situation) -> bool:
    """Heavy use is no obstacle where it is expected: beside budgets, or under a claim that accepted it."""
    was_accepted = any(claim.shared for claim in situation.parents)
    is_expected = was_accepted or situation.is_at_work or situation.reservations
    return situation.use.level is Level.BUSY and not is_expected


def is_crowded(situation: Situation) -> bool:
    """Say whether taking the device means sharing it with someone who did not agree to that."""
    return is_busy(situation) or bool(situation.leases)


def budget_fits(
    device: Device, budget: int | None, rivals: Sequence[Record], parents: Sequence[Record]
) -> bool:
    """Say whether all have budgets, and these fit the card and any budget that they run under."""
    if budget is None or not all(device.id in rival.budgets for rival in rivals):
        return False
    # A job counts as the larger of its budget and its use.
    needed = budget + sum(max(rival.budgets[device.id], rival.uses.get(device.id, 0)) for rival in rivals)
    limits = [parent.budgets[device.id] for parent in parents if device.id in parent.budgets]
    if limits:
        return needed <= min(limits)
    return needed + _unexplained_excess(device, rivals) <= (device.reading.total or 0)


def _unexplained_excess(device: Device, rivals: Sequence[Record]) -> int:
    """In a container, memory cannot be traced to jobs. If it is past their budgets, assume the worst."""
    untraced = [rival.budgets[device.id] for rival in rivals if not rival.uses.get(device.id)]
    memory = (device.reading.used or 0) - sum(rival.uses.get(device.id, 0) for rival in rivals)
    return memory - min(untraced) if untraced and memory > sum(untraced) + NOISE else 0
