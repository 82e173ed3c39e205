"""Flags on a file that the kernel clears when their holder dies, however it dies.

They are open-file-description locks, a byte each. They survive exec and fork, unlike filelock's, and
are shared, so that several ranks can hold one record and nobody needs to open it for writing.
"""

from __future__ import annotations

import contextlib
import os
import struct

try:
    import fcntl
except ImportError:  # Windows.
    SUPPORTED = False
else:
    SUPPORTED = hasattr(fcntl, "F_OFD_SETLK")

ALIVE, GRANTED, STUCK = range(3)
FIRST_SEAT = 16  # From here on, a byte for each local rank that holds the record.

# Shells reuse the low descriptors, which would drop a job's locks.
_FIRST_SAFE_DESCRIPTOR = 200
_FLOCK = struct.Struct("hhqqi4x")


def set_flag(descriptor: int, flag: int, raised: bool = True) -> None:
    kind = fcntl.F_RDLCK if raised else fcntl.F_UNLCK
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, flag, 1, 0))


def clear_flags(descriptor: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, 0, 0, 0))


def is_raised(descriptor: int, flag: int) -> bool:
    """Say whether the flag is held other than through this descriptor. Looking takes nothing."""
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, flag, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def keep_from_cleaners(directory: int) -> None:
    """systemd-tmpfiles passes over a locked directory. It would delete old records that are alive."""
    with contextlib.suppress(BlockingIOError):  # A cleaner is in there now; a new record is too young.
        fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)


def high_copy(descriptor: int) -> int:
    lowest = min(_FIRST_SAFE_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 16)  # Under a low ulimit -n.
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
