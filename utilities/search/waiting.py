"""Get GPUs for a request, waiting in the queue if it allows that."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence

from ..claims.ledger import Entry
from ..claims.record import Record
from ..claims.tickets import Place, watch
from ..exceptions import DevicesUnavailableError
from ..policy.plan import Plan, make_plan, offered_gpus
from ..policy.request import LEASE, Request
from ..system.children import Children
from ..units import plural
from ..vendors.nvidia.inventory import with_place_of
from ..vendors.nvidia.nvml import UsageMonitor
from . import holdings, ranks
from .attempt import Claimant, Grant, settle
from .counting import visible_inventory

# Told the place in the queue, and what stands in the way.
Progress = Callable[[int, str], None]

_REFRESH_SECONDS = 30.0
_BLIND_REFRESH_SECONDS = 3.0
_OWN_JOBS_SECONDS = 0.15
# A job's memory can outlast its lock. That moment must not cost a large waiter its turn.
_STUCK_AFTER_SECONDS = 2.0


def acquire(request: Request, command: Sequence[str] = (), progress: Progress | None = None) -> Grant | Plan:
    """Return the GPUs, or the plan that explains why there are none once the time is up.

    `command` is the job that this process will become.
    """
    claimant = Claimant(request, command)
    outcome = _replay(claimant) or _queue_for(claimant, progress or (lambda *_: None))
    if isinstance(outcome, Plan):
        ranks.remember(request, "", [])
    return outcome


def acquire_or_raise(request: Request) -> Grant:
    outcome = acquire(request)
    if isinstance(outcome, Plan):
        raise outcome.error()
    return outcome


def _queue_for(claimant: Claimant, show: Progress) -> Grant | Plan:
    request = claimant.request
    give_up = time.monotonic() + request.timeout
    place, has_waited, stuck_at = Place(claimant.ledger), False, 0.0

    def show_place(number: int) -> None:
        show(number, f"{plural(request.fewest, 'GPU')}; others asked first")

    try:
        while True:
            is_last = time.monotonic() >= give_up
            # The ticket goes before the probe, so that the next waiter can start on its own.
            plan = claimant.attempt(outlast=is_last or request.size == -1, on_claim=place.leave)
            if isinstance(plan, Grant) or is_last or not plan.is_possible(hangs_may_pass=has_waited):
                return plan
            if not plan.is_possible(hangs_may_pass=False):
                claimant.sick.clear()  # Nothing else is left to hope for.
            ticket = _ticket(claimant, plan)
            place.take(ticket, claimant.post)
            if not plan.is_stuck():
                stuck_at = float("inf")
            elif has_waited:
                stuck_at = min(stuck_at, time.monotonic() + _STUCK_AFTER_SECONDS)
            has_waited, is_stuck = True, time.monotonic() >= stuck_at
            place.set_stuck(is_stuck)
            # A GPU that it holds or uses may serve this caller and nobody else, so it cannot just follow.
            if not (holdings.has_any() or plan.view.contexts) and place.follow(ticket, give_up, show_place):
                stuck_at = float("inf")
                continue
            show(len(plan.ahead) + 1, _obstacles(plan))
            _await_change(claimant, plan, give_up if is_stuck else min(give_up, stuck_at))
    finally:
        place.leave()


def _replay(claimant: Claimant) -> Grant | None:
    request = claimant.request
    if not (answer := ranks.replay(request)):
        return None
    if not answer.uuids:
        ranks.remember(request, "", [])
        raise DevicesUnavailableError(
            "Rank 0 found too few usable GPUs at this call, and the ranks must agree."
        )
    inventory = visible_inventory()
    if not {gpu.uuid for gpu in offered_gpus(inventory, request)}.issuperset(answer.uuids):
        return None
    record = claimant.ledger.look(answer.token)
    entry = claimant.ledger.join(record) if record else None
    if entry is None:
        if request.kind != LEASE:
            return None
        # The lease is over, but the ranks must still agree.
        entry = Entry(Record(LEASE, answer.uuids, expires=0.0, token=answer.token, granted=True))
    return settle(request, inventory, entry, holdings.viewpoint(inventory.contexts))


def _ticket(claimant: Claimant, plan: Plan) -> Record:
    request = plan.request
    sizes = [size for size in (request.min_free, request.budget) if size is not None]
    return claimant.identity._replace(
        size=request.fewest,
        wants={v.gpu.uuid: max(s.of(v.gpu.total) or 0 for s in sizes) for v in plan.verdicts if v.possible},
        allow_busy=request.allow_busy,
        shared=request.budget is not None,
    )


def _obstacles(plan: Plan) -> str:
    counts = Counter("usable" if verdict.rank is not None else verdict.status for verdict in plan.standing)
    return f"{plural(plan.request.fewest, 'GPU')}; " + ", ".join(
        f"{n} {word}" for word, n in sorted(counts.items())
    )


def _await_change(claimant: Claimant, plan: Plan, give_up: float) -> None:
    """Sleep until a claim in the way changes, or a GPU becomes usable or stops being so."""
    unclaimed = [
        v.gpu for v in plan.verdicts if v.possible and (v.status != "reserved" or _is_orphaned(v.rivals))
    ]
    indices = {gpu.nvml_index for gpu in unclaimed if gpu.nvml_index is not None}
    # NVML says nothing about some GPUs, nor about why a probe was refused.
    is_blind = any(gpu.nvml_index is None or gpu.refusal for gpu in unclaimed) or claimant.is_unrecorded
    give_up = min(give_up, time.monotonic() + (_BLIND_REFRESH_SECONDS if is_blind else _REFRESH_SECONDS))
    latest, next_look = plan, 0.0

    def has_news() -> bool:
        nonlocal latest, next_look
        news, view = monitor.news() if monitor else {}, latest.view
        if holdings.has_any() and time.monotonic() >= next_look:
            next_look = time.monotonic() + _OWN_JOBS_SECONDS
            view = claimant.viewpoint(plan.inventory)
        elif not news:
            return False
        gpus = [
            with_place_of(gpu, news[gpu.uuid]) for gpu in unclaimed if gpu.uuid in news and not gpu.refusal
        ]
        latest = make_plan(plan.request, latest.inventory.updated(gpus), plan.records, view)
        return _outline(latest) != _outline(plan)

    tickets = {ticket.token: ticket for ticket in plan.kept.values()}
    job = claimant.identity.job
    siblings = [record for record in plan.records if job and record.job == job and record.pid != os.getpid()]
    with Children() as children:
        monitor = UsageMonitor(children, indices) if indices else None
        watch(claimant.ledger, [*plan.rivals, *tickets.values(), *siblings], plan.view.now, give_up, has_news)


def _is_orphaned(rivals: Sequence[Record]) -> bool:
    return any(rival.orphaned for rival in rivals)


def _outline(plan: Plan) -> list[tuple[str, bool]]:
    return [(verdict.status, verdict.rank is None) for verdict in plan.verdicts]
