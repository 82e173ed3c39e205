"""The facts about one device that bear on one caller. Safety, preference and words all start from these."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from ..claims.record import LEASE, Record
from ..units import GIB
from ..vendors.device import Device
from .occupancy import OwnContext, Use, judge_use

_SMALL_CARD = 4 * GIB
_MUCH_LARGER = 3.75  # Four times, as cards are sold: a T4 of "16 GB" shows 15 GiB.


class Caller(NamedTuple):
    """How the one who asks is related to the claims and the devices."""

    now: float
    pid: int = 0
    user: int | str | None = None
    is_rank: bool = False

    # Claims, by token.
    ancestors: Set[str] = frozenset()  # Those that it runs under.
    borrowed: Set[str] = frozenset()  # Of those, the ones whose holder's use counts against a device.
    own: Set[str] = frozenset()  # This thread's, whose devices it may take again.
    holds: Set[str] = frozenset()  # Those that this process keeps while it waits.
    pins: Set[str] = frozenset()  # Of those, the ones that only this thread can end.
    jobs: Mapping[str, str] = {}  # This process's leases that a job runs under, each with that job's name.

    # Devices, by id.
    at_work_on: Set[str] = frozenset()  # This thread was given them, and has begun to compute since.
    contexts: Mapping[str, int | None] = {}  # See `Inventory.contexts`.
    reserved: Set[str] = frozenset()  # This thread has reserved them, and cannot release them while it waits.
    job_choice: Set[str] = frozenset()  # Another rank, which has ended since, chose them at this call.

    # Processes on the devices, by pid.
    fellow_ranks: Set[int] = frozenset()
    other_users: Set[int] = frozenset()


class Situation(NamedTuple):
    device: Device
    use: Use
    free: int | None  # For this caller, who can have its own memory again.
    parents: Sequence[Record] = ()  # The claims on it that the caller runs under,
    own: Sequence[Record] = ()  # that are the caller's to take again,
    rivals: Sequence[Record] = ()  # and that the caller competes with.
    handed_out: float = 0.0  # When a launcher that has exited last leased it.
    is_at_work: bool = False  # The caller's job computes here under its claim, so all use is accepted.
    is_other_users: bool = False
    is_job_choice: bool = False
    is_weak: bool = False

    @property
    def leases(self) -> list[Record]:
        return [claim for claim in self.rivals if claim.kind == LEASE]

    @property
    def reservations(self) -> list[Record]:
        """The other rivals. One that this version does not understand counts as a reservation."""
        return [claim for claim in self.rivals if claim.kind != LEASE]


def situation_of(
    device: Device, claims: Sequence[Record], caller: Caller, offered: Sequence[Device]
) -> Situation:
    """`claims` are all that name this device, the ended ones too."""
    live = [claim for claim in claims if claim.blocks(caller.now)]
    parents = [claim for claim in live if claim.token in caller.ancestors]
    rivals = [claim for claim in rivals_among(live, caller.ancestors) if claim.token not in caller.own]
    own = [claim for claim in live if claim.token in caller.own]
    is_at_work = device.id in caller.at_work_on and bool(own or caller.is_rank)
    context = OwnContext(caller.pid, caller.contexts[device.id]) if device.id in caller.contexts else None
    launchers = {parent.pid for parent in parents if parent.token not in caller.borrowed}
    use = judge_use(device, context, launchers.union(caller.fellow_ranks))
    recent = [claim.created for claim in claims if claim.was_just_handed_out(caller.now)]
    has_strangers = any(process.pid in caller.other_users for process in device.reading.processes)
    return Situation(
        device=device,
        use=use,
        free=_free_for(caller, device, use, is_at_work),
        parents=parents,
        own=own,
        rivals=rivals,
        handed_out=max(recent, default=0),
        is_at_work=is_at_work,
        is_other_users=has_strangers or any(claim.uid != caller.user for claim in rivals),
        is_job_choice=device.id in caller.job_choice,
        is_weak=is_weak(device, offered),
    )


def scope_of(ancestors: Collection[str], claims: Sequence[Record]) -> str | None:
    """Return the innermost of these claims that something with these ancestors runs under."""
    enclosing = [claim for claim in claims if claim.token in ancestors]
    return max(enclosing, key=lambda claim: claim.created).token if enclosing else None


def rivals_among(live: Sequence[Record], ancestors: Collection[str]) -> list[Record]:
    """Return the claims on one device that a claimant with these ancestors competes with.

    A budget is a device of its own: what runs under it competes only with what also does.
    """
    budgets = [claim for claim in live if claim.budgets]
    scope = scope_of(ancestors, budgets)
    return [each for each in live if each.token not in ancestors and scope_of(each.parents, budgets) == scope]


def _free_for(caller: Caller, device: Device, use: Use, is_at_work: bool) -> int | None:
    reading = device.reading
    if reading.free is None:
        return None
    if is_at_work and caller.is_rank and not caller.fellow_ranks:
        # In a container, nothing tells the other ranks' memory from a stranger's. The ranks must still agree.
        return reading.capacity
    of_ranks = sum(each.memory or 0 for each in reading.processes if each.pid in caller.fellow_ranks)
    return reading.free + use.own + of_ranks


def is_weak(device: Device, beside: Sequence[Device]) -> bool:
    """Say whether it is the processor's graphics beside a card, or a display adapter beside real GPUs."""
    cards = [other for other in beside if not other.integrated]
    if device.integrated:
        return bool(cards)
    largest = max((card.reading.total or 0 for card in cards), default=0)
    return (
        device.reading.total is not None
        and device.reading.total <= _SMALL_CARD
        and largest >= _MUCH_LARGER * device.reading.total
    )
