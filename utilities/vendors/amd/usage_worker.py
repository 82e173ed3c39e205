"""Read memory, load, health and processes from the kernel's files.

Some of these ask the card's firmware and can hang, so each card has a thread, and all run in a child.
"""

from __future__ import annotations

import _thread
import errno
import os
import time
from _queue import (
    SimpleQueue,
)  # `queue` would import threading, and every search pays for this child's start.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_PROCESSES = "/sys/class/kfd/kfd/proc"


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def _number(path: str) -> int | None:
    text = _text(path)
    return int(text) if text.isdigit() else None


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _load(card: str) -> dict[str, Any]:
    status = f"{card}/power/runtime_status"
    if _text(status) == "suspended":  # Asking would wake it.
        return {"load": 0}
    try:
        with open(f"{card}/gpu_busy_percent", "rb", buffering=0) as file:
            return {"load": int(file.read())}
    except OSError as error:
        # The driver refuses during a reset and after a failed one. Other errors mean that there is no sensor.
        is_refused = error.errno in (errno.EPERM, errno.ENODEV) and _text(status) == "active"
        return {"is_lost": is_refused or _text(status) == "error"}


def _memory_errors(card: str) -> dict[str, Any]:
    counts = (_text(f"{card}/ras/umc_err_count") or _text(f"{card}/ras/aca_umc")).split()
    pages = _text(f"{card}/ras/gpu_vram_bad_pages").splitlines()
    return {
        "uncorrected": int(counts[1]) if counts[:1] == ["ue:"] else 0,
        "bad_pages": sum(page.endswith(("P", "F")) for page in pages),  # Pending, or failed to be retired.
    }


def _drives_display(card: str) -> bool:
    screens = [
        f"{card}/drm/{name}/{connector}/enabled"
        for name in _entries(f"{card}/drm")
        for connector in _entries(f"{card}/drm/{name}")
        if connector.startswith("card")
    ]
    return any(_text(screen) == "enabled" for screen in screens)


def _processes(gpu_ids: list[str]) -> dict[str, list[tuple[int, int | None]]] | None:
    """Return the pids and their memory on each node. Every process has a file for every node, used or not."""
    try:
        pids = sorted(int(name) for name in os.listdir(_PROCESSES) if name.isdigit())
    except OSError:
        return None
    found: dict[str, list[tuple[int, int | None]]] = {gpu_id: [] for gpu_id in gpu_ids}
    for pid in pids:
        queues = f"{_PROCESSES}/{pid}/queues"
        computes_on = {_text(f"{queues}/{queue}/gpuid") for queue in _entries(queues)}
        for gpu_id in filter(None, gpu_ids):
            memory = _number(f"{_PROCESSES}/{pid}/vram_{gpu_id}")
            if memory or gpu_id in computes_on:
                found[gpu_id].append((pid, memory))
    return found


def _read(card: str, gpu_ids: list[str]) -> dict[str, Any]:
    return {
        "card": card,
        **_load(card),
        **_memory_errors(card),
        "total": _number(f"{card}/mem_info_vram_total"),
        "used": _number(f"{card}/mem_info_vram_used"),
        "is_divided": _text(f"{card}/current_compute_partition") not in ("", "SPX", "UNKNOWN"),
        "display": _drives_display(card),
        "processes": _processes(gpu_ids),
    }


def _report(card: str, gpu_ids: list[str], repeat: float | None, readings: SimpleQueue[Any]) -> None:
    try:
        readings.put(_read(card, gpu_ids))
        while repeat:
            time.sleep(repeat)
            readings.put(_read(card, gpu_ids))
    except Exception as error:
        readings.put({"card": card, "error": f"{type(error).__name__}: {error}"})


def work(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Say that it has started, then read the `cards`: once, or every `repeat` seconds."""
    cards, repeat = request["cards"], request.get("repeat")
    readings: SimpleQueue[dict[str, Any]] = SimpleQueue()
    for card, gpu_ids in cards.items():
        _thread.start_new_thread(_report, (card, gpu_ids, repeat, readings))
    yield {"started": True}
    for _ in cards:
        yield readings.get()
    while repeat:
        yield readings.get()
