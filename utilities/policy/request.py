"""What a caller asks for, checked."""

from __future__ import annotations

from typing import NamedTuple

from ..device_parser import parse_count
from ..units import Size, parse_seconds, parse_size

LEASE, RESERVATION = "lease", "reservation"


class Request(NamedTuple):
    kind: str = LEASE
    size: int = -1  # How many GPUs, or -1 for all that are usable.
    min_free: Size = Size()
    allow_busy: bool = False
    budget: Size | None = None
    timeout: float = 0.0
    hold: float = float("inf")
    needs_ordinals: bool = False  # The answer is for the caller itself, not for a job's mask.

    @property
    def fewest(self) -> int:
        return abs(self.size)

    @property
    def is_plain(self) -> bool:
        return self.kind == LEASE and not any(self.min_free) and not self.timeout


def parse_request(
    kind: str,
    num_devices: object,
    min_free: object,
    allow_busy: object,
    timeout: object,
    *,
    budget: object = None,
    hold: object = None,
) -> Request:
    if allow_busy not in (True, False):
        raise TypeError(f"allow_busy must be True or False, not {allow_busy!r:.60}.")
    request = Request(
        kind=kind,
        size=parse_count(num_devices),
        min_free=Size() if min_free is None else parse_size(min_free, "min_free"),
        allow_busy=bool(allow_busy),
        budget=None if budget is None else parse_size(budget, "budget"),
        timeout=parse_seconds(timeout, "timeout"),
        hold=parse_seconds(hold, "hold"),
    )
    if request.budget == Size():
        raise ValueError('A budget of 0 holds no job. Give its size, such as "8G", or leave it out.')
    if kind == RESERVATION and not request.size:
        raise ValueError("A reservation needs at least one GPU. Give a count, or -1 for all that are usable.")
    return request._replace(hold=0.0) if kind == LEASE and request.size == -1 else request
