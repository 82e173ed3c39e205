"""What dead records still mean, and when they can go."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from ..policy.request import LEASE, RESERVATION
from ..system.processes import (
    CLOCK_SLACK,
    owner_of,
    program_of,
    start_time,
    status_of,
    tokens_of,
    tokens_since,
)
from ..vendors.device import Gpu
from .ledger import Ledger
from .record import HANDED_OUT_SECONDS, TICKET, Record


def claims_by_gpu(gpus: Sequence[Gpu], records: Sequence[Record]) -> dict[str, list[Record]]:
    """Sort the claims under their GPUs, marking the dead reservations whose jobs live on there."""
    claims: dict[str, list[Record]] = {gpu.uuid: [] for gpu in gpus}
    for record in records:
        for uuid in record.gpus:
            if uuid in claims:
                claims[uuid].append(record)
    for gpu in gpus:
        if gpu.processes and any(_has_ended(record) for record in claims[gpu.uuid]):
            tokens = {
                process.pid: tokens_of(process.pid) for process in gpu.processes if not process.graphics
            }
            holders = {record.pid for record in records if record.alive}
            claims[gpu.uuid] = [_with_orphans(record, tokens, holders) for record in claims[gpu.uuid]]
    return claims


def claimed_uuids(records: Sequence[Record]) -> set[str]:
    return {uuid for record in records if record.blocks(time.time()) for uuid in record.gpus}


def tidy(ledger: Ledger) -> None:
    """Delete this user's dead records once they say nothing more."""
    now = time.time()
    dead = [record for record in ledger.read() if not record.alive and record.uid == os.geteuid()]
    carried: set[str] = set()
    if ended := [record.created for record in dead if _has_ended(record)]:
        carried = carried.union(*tokens_since(min(ended)).values())
    ledger.delete(record.token for record in dead if _is_spent(record, carried, now))


def _has_ended(record: Record) -> bool:
    return record.kind == RESERVATION and not record.alive


def _with_orphans(record: Record, tokens: dict[int, set[str] | None], holders: set[int]) -> Record:
    # torchrun's workers do not inherit the lock, but they do inherit the token.
    orphaned = _has_ended(record) and any(
        _may_belong(pid, record, holders) if carried is None else record.token in carried
        for pid, carried in tokens.items()
    )
    return record._replace(orphaned=True) if orphaned else record


def _may_belong(pid: int, record: Record, holders: set[int]) -> bool:
    """Another user's environment cannot be read, so look for a younger process that has lost its parent."""
    is_adopted = False
    while pid > 1 and (status := status_of(pid)) and start_time(status) >= record.created - CLOCK_SLACK:
        if pid in holders or owner_of(pid) != record.uid:
            return False
        pid = status.parent
        is_adopted = pid == 1 or program_of(pid) == "systemd"
    return is_adopted


def _is_spent(record: Record, carried: set[str], now: float) -> bool:
    if record.kind == LEASE:
        # A late rank still learns its job's choice from a lease that has expired.
        return (
            now >= record.created + HANDED_OUT_SECONDS if record.job else not record.was_just_handed_out(now)
        )
    return record.kind == TICKET or (record.kind == RESERVATION and record.token not in carried)
