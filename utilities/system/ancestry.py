"""How this process's relatives were started, which shows who launched it."""

from __future__ import annotations

import os
from collections.abc import Iterator

from .host import read_text
from .processes import environment_of, lineage, status_of


def ancestral_environments() -> Iterator[tuple[int, dict[str, str]]]:
    """Yield this process, then its parent, and so on, each with its environment."""
    for status in lineage(os.getpid()):
        yield status.pid, environment_of(status.pid) or {}


def sibling_environments(pid: int) -> list[dict[str, str]]:
    """Return the environments of a process and of the others that its parent's first thread started.

    Only Slurm's tasks ask, so off Linux there are none.
    """
    status = status_of(pid)
    listed = read_text(f"/proc/{status.parent}/task/{status.parent}/children") if status else ""
    return [environment_of(int(sibling)) or {} for sibling in listed.split()]
