"""Put the listing on a terminal or into a pipe, once or over and over."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.control import Control
from rich.text import Text

from .table import draw

if TYPE_CHECKING:
    from .listing import Listing

_PIPE_COLUMNS = 400  # So that grep finds all about a GPU on its line.


def print_listing(listing: Listing) -> None:
    console = _console()
    console.print(Group(*_lines(console, listing)))


def redraw(listings: Iterable[Listing]) -> None:
    """Keep the newest listing on the screen. Without one, print each that differs from the last."""
    console, shown = _console(), None
    if not console.is_terminal or console.is_dumb_terminal:
        for listing in listings:
            if (lines := _lines(console, listing)) != shown:
                console.print(Group(*lines, Text()))
            shown = lines
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the screen is restored.
    frame = None
    with console.screen() as screen:
        for listing in listings:
            size, lines = console.size, _lines(console, listing)
            if len(lines) > size.height:
                cut = len(lines) - size.height + 1
                lines[-cut:] = [Text(f"{cut} more lines need a taller window.", style="dim")]
            if (size, lines) != frame:
                console.control(Control.home())
                screen.update(*lines)
            frame = size, lines


def _console() -> Console:
    console = Console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_COLUMNS
    return console


def _lines(console: Console, listing: Listing) -> list[Text]:
    lines = [part for line in draw(listing, console) for part in line.wrap(console, console.width)]
    for line in lines:
        line.rstrip()
    return lines
