"""The one stored format: a lease, a reservation or a place in the queue. docs/sharing.md specifies it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..policy.request import LEASE, RESERVATION
from ..system.processes import printable, user_name
from ..units import format_bytes, format_seconds

VERSION = 1
MAX_BYTES = 64 * 1024
TICKET, UNKNOWN = "ticket", "unknown"

HANDED_OUT_SECONDS = 600
HEARTBEAT_SECONDS = 1.0
_STOPPED_SECONDS = 3 * HEARTBEAT_SECONDS


class Record(NamedTuple):
    kind: str
    gpus: Sequence[str] = ()  # In every version, a live record blocks the UUIDs under this key.
    pid: int = 0
    program: str = ""
    created: float = 0.0
    expires: float | None = None
    parents: Sequence[str] = ()  # Tokens of the claims that its maker runs under.
    job: str | None = None  # The same for one call by all ranks of a job.
    rank: str | None = None
    shared: bool = False  # It was granted beside other programs.
    budgets: Mapping[str, int] = {}
    # Of a ticket: how many GPUs it waits for, and the free bytes that it needs on each that would do.
    size: int = 0
    wants: Mapping[str, int] = {}
    allow_busy: bool = False

    # These come from the file's name, status and locks.
    token: str = ""
    uid: int | None = None
    touched: float = 0.0
    alive: bool = True
    granted: bool = False
    stuck: bool = False  # Of a ticket: no ending of reservations would satisfy it.
    orphaned: bool = False  # Dead, but its job's processes are still on the GPU.

    def blocks(self, now: float) -> bool:
        return self.orphaned or (self.alive and not (self.granted and self.has_expired(now)))

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires

    def was_just_handed_out(self, now: float) -> bool:
        """A dead lease blocks nobody, but its launcher may have left a job that is still starting."""
        recent = now < self.created + HANDED_OUT_SECONDS and not self.has_expired(now)
        return self.kind == LEASE and not self.alive and recent

    def is_stopped(self, now: float) -> bool:
        return self.kind == TICKET and self.uid is not None and now - self.touched > _STOPPED_SECONDS

    @property
    def is_pending(self) -> bool:
        return self.alive and not self.granted and self.kind in (LEASE, RESERVATION)

    @property
    def owner(self) -> str:
        process = f" ({self.program}, pid {self.pid})" if self.pid else ""
        return f"{user_name(self.uid)}{process}"

    def describe(self, uuid: str, now: float) -> str:
        if self.kind == UNKNOWN:
            return f"reserved by {self.owner} through another version of anydevice"
        text = f"{'leased' if self.kind == LEASE else 'reserved'} by {self.owner}"
        text += f" for {format_seconds(now - self.created)}"
        if uuid in self.budgets:
            text += f", budget {format_bytes(self.budgets[uuid])}"
        return text + (", which has ended but left processes here" if self.orphaned else "")


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_amount(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_time(value: Any) -> bool:
    return _is_amount(value) or (type(value) is float and math.isfinite(value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_amounts(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_amount, value.values()))


_STORED: dict[str, Callable[[Any], bool]] = {
    "kind": lambda value: value in (LEASE, RESERVATION, TICKET),
    "gpus": _is_names,
    "pid": _is_amount,
    "program": _is_text,
    "created": _is_time,
    "expires": lambda value: value is None or _is_time(value),
    "parents": _is_names,
    "job": lambda value: value is None or _is_text(value),
    "rank": lambda value: value is None or _is_text(value),
    "shared": _is_flag,
    "budgets": _is_amounts,
    "size": _is_amount,
    "wants": _is_amounts,
    "allow_busy": _is_flag,
}


def encode(record: Record) -> bytes:
    return json.dumps({"version": VERSION, **{name: getattr(record, name) for name in _STORED}}).encode()


def decode(data: bytes) -> Record | None:
    """Return None for junk. What lists GPUs but is not understood is a claim of an unknown kind."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or not _is_names(fields.get("gpus")):
        return None
    if fields.get("version") != VERSION or not all(
        check(fields.get(name)) for name, check in _STORED.items()
    ):
        return Record(UNKNOWN, fields["gpus"])
    known: dict[str, Any] = {name: fields.get(name) for name in _STORED}
    return Record(**known)._replace(program=printable(fields["program"]))
