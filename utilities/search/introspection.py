"""Work out how the calling thread stands: its claims, their jobs, and its processes on the devices."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence

from ..claims.record import LEASE
from ..policy.caller import Caller, Mine
from ..policy.request import Request
from ..system.children import worker_pids
from ..system.processes import (
    is_housekeeper,
    lineage,
    own_children,
    own_user,
    owner_of,
    program_of,
    tokens_since,
)
from ..vendors.device import Inventory
from . import holdings
from .holding import Holding
from .ranks import own_rank
from .state import state


def describe_caller(request: Request, inventory: Inventory) -> Caller:
    now, contexts, is_rank = time.time(), inventory.contexts, own_rank() is not None
    holdings.retire_expired(now)
    with state.value.lock:
        everyones = list(state.value.holdings)
        this_threads = [holding for holding in everyones if holding.thread is threading.current_thread()]
        # The children of a trainer or a rank are its loaders and its ranks, not jobs.
        is_trainer = is_rank or request.keeps_own
        jobs = jobs_under(
            [each for each in this_threads if each.earmarked or not (is_trainer or each.is_in_use(contexts))]
        )
    # A reservation takes fresh devices, and a search takes a reserved one only to go on computing there.
    reusable = [
        holding
        for holding in this_threads
        if request.kind == LEASE
        and holding.token not in jobs
        and (holding.is_lease or holding.is_in_use(contexts))
    ]
    caller = Caller(
        now=now,
        pid=os.getpid(),
        is_rank=is_rank,
        ancestors=set(holdings.inherited_tokens()),
        own={holding.token for holding in reusable},
        holds={each.token for each in everyones if each.token not in jobs and each.entry.record.blocks(now)},
        jobs=jobs,
        mine=_mine(reusable, inventory, is_rank, now),
        contexts=contexts,
        of_other_threads=_computed_on([each for each in everyones if each not in this_threads], inventory),
        reserved=_ids(
            [
                each
                for each in this_threads
                if not each.is_lease and each not in reusable and not request.budget
            ]
        ),
    )
    return _with_own_processes(caller, inventory) if Mine.IN_USE in caller.mine.values() else caller


def without_jobs() -> list[Holding]:
    """Return this process's claims, less those that it has started a job under, while that runs."""
    with state.value.lock:
        own = list(state.value.holdings)
        jobs = _tokens_with_jobs([holding for holding in own if holding.earmarked])
    return [holding for holding in own if holding.token not in jobs]


def jobs_under(candidates: Sequence[Holding]) -> dict[str, str]:
    """Name, by token, the jobs that run under the live leases among these."""
    leases = [each for each in candidates if each.is_lease and each.entry.record.blocks(time.time())]
    if not leases:
        return {}
    workers = worker_pids()
    all_children = own_children()
    younger = tokens_since(min(lease.entry.record.created for lease in leases))
    # Asked twice, since another thread may start or end a worker meanwhile.
    no_jobs = workers | worker_pids() | {child.pid for child in all_children if is_housekeeper(child.pid)}
    children = {child for child in all_children if child.pid not in no_jobs}
    carried = {pid: tokens for pid, tokens in younger.items() if pid not in no_jobs}
    earmarked = {holding.token for holding in state.value.holdings if holding.earmarked}
    jobs = {}
    for lease in leases:
        if pid := lease.find_job(children, carried, earmarked):
            jobs[lease.token] = f"{program_of(pid) or 'process'} (pid {pid})"
            lease.has_had_a_job = True
            holdings.advertise(remove=lease.token)  # Later children are other jobs.
    return jobs


def _tokens_with_jobs(candidates: Sequence[Holding]) -> set[str]:
    """Return the tokens of those among these leases and reservations under which a job runs."""
    reservations = [each.entry.record for each in candidates if not each.is_lease]
    younger = tokens_since(min(record.created for record in reservations)) if reservations else {}
    carried = {token for tokens in younger.values() for token in tokens}
    return {*jobs_under(candidates), *(record.token for record in reservations if record.token in carried)}


def _mine(reusable: Sequence[Holding], inventory: Inventory, is_rank: bool, now: float) -> dict[str, Mine]:
    mine = dict.fromkeys(_ids(reusable), Mine.IDLE)
    for holding in reusable:
        if holding.is_in_use(inventory.contexts):
            # Its other ranks compute on the rest. Once the claim is over, only a rank can be sure of that.
            is_all_in_use = is_rank or holding.entry.record.blocks(now)
            in_use = holding.ids if is_all_in_use else holding.ids & inventory.contexts.keys()
            mine.update(dict.fromkeys(in_use, Mine.IN_USE))
    return mine


def _computed_on(of_other_threads: Sequence[Holding], inventory: Inventory) -> set[str]:
    """Return the devices of other threads' leases that this process uses. They stay theirs after expiry."""
    in_use = [each for each in of_other_threads if each.is_lease and each.is_in_use(inventory.contexts)]
    taken_since = _ids([each for each in state.value.holdings if each.thread is threading.current_thread()])
    return (_ids(in_use) & inventory.contexts.keys()) - taken_since


def _with_own_processes(caller: Caller, inventory: Inventory) -> Caller:
    processes = [process for device in inventory.devices for process in device.processes]
    if not any(process.pid == caller.pid and process.memory is not None for process in processes):
        return caller
    if caller.is_rank:  # Launchers put shells and daemons between the ranks, so only their owner tells.
        kin = {process.pid for process in processes if owner_of(process.pid) == own_user()}
    else:
        kin = {each.pid for each in processes if any(older.pid == caller.pid for older in lineage(each.pid))}
    return caller._replace(recognises_pids=True, kin=kin)


def _ids(some: Sequence[Holding]) -> set[str]:
    return {device_id for holding in some for device_id in holding.ids}
