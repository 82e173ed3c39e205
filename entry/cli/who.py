"""The last column of the listing: whom to ask, what to kill, and what is wrong."""

from __future__ import annotations

import time

from rich.text import Text

from ..utilities.search.listing import DeviceInfo, HolderInfo, ProcessInfo
from ..utilities.units import format_bytes, format_seconds


def notes_on(device: DeviceInfo, is_brief: bool) -> list[Text]:
    """Return a note for each job, with its flags. Brief ones leave out what can be done without."""
    jobs = [(holder.pid, _holder(holder, device, is_brief)) for holder in device.holders]
    jobs += [
        (process.pid, _process(process, is_brief))
        for process in device.processes
        if process.holder is None and not process.graphics
    ]
    flags, notes = list(device.flags), []
    for pid, text in jobs:
        own = [flag for flag in flags if pid and flag.pid == pid]
        notes.append(Text.assemble(text, *((f" ! {flag.text}", "bold red") for flag in own)))
        flags = [flag for flag in flags if flag not in own]
    notes += [Text(f"! {flag.text}", style="bold yellow") for flag in flags]
    has_only_its_reason = device.status in ("unhealthy", "partitioned")
    if device.reason and (has_only_its_reason or not (notes or is_brief or device.status == "hidden")):
        notes.append(Text(" ".join(device.reason.split()), style="" if has_only_its_reason else "dim"))
    if not is_brief and any(process.graphics for process in device.processes):
        notes.append(Text("drives a display", style="dim"))
    return notes


def _holder(holder: HolderInfo, device: DeviceInfo, is_brief: bool) -> str:
    name = _name(holder.user, holder.program, holder.pid)
    if is_brief:
        return name
    own = [process for process in device.processes if holder.pid and process.holder == holder.pid]
    memory = sum(process.memory or 0 for process in own)
    details = [
        *(f"{process.script} pid {process.pid}" for process in own if process.pid != holder.pid),
        format_bytes(memory) if memory else None,
        f"budget {format_bytes(holder.budget)}" if holder.budget else None,
        "lease" if holder.kind == "lease" else None,
        format_seconds(time.time() - holder.since) if holder.since else None,
    ]
    return f"{name} ({', '.join(filter(None, details))})" if any(details) else name


def _process(process: ProcessInfo, is_brief: bool) -> str:
    name = _name(process.user, process.script, process.pid)
    return name if is_brief or process.memory is None else f"{name} ({format_bytes(process.memory)})"


def _name(user: str | None, script: str | None, pid: int | None) -> str:
    return " ".join(filter(None, (user, script, f"pid {pid}" if pid else None)))
