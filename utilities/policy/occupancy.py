"""How much others use a GPU, judged from one reading."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import NamedTuple

from ..system.host import is_wsl
from ..units import GIB, MIB, format_bytes
from ..vendors.device import Gpu

IDLE, LIGHT, BUSY, LOCKED = range(4)  # Locked: another process has it in exclusive mode.

_BUSY_MEMORY = GIB
_BUSY_LOAD = 30
_NOISE = 64 * MIB  # Less than any context.
_HEADLESS_X = 16 * MIB  # An X server keeps a few MiB on every GPU, display or not.


class Use(NamedTuple):
    level: int
    reason: str | None
    own_memory: int


def judge_use(gpu: Gpu, own_estimate: int | None, own_pid: int, kin: Collection[int] = ()) -> Use:
    """`own_estimate` is None unless the caller has a context here: an equal pid alone proves nothing.

    What the processes in `kin` use does not count either.
    """
    ours = {*kin, *([] if own_estimate is None else [own_pid])}
    listed = {process.pid: process.memory for process in gpu.processes}
    own = 0 if own_estimate is None else listed.get(own_pid) or own_estimate
    kin_memory = sum(listed.get(pid) or 0 for pid in kin if pid != own_pid)
    computing = [process for process in gpu.processes if not process.graphics and process.pid not in ours]
    if own_estimate is not None and own_pid not in listed and len(computing) == 1 and gpu.used is None:
        computing = []  # In a container, the one process must be the caller under its host pid.

    has_display, display_memory = _display(gpu)
    known = sum(process.memory or 0 for process in computing)
    others = known if gpu.used is None else max(0, gpu.used - own - kin_memory - display_memory)
    if own_estimate is None or own_pid in listed:
        others = max(others, known)
    in_use = others > _NOISE or (bool(computing) and (own_estimate is None or own_pid in listed))

    # Load lags a job's end, and belongs to no one process.
    load_counts = not has_display and not own and not kin_memory and (in_use or gpu.used is None)
    loaded = load_counts and (gpu.load or 0) >= _BUSY_LOAD
    if gpu.mode == "exclusive" and own_estimate is None and (in_use or kin_memory):
        return Use(LOCKED, "another process has it in exclusive mode", own)
    if not in_use and not loaded:
        return Use(IDLE, None, own)
    facts = [f"{format_bytes(others)} in use"] if others else []
    if others and gpu.total:
        facts = [f"{format_bytes(others)} of {format_bytes(gpu.total)} in use"]
    if gpu.load is not None:
        facts.append(f"{gpu.load}% load")
    return Use(BUSY if others > _BUSY_MEMORY or loaded else LIGHT, ", ".join(facts) or "in use", own)


def _display(gpu: Gpu) -> tuple[bool, int]:
    """Say whether the GPU drives a display, and how much memory to put down to that."""
    drawing = [process.memory for process in gpu.processes if process.graphics]
    told = sum(memory or 0 for memory in drawing)
    may_hide_it = gpu.display is None and (sys.platform == "win32" or is_wsl())
    if None in drawing or (not drawing and (gpu.display or may_hide_it)):
        return True, (gpu.total or 0) // 4
    # Beyond half the card it is a renderer or a game, not a desktop.
    return bool(gpu.display) or told > _HEADLESS_X, min(told, (gpu.total or 0) // 2)
