"""Other processes on this machine, as far as the system shows them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .flag_files import User

if sys.platform == "linux":
    from .unix import processes as table
else:
    from . import psutil_table as table
if sys.platform == "win32":
    from .windows import users

CLAIMS_VARIABLE = "ANYDEVICE_CLAIMS"
CLOCK_SLACK = 1.0  # Seconds by which a start time, worked out from clock ticks, may be early.

_FORK_SERVER = "multiprocessing.forkserver"
# What Python, joblib, torch and our own executor start for their own housekeeping.
_HOUSEKEEPERS = ("resource_tracker", _FORK_SERVER, "torch_shm_manager", "system.task_main")


class ProcessStatus(NamedTuple):
    pid: int
    parent: int
    started: float  # In the system's own unit. With the pid, it names a process for good.


def printable(text: str) -> str:
    """Keep a name from acting on a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text[:80])


def own_program() -> str:
    name = os.path.basename((getattr(sys, "argv", None) or [""])[0])
    return "python" if name in ("", "-c", "-m", "-") else name


def program_of(pid: int) -> str | None:
    return printable(table.name_of(pid)) or None


def arguments_of(pid: int) -> list[str]:
    """Return a process's command line, which is empty if it has ended."""
    return table.arguments_of(pid)


def environment_of(pid: int) -> dict[str, str] | None:
    """Return the variables that a process was started with, or None if they are another user's secret."""
    return table.environment_of(pid)


def own_user() -> User:
    if sys.platform == "win32":
        return users.own_user()
    return os.geteuid()


def is_housekeeper(child: ProcessStatus) -> bool:
    """Say whether a child is one that a library starts for itself, and not the user's work."""
    command = _command_of(child.pid)  # A fork server's children have the same as it has.
    return child.parent == os.getpid() and any(name in command for name in _HOUSEKEEPERS)


def _command_of(pid: int) -> str:
    return " ".join(arguments_of(pid))


def owner_of(pid: int) -> User | None:
    return table.owner_of(pid)


@functools.cache
def user_name(uid: User | None) -> str:
    if uid is None:
        return "this user"
    if sys.platform == "win32":
        return printable(users.name_of(str(uid)))
    import pwd

    try:
        return printable(pwd.getpwuid(int(uid)).pw_name)
    except KeyError:
        return f"uid {uid}"


def sees_processes() -> bool:
    return status_of(os.getpid()) is not None


def status_of(pid: int) -> ProcessStatus | None:
    """Return None for a process that has ended, even if nobody has waited for it."""
    facts = table.parent_and_start(pid)
    return ProcessStatus(pid, *facts) if facts else None


def lineage(pid: int) -> Iterator[ProcessStatus]:
    """Yield a process, its parent, and so on, short of the machine's first process."""
    seen = set()  # A pid that is reused during the walk could close a circle.
    while pid > 1 and pid not in seen and (status := status_of(pid)):
        seen.add(pid)
        yield status
        pid = status.parent


def start_time(status: ProcessStatus) -> float:
    return table.as_time(status.started)


def own_children() -> set[ProcessStatus]:
    """Return the children, and what multiprocessing's fork server has started in this process's name."""
    children = _children_of(os.getpid())
    servers = [child.pid for child in children if _FORK_SERVER in _command_of(child.pid)]
    return children.union(*map(_children_of, servers))


def _children_of(pid: int) -> set[ProcessStatus]:
    statuses = map(status_of, table.possible_children(pid))
    return {status for status in statuses if status and status.parent == pid}


def tokens_of(pid: int) -> set[str] | None:
    """Return the claims that a process was started under, or None if it is another user's secret."""
    if (environment := environment_of(pid)) is None:
        return None
    return set(filter(None, environment.get(CLAIMS_VARIABLE, "").split(",")))


def tokens_since(moment: float) -> dict[int, set[str]]:
    """Return the claims of each process of this user that was started after a moment.

    Older ones are not read: reading the environment of one that is stuck in a driver can block.
    """
    return {pid: tokens_of(pid) or set() for pid in table.own_pids_since(moment - CLOCK_SLACK)}
