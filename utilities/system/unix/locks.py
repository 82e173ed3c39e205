"""Flags on Linux: each is a shared open-file-description lock on one byte.

Unlike filelock's locks, these survive exec and fork.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
import sys
import threading
from collections.abc import Sequence

from ..flag_files import DRAFT_SUFFIX, Glimpse, Grip
from ..folders import open_shared_folder
from ..forks import after_fork, no_fork, opening_descriptors

try:
    import fcntl
except ModuleNotFoundError:
    CAN_LOCK = False
else:
    # macOS has locks of the same name with another struct, so it is the kernel that decides, not Python.
    CAN_LOCK = sys.platform == "linux"

# Linux's F_OFD_GETLK and F_OFD_SETLK. A Python built on old headers, as conda's are, lacks the names.
_GET_LOCK, _SET_LOCK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_NOT_A_READABLE_FILE = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENXIO,
    errno.ENODEV,
    errno.EAGAIN,
)


class FlagFile(Grip):
    """Its descriptors are the folder's, then the file's."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.kept_by_forks_of: int | None = None  # A thread that is about to start a job.
        _open_files.add(self)

    @classmethod
    def publish(cls, path: str, content: bytes, flag: int) -> FlagFile:
        """Create a file that nobody sees before it is whole, readable and has `flag` held."""
        file = cls(path + DRAFT_SUFFIX)
        try:
            with opening_descriptors():
                file.descriptors.append(open_shared_folder(os.path.dirname(path)))
                file.descriptors.append(os.open(file.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            with open(file.descriptors[-1], "wb", closefd=False) as stream:
                stream.write(content)
            os.fchmod(file.descriptors[-1], 0o644)
            file.hold(flag)
            seen = glimpse(file.path, [flag])
            if seen and not seen.held[0]:  # Some file systems accept a lock and forget it.
                raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
            os.rename(file.path, path)
        except BaseException:
            file.delete()
            file.close()
            raise
        file.path = path
        return file

    @classmethod
    def open(cls, path: str) -> FlagFile:
        """Take a grip on a file that exists, whoever owns it."""
        file = cls(path)
        try:
            with opening_descriptors():
                file.descriptors.append(open_shared_folder(os.path.dirname(path)))
                file.descriptors.append(_open_foreign(path))
        except BaseException:
            file.close()
            raise
        return file

    def was_deleted(self) -> bool:
        return os.fstat(self.descriptors[-1]).st_nlink == 0

    def hold(self, flag: int) -> None:
        self._lock(fcntl.F_RDLCK, flag, 1)

    def drop(self, flag: int) -> None:
        self._lock(fcntl.F_UNLCK, flag, 1)

    def drop_all(self) -> None:
        """Drop every flag, for the forks that share this grip too."""
        self._lock(fcntl.F_UNLCK, 0, 0)

    def is_held_elsewhere(self, flag: int) -> bool:
        return _is_held(self.descriptors[-1], flag)

    def touch(self) -> None:
        os.utime(self.descriptors[-1])

    def delete(self) -> None:
        delete(self.path)

    def close(self) -> None:
        """Let go. A fork or a job that shares this grip keeps its flags held."""
        with no_fork():
            _open_files.discard(self)
            while self.descriptors:
                os.close(self.descriptors.pop())

    def _lock(self, kind: int, start: int, length: int) -> None:
        fcntl.fcntl(self.descriptors[-1], _SET_LOCK, _FLOCK.pack(kind, 0, start, length, 0))


def glimpse(path: str, flags: Sequence[int], most_bytes: int = 0) -> Glimpse | None:
    """Read a file that anyone may have put there, and test its flags in order, taking none.

    Returns None for what is gone or no plain file. A file over `most_bytes` has no content.
    """
    try:
        descriptor = _open_foreign(path)
    except OSError as error:
        if error.errno in _NOT_A_READABLE_FILE:
            return None
        raise
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return None
        content = os.read(descriptor, most_bytes) if status.st_size <= most_bytes else b""
        held = [_is_held(descriptor, flag) for flag in flags]
        return Glimpse(content, status.st_uid, status.st_mtime, held)
    finally:
        os.close(descriptor)


def delete(path: str) -> None:
    with contextlib.suppress(OSError):  # It may be gone already, or be another user's.
        os.unlink(path)


def _is_held(descriptor: int, flag: int) -> bool:
    answer = fcntl.fcntl(descriptor, _GET_LOCK, _FLOCK.pack(fcntl.F_WRLCK, 0, flag, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _open_foreign(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)


def _close_in_fork() -> None:
    for file in list(_open_files):
        if not file.kept_by_forks and file.kept_by_forks_of != threading.get_ident():
            file.close()


_open_files: set[FlagFile] = set()
after_fork(_close_in_fork)
