"""Lay the listing out, one line a device where that fits. All is `Text`, so no name is read as markup."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from ..utilities.search.listing import DeviceInfo
from ..utilities.system.processes import printable
from ..utilities.units import GIB, format_seconds, plural
from .who import notes_on

if TYPE_CHECKING:
    from .listing import Listing

_COLOURS = {"usable": "green", "occupied": "yellow", "reserved": "magenta", "unhealthy": "red"}
_HEADINGS = ("torch", "smi", "name", "GiB", "load", "status")
_RIGHT_ALIGNED = ("smi", "GiB", "load")
_BRAND = re.compile(r"^(NVIDIA (GeForce )?|AMD (Instinct |Radeon (?=RX|PRO))?|Intel\(R\) )|\((R|TM)\)")
_BAR_CELLS = 10
_ROOMY_COLUMNS = 110  # From this width on there are bars, whole names and wider gaps.
_LEAST_FOR_NOTES = 24  # With less room beside the figures, the notes go under them.


def draw(listing: Listing, console: Console) -> list[Text]:
    lines = list(_table(listing.devices, console)) if listing.devices else []
    if listing.problem:
        lines += map(Text, listing.problem.splitlines())
    if listing.queue:
        lines += [Text(), Text("Queue", style="bold")]
    return lines + [_waiter(place, waiter) for place, waiter in enumerate(listing.queue, start=1)]


def _table(devices: Sequence[DeviceInfo], console: Console) -> Iterator[Text]:
    is_roomy = console.width >= _ROOMY_COLUMNS
    bar = ("#-" if console.options.ascii_only else "█░") if is_roomy else None
    heading, *rows = _aligned([_cells(device, bar) for device in devices], gap=2 if is_roomy else 1)
    is_beside = console.width - heading.cell_len >= _LEAST_FOR_NOTES
    yield Text.assemble(heading, "who" if is_beside else "", style="bold")
    has_several_vendors = len({device.vendor for device in devices}) > 1
    for vendor, group in groupby(zip(devices, rows, strict=True), key=lambda pair: pair[0].vendor):
        if has_several_vendors:
            yield Text(printable(vendor or ""), style="bold")
        for device, row in group:
            indent = heading.cell_len if is_beside else 2
            notes = _fitted(device, console, console.width - indent)
            yield row + notes.pop(0) if is_beside and notes else row
            yield from (Text(" " * indent) + note for note in notes)
    for reason in dict.fromkeys(device.reason for device in devices if device.status == "hidden"):
        yield Text(f"hidden: {reason}", style="dim")


def _aligned(rows: Sequence[Sequence[Text]], gap: int) -> list[Text]:
    rows = [list(map(Text, _HEADINGS)), *rows]
    lines = [Text() for _ in rows]
    for heading, cells in zip(_HEADINGS, zip(*rows, strict=True), strict=True):
        width = max(cell.cell_len for cell in cells)
        for line, cell in zip(lines, cells, strict=True):
            cell.align("right" if heading in _RIGHT_ALIGNED else "left", width)
            line.append_text(cell).append(" " * gap)
    return lines


def _fitted(device: DeviceInfo, console: Console, width: int) -> list[Text]:
    """Say all on one line, or the essentials on one line, or else give each note lines of its own."""
    for is_brief in (False, True):
        line = Text("; ").join(notes_on(device, is_brief))
        if line.cell_len <= width:
            return [line] if line else []
    notes = notes_on(device, is_brief=False)
    if any(note.cell_len > width for note in notes):
        notes = notes_on(device, is_brief=True)
    return [line for note in notes for line in _wrapped(note, console, max(width, 1))]


def _wrapped(note: Text, console: Console, width: int) -> list[Text]:
    """Break before a flag rather than inside it."""
    flags = [found.start() for found in re.finditer(r"(?<= )! ", note.plain)] if note.cell_len > width else []
    return [line for part in note.divide(flags) for line in part.wrap(console, width)]


def _cells(device: DeviceInfo, bar: str | None) -> list[Text]:
    name, status = printable(device.name or "?"), device.status_unmasked or device.status
    index = "-" if device.index is None else f"{device.accelerator}:{device.index}"
    return [
        Text("hidden", style="dim") if device.status == "hidden" else Text(index),
        Text("-" if device.nvml_index is None else str(device.nvml_index)),
        Text(name if bar else _BRAND.sub("", name)),
        _memory(device, bar),
        Text("?" if device.utilization is None else f"{device.utilization}%"),
        Text(status, style=_COLOURS.get(status, "dim")),
    ]


def _memory(device: DeviceInfo, bar: str | None) -> Text:
    total, used = device.total_memory, device.used_memory
    if not total:
        return Text("?")
    if used is None and device.free_memory is not None:
        used = total - device.free_memory
    size = f"{total / GIB:.0f}{' shared' if device.shared_memory else ''}"
    if used is None:
        return Text(f"?/{size}")
    if not bar:
        return Text(f"{used / GIB:.1f}/{size}")
    filled = min(_BAR_CELLS, round(_BAR_CELLS * used / total))
    cells = (bar[0] * filled, "cyan"), (bar[1] * (_BAR_CELLS - filled), "dim")
    return Text.assemble(f"{used / GIB:.1f}/{size} ", *cells)


def _waiter(place: int, waiter: dict[str, Any]) -> Text:
    owner = f"{waiter['user']} ({waiter['program']}, pid {waiter['pid']})"
    waited = format_seconds(time.time() - waiter["since"])
    wait = f"{plural(waiter['num_devices'], 'GPU')}, waiting for {waited}"
    return Text(f"{place:3}  {owner}: {wait}{', stopped' if waiter['stopped'] else ''}")
