"""Other processes on this machine, as far as /proc shows them."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .host import boot_time, read_text

CLAIMS_VARIABLE = "ANYDEVICE_CLAIMS"
CLOCK_SLACK = 1.0  # Seconds by which a start time, worked out from clock ticks, may be early.

_FORK_SERVER = "multiprocessing.forkserver"
# What Python, joblib, torch and our own executor start for their own housekeeping.
_HOUSEKEEPERS = ("resource_tracker", _FORK_SERVER, "torch_shm_manager", "system.task_main")


class ProcessStatus(NamedTuple):
    pid: int
    parent: int
    started: int  # In clock ticks since boot. With the pid, it names a process for good.


def printable(text: str) -> str:
    """Keep a name from acting on a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text[:80])


def own_program() -> str:
    name = os.path.basename((getattr(sys, "argv", None) or [""])[0])
    return "python" if name in ("", "-c", "-m", "-") else name


def program_of(pid: int) -> str | None:
    return printable(read_text(f"/proc/{pid}/comm").removesuffix("\n")) or None


def own_user() -> int | None:
    return None if sys.platform == "win32" else os.geteuid()


def is_housekeeper(child: ProcessStatus) -> bool:
    """Say whether a child is one that a library starts for itself, and not the user's work."""
    command = read_text(f"/proc/{child.pid}/cmdline")  # A fork server's children have the same as it has.
    return child.parent == os.getpid() and any(name in command for name in _HOUSEKEEPERS)


def owner_of(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


@functools.cache
def user_name(uid: int | None) -> str:
    if uid is None or sys.platform == "win32":
        return "this user"
    import pwd

    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"uid {uid}"


def sees_processes() -> bool:
    return status_of(os.getpid()) is not None


def _all_pids() -> list[int]:
    return _numbered_in("/proc")


def _numbered_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    except (FileNotFoundError, ProcessLookupError):  # The process has ended, or this system has no /proc.
        return []


def status_of(pid: int) -> ProcessStatus | None:
    """Return None for a process that has ended, even if nobody has waited for it."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return ProcessStatus(pid, int(fields[1]), int(fields[19])) if fields and fields[0] != "Z" else None


def lineage(pid: int) -> Iterator[ProcessStatus]:
    """Yield a process, its parent, and so on, short of the machine's first process."""
    seen = set()  # A pid that is reused during the walk could close a circle.
    while pid > 1 and pid not in seen and (status := status_of(pid)):
        seen.add(pid)
        yield status
        pid = status.parent


def start_time(status: ProcessStatus) -> float:
    return boot_time() + status.started / os.sysconf("SC_CLK_TCK")


def own_children() -> set[ProcessStatus]:
    """Return the children, and what multiprocessing's fork server has started in this process's name."""
    children = _children_of(os.getpid())
    servers = [child.pid for child in children if _FORK_SERVER in read_text(f"/proc/{child.pid}/cmdline")]
    return children.union(*map(_children_of, servers))


def _children_of(pid: int) -> set[ProcessStatus]:
    if os.path.exists(f"/proc/{pid}/task/{pid}/children"):
        lists = (read_text(f"/proc/{pid}/task/{task}/children") for task in _numbered_in(f"/proc/{pid}/task"))
        candidates = [int(child) for listed in lists for child in listed.split()]
    else:
        candidates = _all_pids()
    return {status for status in map(status_of, candidates) if status and status.parent == pid}


def tokens_of(pid: int) -> set[str] | None:
    """Return the claims that a process was started under, or None if it is another user's secret."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            found = re.search(rf"(?:^|\0){CLAIMS_VARIABLE}=([^\0]*)", file.read().decode("latin-1"))
    except PermissionError:
        return None
    except OSError:
        return set()
    return set(found[1].split(",")) if found else set()


def tokens_since(moment: float) -> dict[int, set[str]]:
    """Return the claims of each process of this user that was started after a moment.

    Older ones are not read: reading the environment of one that is stuck in a driver can block.
    """
    own = filter(None, (status_of(pid) for pid in _all_pids() if owner_of(pid) == os.geteuid()))
    return {
        each.pid: tokens_of(each.pid) or set() for each in own if start_time(each) >= moment - CLOCK_SLACK
    }
