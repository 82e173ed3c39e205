"""One look at the machine on behalf of one request: a verdict on every GPU, and the choice."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from ..claims.orphans import claims_by_gpu
from ..claims.record import Record
from ..exceptions import DevicesUnavailableError, ImpossibleRequestError
from ..vendors.device import Gpu
from ..vendors.nvidia.inventory import Inventory
from .queue import kept_for_others
from .request import LEASE, Request
from .selection import choose
from .verdicts import AGAIN, OWN_IDLE, Verdict, Viewpoint, judge


class Plan(NamedTuple):
    request: Request
    inventory: Inventory
    records: Sequence[Record]
    view: Viewpoint
    verdicts: list[Verdict]  # Before the queue is considered.
    kept: dict[str, Record]  # The GPUs that earlier waiters come first for.
    ahead: Sequence[Record]
    held: Set[str]  # Reserved by the caller, which will not release them while it waits.

    @property
    def standing(self) -> list[Verdict]:
        """The verdicts with the queue considered."""
        return [self._behind_queue(verdict) for verdict in self.verdicts]

    @property
    def rivals(self) -> list[Record]:
        return list({rival.token: rival for verdict in self.verdicts for rival in verdict.rivals}.values())

    def choose(self) -> list[Verdict]:
        return choose(self.standing, self.request.size, self.inventory.links)

    def is_possible(self, hangs_may_pass: bool) -> bool:
        possible = [v for v in self.verdicts if v.possible or (hangs_may_pass and v.gpu.hung)]
        return len(possible) >= self.request.fewest

    def is_stuck(self) -> bool:
        """Say whether the request would stay unmet even if every reservation ended."""
        attainable = [
            verdict
            for verdict in self.verdicts
            if verdict.rank is not None
            or (
                verdict.gpu.uuid not in self.held
                and any(r.kind != LEASE or r.is_pending for r in verdict.rivals)
            )
        ]
        return len(attainable) < self.request.fewest

    def error(self, wait: str = "timeout=", accept: str = "allow_busy=True") -> DevicesUnavailableError:
        request, verdicts = self.request, self.standing
        nameless = [gpu for gpu in self.inventory.gpus if gpu.fault and not gpu.uuid]
        verdicts += [Verdict(gpu, "unhealthy", gpu.fault) for gpu in nameless]
        usable = sum(verdict.rank is not None for verdict in verdicts)
        asked = "1 GPU was" if request.fewest == 1 else f"{request.fewest} GPUs were"
        width = max(len(verdict.gpu.label) for verdict in verdicts)
        lines = [
            f"{asked} requested and {usable} {'is' if usable == 1 else 'are'} usable.",
            *(f"  {verdict.gpu.label:{width}}  {verdict.text}" for verdict in verdicts),
        ]
        reasons = {v.gpu.label if v.gpu.ordinal is None else v.gpu.ordinal: v.text for v in verdicts}
        if not self.is_possible(hangs_may_pass=False):
            lines.append("Waiting would not help. Ask for fewer GPUs or less memory.")
            return ImpossibleRequestError("\n".join(lines), reasons)
        remedy = f"Wait {'longer ' if request.timeout else ''}with {wait}"
        if not request.allow_busy and any(verdict.status == "occupied" for verdict in verdicts):
            remedy += f", or accept a busy GPU with {accept}"
        return DevicesUnavailableError("\n".join([*lines, remedy + "."]), reasons)

    def _behind_queue(self, verdict: Verdict) -> Verdict:
        ticket = self.kept.get(verdict.gpu.uuid)
        if ticket is None or verdict.rank is None or verdict.rank[0] in (AGAIN, OWN_IDLE):
            return verdict
        return verdict._replace(
            status="reserved", reason=f"reserved for {ticket.owner}, who waits", rank=None
        )


def offered_gpus(inventory: Inventory, request: Request) -> list[Gpu]:
    if request.needs_ordinals:
        return inventory.visible
    return inventory.visible + [gpu for gpu in inventory.gpus if gpu.permitted and gpu.ordinal is None]


def make_plan(
    request: Request,
    inventory: Inventory,
    records: Sequence[Record],
    view: Viewpoint,
    ahead: Sequence[Record] = (),
    held: Set[str] = frozenset(),
) -> Plan:
    gpus = offered_gpus(inventory, request)
    claims = claims_by_gpu(gpus, records)
    verdicts = [judge(gpu, claims[gpu.uuid], request, view) for gpu in gpus]
    free = [
        v.gpu.uuid
        for v in verdicts
        if v.status == "usable" and not v.rivals and v.rank and v.rank[0] != AGAIN
    ]
    # The claims that the caller runs under have a queue of their own, which outsiders have no part in.
    parents = {
        r.token: r
        for found in claims.values()
        for r in found
        if r.token in view.ancestors and r.blocks(view.now)
    }
    inherited = {uuid for parent in parents.values() for uuid in parent.gpus}
    budgets = {record.token for record in records if record.alive and record.budgets} - parents.keys()
    competing = [ticket for ticket in ahead if budgets.isdisjoint(ticket.parents)]
    inside = [ticket for ticket in competing if parents.keys() <= set(ticket.parents)]
    outside = [ticket for ticket in competing if not parents.keys() <= set(ticket.parents)]
    kept = kept_for_others(outside, [uuid for uuid in free if uuid not in inherited], {*held, *inherited})
    kept = {uuid: kept[uuid] for uuid in kept.keys() - inherited} | kept_for_others(inside, free, held)
    return Plan(request, inventory, records, view, verdicts, kept, ahead, held)
