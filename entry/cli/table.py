"""Draw the listing. Every cell is `Text`, so that a name is never read as markup."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..utilities.search.listing import DeviceInfo
from ..utilities.system.processes import printable
from ..utilities.units import GIB, format_bytes, format_seconds, plural

_COLOURS = {"usable": "green", "occupied": "yellow", "reserved": "magenta", "unhealthy": "red"}
_BAR_CELLS = 10
_TABLE_COLUMNS = 100  # Below this width, each device gets a few lines instead of a row.
_PIPE_COLUMNS = 400


def print_listing(
    devices: Sequence[DeviceInfo],
    queue: Sequence[dict[str, Any]],
    problem: str | None,
) -> None:
    console = Console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_COLUMNS  # So that grep finds a GPU's whole status on its line.
    rows = [_row(device, console.options.ascii_only) for device in devices]
    if rows and console.width >= _TABLE_COLUMNS:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in ("torch", "smi", "name", "memory (GiB)", "load", "who", "status"):
            table.add_column(heading, no_wrap=heading not in ("name", "who", "status"), overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(table)
    else:
        for index, smi, name, memory, load, who, status in rows:
            console.print(Text.assemble((index.plain, "bold"), "  smi ", smi, "  ", name))
            for line in (Text.assemble(memory, " GiB  load ", load), *who.split(), status):
                if line:
                    console.print(Text.assemble("  ", line))
    if problem:
        console.print(Text(problem))
    if queue:
        console.print(Text("\nQueue", style="bold"))
    for place, waiter in enumerate(queue, start=1):
        owner = f"{waiter['user']} ({waiter['program']}, pid {waiter['pid']})"
        waited = format_seconds(time.time() - waiter["since"])
        wait = f"{plural(waiter['num_devices'], 'GPU')}, waiting for {waited}"
        console.print(Text(f"{place:3}  {owner}: {wait}{', stopped' if waiter['stopped'] else ''}"))


def _row(device: DeviceInfo, ascii_only: bool) -> list[Text]:
    status = Text(device.status, style=_COLOURS.get(device.status, "dim"))
    if device.reason:
        status = Text.assemble(status, f": {device.reason.removeprefix(device.status + ' ')}")
    return [
        Text("-" if device.index is None else f"{device.accelerator}:{device.index}"),
        Text("-" if device.nvml_index is None else str(device.nvml_index)),
        Text(printable(device.name or "?")),
        _memory(device, "#-" if ascii_only else "█░"),
        Text("?" if device.utilization is None else f"{device.utilization}%"),
        Text("\n".join(_users(device))),
        status,
    ]


def _memory(device: DeviceInfo, cells: str) -> Text:
    total, used = device.total_memory, device.used_memory
    if not total:
        return Text("?")
    if used is None and device.free_memory is not None:
        used = total - device.free_memory
    size = f"{total / GIB:.0f}{' shared' if device.shared_memory else ''}"
    if used is None:
        return Text(f"?/{size}")
    filled = min(_BAR_CELLS, round(_BAR_CELLS * used / total))
    bar = (cells[0] * filled, "cyan"), (cells[1] * (_BAR_CELLS - filled), "dim")
    return Text.assemble(*bar, f" {used / GIB:4.1f}/{size}")


def _users(device: DeviceInfo) -> list[str]:
    lines = []
    for process in device.processes:
        who = f"{process.user} {process.program}" if process.program else f"pid {process.pid}"
        memory = "" if process.memory is None else f" {format_bytes(process.memory)}"
        lines.append(f"{who}{memory}{' (display)' if process.graphics else ''}")
    return lines
