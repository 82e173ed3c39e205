"""What dead records still mean, and when they can go."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence

from ..system.folders import is_on_local_disk
from ..system.host import boot_time, kernel_id
from ..system.processes import (
    CLOCK_SLACK,
    lineage,
    own_user,
    owner_of,
    program_of,
    start_time,
    tokens_of,
    tokens_since,
)
from .ledger import Ledger
from .record import HANDED_OUT_SECONDS, LEASE, RESERVATION, TICKET, Record


def mark_orphans(records: Sequence[Record], computing: Mapping[str, Collection[int]]) -> list[Record]:
    """Mark each dead reservation whose job lives on, and narrow it to the devices where it does.

    `computing` has the pids on each device.
    """
    holders = {record.pid for record in records if record.alive}
    marked = []
    for record in records:
        if _is_ended_reservation(record):
            left_on = [
                device_id
                for device_id in record.gpus
                if any(_was_left_by(record, pid, holders) for pid in computing.get(device_id, ()))
            ]
            record = record._replace(gpus=left_on, orphaned=True) if left_on else record
        marked.append(record)
    return marked


def of_other_kernels(ledger: Ledger, records: Sequence[Record]) -> list[Record]:
    """Return the records that look dead and may not be, as locks do not cross from a sandbox to its host."""
    unsure = [record for record in records if not record.alive and record.kernel != kernel_id()]
    if not unsure or not is_on_local_disk(ledger.directory):
        return unsure
    # This kernel is the host, so what was written before it booted has ended.
    # The first release names no kernel, and its records are taken for this one's.
    return [record for record in unsure if record.kernel and record.created > boot_time()]


def tidy(ledger: Ledger, records: Sequence[Record]) -> None:
    """Delete this user's dead records once they say nothing more."""
    spared = {record.token for record in of_other_kernels(ledger, records)}
    dead = [
        record
        for record in records
        if not record.alive and record.uid == own_user() and record.token not in spared
    ]
    carried: set[str] = set()
    if ended := [record.created for record in dead if _is_ended_reservation(record)]:
        carried = carried.union(*tokens_since(min(ended)).values())
    now = time.time()
    ledger.delete(record.token for record in dead if _is_spent(record, carried, now))


def _is_ended_reservation(record: Record) -> bool:
    return record.kind == RESERVATION and not record.alive


def _was_left_by(record: Record, pid: int, holders: set[int]) -> bool:
    # torchrun's workers do not inherit the lock, but they do inherit the token.
    if (tokens := tokens_of(pid)) is not None:
        return record.token in tokens
    # Another user's environment cannot be read, so look for a younger process that has lost its parent.
    is_adopted = False
    for process in lineage(pid):
        if start_time(process) < record.created - CLOCK_SLACK:
            break
        if process.pid in holders or owner_of(process.pid) != record.uid:
            return False
        is_adopted = process.parent == 1 or program_of(process.parent) == "systemd"
    return is_adopted


def _is_spent(record: Record, carried: set[str], now: float) -> bool:
    if record.kind == LEASE and record.job:  # A late rank learns its job's choice from it, even if expired.
        return now >= record.created + HANDED_OUT_SECONDS
    if record.kind == LEASE:
        return not record.was_just_handed_out(now)
    return record.kind == TICKET or (record.kind == RESERVATION and record.token not in carried)
