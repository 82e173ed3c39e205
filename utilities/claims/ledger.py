"""The directory of records. There is no mutex over it: one Ctrl-Z would then freeze the machine."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Iterable

from ..system import locks
from .record import MAX_BYTES, Record, decode, encode

# Not under TMPDIR, which differs between the users who must meet here.
DEFAULT_DIRECTORY = "/tmp/anydevice-ledger"

_SUFFIX, _DRAFT = ".json", ".draft"
_SHARED_MODE = 0o1777
_NOT_A_RECORD = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENXIO,
    errno.ENODEV,
    errno.EAGAIN,
)

# Held while descriptors open or close, so that a fork knows exactly which ones it has inherited.
_descriptors = threading.RLock()
_entries: set[Entry] = set()


class LedgerError(RuntimeError):
    """The directory of records cannot be used."""


class Entry:
    """This process's grip on one record. Without a file, only this process knows of the record."""

    def __init__(self, record: Record, path: str | None = None, descriptors: tuple[int, ...] = ()) -> None:
        self.record, self.path = record, path
        self.descriptors = descriptors  # The record's, then the directory's.
        self.seat: int | None = None
        self.kept_by_forks = False
        self.kept_by_forks_of: int | None = None  # A thread that is about to start the job.
        self._pid = os.getpid()
        _entries.add(self)

    @property
    def is_open(self) -> bool:
        return self in _entries

    @property
    def directory(self) -> str | None:
        return self.path and os.path.dirname(self.path)

    def set_flag(self, flag: int, raised: bool = True) -> None:
        if self.descriptors:
            locks.set_flag(self.descriptors[0], flag, raised)

    def grant(self) -> None:
        self.set_flag(locks.GRANTED)
        self.record = self.record._replace(granted=True)

    def take_seat(self, seat: int) -> bool:
        """Hold the record as one local rank, and say whether no other process does so."""
        self.seat = seat
        self.set_flag(locks.FIRST_SEAT + seat)
        return not (self.descriptors and locks.is_raised(self.descriptors[0], locks.FIRST_SEAT + seat))

    def touch(self) -> None:
        with _descriptors:
            if self.descriptors:
                os.utime(self.descriptors[0])

    def withdraw(self) -> None:
        """Let go, for forks too, and delete the record unless a rank or a job still holds it."""
        with _descriptors:
            if self.path and self.descriptors and self._pid == os.getpid():
                locks.clear_flags(self.descriptors[0])
                if not locks.is_raised(self.descriptors[0], locks.ALIVE):
                    with contextlib.suppress(OSError):  # A dead record is harmless.
                        os.unlink(self.path)
            self.close()

    def close(self) -> None:
        """Drop these descriptors. Copies of them in other processes keep the record alive."""
        with _descriptors:
            _entries.discard(self)
            descriptors, self.descriptors = self.descriptors, ()
            for descriptor in descriptors:
                os.close(descriptor)

    def move_high(self) -> None:
        """Make the descriptors fit to hand to a job."""
        with _descriptors:
            low, self.descriptors = self.descriptors, tuple(map(locks.high_copy, self.descriptors))
            for descriptor in low:
                os.close(descriptor)


class Ledger:
    def __init__(self, directory: str | None = None) -> None:
        chosen = directory or os.environ.get("ANYDEVICE_DIR", "").strip()
        self.directory = os.path.abspath(os.path.expanduser(chosen)) if chosen else DEFAULT_DIRECTORY
        self._known: dict[str, Record | None] = {}  # Records are written once, and the dead stay dead.

    def read(self) -> list[Record]:
        """Return every record, the dead ones too."""
        return [*filter(None, map(self.look, self.tokens())), *_unposted().values()]

    def tokens(self) -> list[str]:
        return [name.removesuffix(_SUFFIX) for name in self._names() if name.endswith(_SUFFIX)]

    def look(self, token: str) -> Record | None:
        """Return one record as it stands now, or None if it is gone or junk."""
        if not locks.SUPPORTED:
            return _unposted().get(token)
        known = self._known.get(token)
        if token in self._known and not (known and known.alive):
            return known
        try:
            descriptor = _open_foreign(self._path(token))
        except OSError as error:
            if error.errno in _NOT_A_RECORD:
                return _unposted().get(token)
            raise self._unusable(error) from None
        try:
            status = os.fstat(descriptor)
            if not known and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
                known = decode(os.read(descriptor, MAX_BYTES))
            if known:
                # In this order, a holder that is letting go is never taken for one that is pending.
                granted = locks.is_raised(descriptor, locks.GRANTED)
                known = known._replace(
                    token=token,
                    uid=status.st_uid,
                    touched=status.st_mtime,
                    granted=granted,
                    alive=locks.is_raised(descriptor, locks.ALIVE),
                    stuck=bool(known.wants) and locks.is_raised(descriptor, locks.STUCK),
                )
        finally:
            os.close(descriptor)
        self._known[token] = known
        return known

    def post(self, record: Record) -> Entry:
        """Publish a record. Nobody sees it before it is whole, readable and alive."""
        record = record._replace(token=new_token())
        path = self._path(record.token)
        draft = path.removesuffix(_SUFFIX) + _DRAFT
        with _descriptors:
            entry = Entry(record, draft)
            try:
                entry.descriptors = (self._open_directory(),)
                entry.descriptors = (
                    os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600),
                    *entry.descriptors,
                )
                entry.set_flag(locks.ALIVE)
                with open(entry.descriptors[0], "wb", closefd=False) as file:
                    file.write(encode(record))
                os.fchmod(entry.descriptors[0], 0o644)
                os.rename(draft, path)
            except BaseException as error:
                entry.close()
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                if isinstance(error, OSError):
                    raise self._unusable(error) from None
                raise
            entry.path = path
        return entry

    def join(self, record: Record) -> Entry | None:
        """Take a second grip on a granted record. None if it has died: the dead are not revived."""
        with _descriptors:
            entry = Entry(record, self._path(record.token))
            try:
                entry.descriptors = (self._open_directory(),)
                entry.descriptors = _open_foreign(self._path(record.token)), *entry.descriptors
                if locks.is_raised(entry.descriptors[0], locks.ALIVE):
                    entry.set_flag(locks.ALIVE)
                    if locks.is_raised(entry.descriptors[0], locks.ALIVE):
                        entry.grant()
                        return entry
            except FileNotFoundError:
                pass
            except OSError as error:
                entry.close()
                raise self._unusable(error) from None
            entry.close()
        return None

    def delete(self, tokens: Iterable[str]) -> None:
        """Delete dead records, and drafts that a killed writer left."""
        paths = list(map(self._path, tokens))
        for name in self._names():
            if name.endswith(_DRAFT):
                with contextlib.suppress(OSError):
                    draft = os.path.join(self.directory, name)
                    paths += [draft] * (time.time() - os.lstat(draft).st_mtime > 24 * 3600)
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def last_change(self) -> int | None:
        try:
            return os.stat(self.directory).st_mtime_ns
        except OSError:
            return None

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.directory) if locks.SUPPORTED else []
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []  # `post` will say what is wrong.

    def _path(self, token: str) -> str:
        return os.path.join(self.directory, token + _SUFFIX)

    def _open_directory(self) -> int:
        if not locks.SUPPORTED:
            raise LedgerError("Reservations need Linux's file locks. Use find_usable_cuda_devices here.")
        is_default = self.directory == DEFAULT_DIRECTORY
        try:
            os.makedirs(self.directory, _SHARED_MODE)
            created = True
        except FileExistsError:
            created = False
        for _ in range(20):  # Another user may be between making the directory and opening it up.
            if os.access(self.directory, os.W_OK | os.R_OK, effective_ids=True) or not os.path.isdir(
                self.directory
            ):
                break
            time.sleep(0.01)
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW * is_default))
        if created or (is_default and stat.S_IMODE(os.fstat(descriptor).st_mode) != _SHARED_MODE):
            with contextlib.suppress(PermissionError):
                os.fchmod(descriptor, _SHARED_MODE)  # The umask has narrowed it.
        locks.keep_from_cleaners(descriptor)
        return descriptor

    def _unusable(self, error: OSError) -> LedgerError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return LedgerError(
            f"GPU claims cannot be recorded in {self.directory}: {error.strerror}. "
            f"{'Free some space there' if full else 'Make it a directory with mode 1777'}, "
            "or have everyone on this machine set ANYDEVICE_DIR to another."
        )


def new_token() -> str:
    return os.urandom(12).hex()


def _unposted() -> dict[str, Record]:
    return {entry.record.token: entry.record for entry in list(_entries) if not entry.path}


def _open_foreign(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)


def _after_fork() -> None:
    _descriptors.release()
    for entry in list(_entries):
        if not entry.kept_by_forks and entry.kept_by_forks_of != threading.get_ident():
            entry.close()  # A data loader's worker must not keep a crashed script's lease alive.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_descriptors.acquire, after_in_parent=_descriptors.release, after_in_child=_after_fork
    )
