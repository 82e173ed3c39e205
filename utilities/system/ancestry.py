"""How this process's relatives were started, which shows who launched it."""

from __future__ import annotations

import os
from collections.abc import Iterator

from .host import read_text
from .processes import lineage, status_of


def ancestral_environments() -> Iterator[tuple[int, dict[str, str]]]:
    """Yield this process, then its parent, and so on, each with its environment."""
    for status in lineage(os.getpid()):
        yield status.pid, _first_environment(status.pid)


def sibling_environments(pid: int) -> list[dict[str, str]]:
    """Return the environments of a process and of the others that its parent's first thread started."""
    status = status_of(pid)
    listed = read_text(f"/proc/{status.parent}/task/{status.parent}/children") if status else ""
    return [_first_environment(int(sibling)) for sibling in listed.split()]


def arguments_of(pid: int) -> list[str]:
    """Return a process's command line, which is empty if it has ended."""
    return read_text(f"/proc/{pid}/cmdline").split("\0")[:-1]


def _first_environment(pid: int) -> dict[str, str]:
    """Another user's process gives an empty one."""
    entries = (entry.partition("=") for entry in read_text(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in entries}
