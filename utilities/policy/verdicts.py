"""Pure: one GPU, the claims on it and a request give a verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from ..claims.record import Record
from ..units import format_bytes
from ..vendors.device import Gpu
from .occupancy import BUSY, IDLE, LIGHT, LOCKED, Use, judge_use
from .request import LEASE, Request

# The order of preference.
AGAIN, INHERITED, PACKED, FRESH, STIRRED, REPAIR, OWN_IDLE, OCCUPIED = range(8)


class Viewpoint(NamedTuple):
    """How the caller is related to the claims and the GPUs."""

    now: float
    pid: int = 0
    ancestors: Set[str] = frozenset()  # Tokens of the claims that it runs under.
    own: Set[str] = frozenset()  # Tokens of its own claims that it may take again.
    contexts: Mapping[str, int] = {}  # Its memory on each GPU where it has a context.
    again: Set[str] = frozenset()  # GPUs that it got before and has started on, or that its ranks chose.
    settled: Set[str] = frozenset()  # Those of them on which all use is its own job's.


class Verdict(NamedTuple):
    gpu: Gpu
    status: str  # "usable", "occupied", "reserved", "unhealthy" or, for this request, "unsuitable".
    reason: str | None = None
    rank: tuple[float, ...] | None = None  # None if it cannot be had. Lower is better.
    possible: bool = True  # Whether it could ever serve the request.
    rivals: Sequence[Record] = ()
    free: int = 0

    @property
    def text(self) -> str:
        if self.reason is None or self.reason.startswith(self.status):
            return self.reason or self.status
        return f"{self.status}: {self.reason}"


def judge(gpu: Gpu, records: Sequence[Record], request: Request, view: Viewpoint) -> Verdict:
    """`records` are all the leases and reservations that name this GPU, the dead ones too."""
    if gpu.fault or gpu.mode == "prohibited":
        fault = gpu.fault or "its compute mode is prohibited; an administrator can allow it (nvidia-smi -c 0)"
        return Verdict(gpu, "unhealthy", fault, possible=False)
    if flaw := _never_fits(gpu, request):
        return Verdict(gpu, "unsuitable", flaw, possible=False)

    live = [record for record in records if record.blocks(view.now)]
    parents = [record for record in live if record.token in view.ancestors]
    rivals = _rivals(live, parents, view)
    use = judge_use(gpu, view.contexts.get(gpu.uuid), view.pid, [record.pid for record in parents])
    free = None if gpu.free is None else gpu.free + use.own_memory
    reserved = [record for record in rivals if record.kind != LEASE]
    leased = [record for record in rivals if record.kind == LEASE]

    def refuse(status: str, reason: str | None) -> Verdict:
        return Verdict(gpu, status, reason, rivals=rivals)

    if reserved and not _shares_with(gpu, reserved, parents, request):
        return refuse("reserved", "; ".join(record.describe(gpu.uuid, view.now) for record in reserved))
    if gpu.uuid in view.settled or (use.level != LOCKED and (reserved or any(p.shared for p in parents))):
        use = Use(IDLE, None, use.own_memory)  # What is there was accepted when it was claimed.
    if leased:
        level = LOCKED if gpu.mode == "exclusive" else BUSY
        use = Use(level, "; ".join(record.describe(gpu.uuid, view.now) for record in leased), 0)
    if gpu.refusal or use.level == LOCKED or (use.level == BUSY and not request.allow_busy):
        return refuse("occupied", gpu.refusal or use.reason)
    needed = max(size.of(gpu.total) or 0 for size in (request.min_free, request.budget) if size is not None)
    if gpu.measured and needed > (free or 0) and gpu.uuid not in view.settled:
        return refuse("occupied", f"{format_bytes(free or 0)} free, and {format_bytes(needed)} is needed")

    handed_out = max(
        (record.created for record in records if record.was_just_handed_out(view.now)), default=0
    )
    rank: tuple[float, ...]
    reason = use.reason
    if use.level == BUSY:
        rank = OCCUPIED, len(leased)
    elif gpu.uuid in view.again:
        rank = AGAIN, gpu.uuid not in view.contexts
    elif any(record.token in view.own for record in live):
        rank = OWN_IDLE, max(record.created for record in live if record.token in view.own)
    elif parents:
        rank = INHERITED, not reserved, handed_out, use.level
    elif gpu.repair:
        rank, reason = (REPAIR, handed_out), f"{gpu.repair}, so it comes last; reset it when it is idle"
    elif reserved:
        rank = (PACKED,)
    elif use.level == LIGHT or handed_out:
        rank, reason = (STIRRED, handed_out), reason or "just handed out"
    else:
        rank = (FRESH,)
    return Verdict(gpu, "occupied" if use.level == BUSY else "usable", reason, rank, True, rivals, free or 0)


def _never_fits(gpu: Gpu, request: Request) -> str | None:
    if gpu.is_instance and request.size > 1:
        return "a process can use only one MIG instance"
    if request.budget is not None and gpu.mode == "exclusive":
        return "it is in exclusive mode, where jobs cannot share it, so it takes no budget"
    for size in (request.min_free, request.budget):
        if size is None or not any(size):
            continue
        if gpu.capacity is None or (gpu.measured and gpu.free is None):
            return f"its free memory is unknown, and {size} is needed"
        if (size.of(gpu.total) or 0) > gpu.capacity:
            return f"it has {format_bytes(gpu.capacity)} for programs, and {size} is needed"
    return None


def _rivals(live: list[Record], parents: list[Record], view: Viewpoint) -> list[Record]:
    """Return the claims that the caller competes with. Inside a budget, claims compete only there."""
    rivals = [
        record for record in live if record.token not in view.ancestors and record.token not in view.own
    ]
    within = {record.token for record in parents if record.budgets}
    beside = {record.token for record in rivals if record.budgets}
    return [
        record for record in rivals if within.issubset(record.parents) and beside.isdisjoint(record.parents)
    ]


def _shares_with(gpu: Gpu, reserved: list[Record], parents: list[Record], request: Request) -> bool:
    if request.budget is None or not all(gpu.uuid in record.budgets for record in reserved):
        return False
    room = min(
        [gpu.total or 0, *(record.budgets[gpu.uuid] for record in parents if gpu.uuid in record.budgets)]
    )
    return sum(record.budgets[gpu.uuid] for record in reserved) + (request.budget.of(gpu.total) or 0) <= room
