"""One attempt to get GPUs: read, choose, announce, read again, probe, grant."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..claims.ledger import Entry, Ledger, LedgerError, new_token
from ..claims.orphans import claimed_uuids, tidy
from ..claims.record import TICKET, Record
from ..claims.tickets import watch
from ..exceptions import warn
from ..policy.plan import Plan, make_plan, offered_gpus
from ..policy.queue import ahead_of
from ..policy.request import LEASE, Request
from ..policy.verdicts import OCCUPIED, Verdict, Viewpoint
from ..system import locks
from ..system.children import driver_timeout
from ..system.processes import own_program, printable
from ..units import Size, plural
from ..vendors.device import Gpu
from ..vendors.nvidia.inventory import Inventory, measure_by_probe
from ..vendors.nvidia.probe import Prober
from . import holdings, ranks
from .counting import fresh_inventory

_READING_LIFE_SECONDS = 2.0
_MOST_SECOND_LOOKS = 3


class Grant(NamedTuple):
    inventory: Inventory
    gpus: list[Gpu]
    holding: holdings.Holding


class Claimant:
    """One request's dealings with the ledger, over as many attempts as it takes."""

    def __init__(self, request: Request, command: Sequence[str] = ()) -> None:
        self.request, self.ledger, self._command = request, Ledger(), command
        self.identity = Record(
            TICKET,
            pid=os.getpid(),
            program=printable(os.path.basename(command[0]) if command else own_program()),
            created=time.time(),
            rank=ranks.own_rank(),
        )
        self.is_unrecorded = False
        self.sick: dict[str, Gpu] = {}  # Failed their probe. Trying them at every turn would lose the turn.
        self._is_first_attempt = True
        self._unjoinable: set[str] = set()  # Another process holds these as the same rank.
        holdings.adopt_from_ended_threads()

    def attempt(self, outlast: bool, on_claim: Callable[[], None]) -> Grant | Plan:
        """Return the GPUs, or the plan that shows why they cannot be had now.

        With `outlast`, it first waits for the fate of rivals that are still probing.
        """
        give_up = time.monotonic() + driver_timeout()
        probed = dict(self.sick)
        second_looks = collisions = 0
        with Prober() as prober:
            last_change = self.ledger.last_change()
            inventory = self._read_gpus(lambda: self._use_the_wait(prober))
            stale_at = time.monotonic() + _READING_LIFE_SECONDS
            while True:
                plan = self._plan(inventory, probed)
                siblings = self._siblings(plan.records)
                if grant := self._join(plan, siblings):
                    return grant
                chosen = [] if any(sibling.is_pending for sibling in siblings) else plan.choose()
                pending = [record for record in (*plan.rivals, *siblings) if record.is_pending]
                is_fresh = time.monotonic() < stale_at
                unsure = not chosen or self.request.size == -1
                if unsure and pending and (outlast or siblings) and time.monotonic() < give_up:
                    watch(self.ledger, pending, plan.view.now, give_up)
                elif unsure and second_looks < _MOST_SECOND_LOOKS and self._saw_a_probe(plan, last_change):
                    second_looks += 1
                elif not chosen:
                    return plan
                elif is_fresh:
                    if not (entry := self._announce(plan, chosen)):
                        collisions += 1
                        time.sleep(os.urandom(1)[0] / 255 * 0.002 * 2 ** min(collisions, 6))
                    elif grant := self._prove(entry, plan, chosen, prober, probed, on_claim):
                        return grant
                    continue
                last_change = self.ledger.last_change()
                inventory = self._read_gpus()
                stale_at = time.monotonic() + _READING_LIFE_SECONDS

    def post(self, record: Record) -> Entry:
        """Publish a record. A search can do without the ledger; a reservation cannot."""
        try:
            return self.ledger.post(record)
        except LedgerError as error:
            if self.request.kind != LEASE:
                raise
            self.is_unrecorded = True
            if locks.SUPPORTED:
                _warn_once(f"{error} Until then, another program may be given the same GPUs.")
            return Entry(record._replace(token=new_token()))

    def viewpoint(self, inventory: Inventory) -> Viewpoint:
        view = holdings.viewpoint(inventory.contexts)
        if self.request.kind == LEASE:
            return view
        return Viewpoint(view.now, view.pid, view.ancestors, contexts=view.contexts)  # Always fresh GPUs.

    def _use_the_wait(self, prober: Prober) -> None:
        prober.warm_up(self.request.fewest)
        if self._is_first_attempt:
            self._is_first_attempt = False
            tidy(self.ledger)

    def _read_gpus(self, meanwhile: Callable[[], None] | None = None) -> Inventory:
        inventory = fresh_inventory(meanwhile=meanwhile)
        offered = offered_gpus(inventory, self.request)
        if not offered:
            raise ValueError(f"No GPU is visible. {inventory.problem}")
        if len(offered) < self.request.size:
            mask = os.environ.get("CUDA_VISIBLE_DEVICES")
            under = "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r:.80}"
            sick = "".join(f" {gpu.label} is {gpu.fault}." for gpu in inventory.gpus if not gpu.uuid)
            raise ValueError(
                f"{self.request.size} GPUs were requested, but CUDA shows only "
                f"{plural(len(offered), 'device')}{under}.{sick} Ask for at most {len(offered)}."
            )
        job = ranks.job_key(self.request, [gpu.uuid for gpu in offered], self._command)
        self.identity = self.identity._replace(job=job)
        if all(gpu.measured for gpu in offered):
            return inventory
        return measure_by_probe(inventory, claimed_uuids(self.ledger.read()) | self.sick.keys())

    def _plan(self, inventory: Inventory, probed: dict[str, Gpu]) -> Plan:
        # Of a probe that passed, keep only that fact, if there is a newer reading.
        passed = [
            gpu for gpu in inventory.gpus if gpu.measured and gpu.uuid in probed and probed[gpu.uuid].proven
        ]
        inventory = inventory.updated([*probed.values(), *(gpu._replace(proven=True) for gpu in passed)])
        view, records, request = self.viewpoint(inventory), self.ledger.read(), self.request
        parents = [record.token for record in records if record.token in view.ancestors]
        self.identity = self.identity._replace(parents=parents)
        if request.is_plain and len(offered_gpus(inventory, request)) == 1:
            request = request._replace(allow_busy=True)  # There is nothing to choose.
        # A rank that ended early still shows the others what the job chose.
        ended = [record for record in self._siblings(records) if not record.alive]
        view = view._replace(again=view.again | {uuid for record in ended for uuid in record.gpus})
        ahead = ahead_of(self.identity, records, view.now)
        return make_plan(request, inventory, records, view, ahead, holdings.held_gpus())

    def _siblings(self, records: Sequence[Record]) -> list[Record]:
        """Return the claims that other ranks of this job have made for this same call."""
        job, rank = self.identity.job, self.identity.rank
        return [
            record
            for record in records
            if job and record.job == job and record.rank != rank and record.kind == self.request.kind
            if record.token not in self._unjoinable
        ]

    def _join(self, plan: Plan, siblings: list[Record]) -> Grant | None:
        for sibling in siblings:
            if sibling.granted and (entry := self.ledger.join(sibling)):
                if entry.take_seat(ranks.seat_of(self.identity.rank or "0")):
                    return settle(self.request, plan.inventory, entry, plan.view)
                entry.withdraw()
                self._unjoinable.add(sibling.token)
        return None

    def _saw_a_probe(self, plan: Plan, last_change: int | None) -> bool:
        """Say whether what NVML showed may have been a rival's probe that has since gone."""
        occupied = any(verdict.status == "occupied" and not verdict.rivals for verdict in plan.verdicts)
        return occupied and self.ledger.last_change() != last_change

    def _announce(self, plan: Plan, chosen: list[Verdict]) -> Entry | None:
        """Post the claim and keep it, unless a second look shows that a rival has posted too."""
        request, now = self.request, time.time()
        budget = request.budget or Size()
        entry = self.post(
            self.identity._replace(
                kind=request.kind,
                gpus=[verdict.gpu.uuid for verdict in chosen],
                created=now,
                expires=None if math.isinf(request.hold) else now + request.hold,
                shared=request.budget is not None or any(verdict.status != "usable" for verdict in chosen),
                budgets={v.gpu.uuid: budget.of(v.gpu.total) or 0 for v in chosen if request.budget},
            )
        )
        try:
            # Of two rivals, the later one to post is sure to see the other here.
            records = [record for record in self.ledger.read() if record.token != entry.record.token]
            after = make_plan(plan.request, plan.inventory, records, plan.view._replace(now=time.time()))
            ranks_now = {verdict.gpu.uuid: verdict.rank for verdict in after.verdicts}
            holds = all((ranks_now[v.gpu.uuid] or (math.inf,)) <= (v.rank or ()) for v in chosen)
            if holds and not any(sibling.alive for sibling in self._siblings(records)):
                return entry
        except BaseException:
            entry.withdraw()
            raise
        entry.withdraw()
        return None

    def _prove(
        self,
        entry: Entry,
        plan: Plan,
        chosen: list[Verdict],
        prober: Prober,
        probed: dict[str, Gpu],
        on_claim: Callable[[], None],
    ) -> Grant | None:
        try:
            on_claim()
            known = {*plan.view.contexts, *plan.view.settled}
            results = prober.probe([v.gpu for v in chosen if not v.gpu.proven and v.gpu.uuid not in known])
            probed.update((gpu.uuid, gpu) for gpu in results)
            self.sick.update((gpu.uuid, gpu) for gpu in results if gpu.fault)
            # Without NVML, the probe can be a GPU's first reading, which has yet to be judged.
            unread = {verdict.gpu.uuid for verdict in chosen if not verdict.gpu.measured}
            if all(gpu.proven and gpu.uuid not in unread for gpu in results):
                if not self.request.allow_busy and chosen[0].rank and chosen[0].rank[0] == OCCUPIED:
                    _warn_of_no_choice(chosen[0], plan.inventory)
                entry.grant()
                return settle(self.request, plan.inventory, entry, plan.view)
        except BaseException:
            entry.withdraw()
            raise
        entry.withdraw()
        return None


def settle(request: Request, inventory: Inventory, entry: Entry, view: Viewpoint) -> Grant:
    """Make a granted claim this process's own."""
    gpus = [gpu for gpu in offered_gpus(inventory, request) if gpu.uuid in entry.record.gpus]
    ranks.remember(request, entry.record.token, entry.record.gpus)
    return Grant(inventory, gpus, holdings.keep(entry, view))


def _warn_of_no_choice(only: Verdict, inventory: Inventory) -> None:
    has_others = sum(gpu.permitted for gpu in inventory.gpus) > 1
    hint = " `anydevice run` can reach the other MIG instances." if has_others else ""
    warn(f"{only.gpu.label} is the only visible GPU, so it is returned although it is {only.text}.{hint}")


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)
