"""The directory of records. There is no mutex over it: one Ctrl-Z would then freeze the machine."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterable

from ..exceptions import HostError
from ..system import locks
from ..system.folders import DEFAULT_FOLDER, SHARED_RIGHTS
from ..system.host import OPEN_FILES_REMEDY, kernel_id
from ..system.locks import FlagFile
from ..system.processes import user_name
from .entry import ALIVE, GRANTED, STUCK, Entry, new_token, unrecorded
from .record import MAX_BYTES, Record, decode, encode

_SUFFIX = ".json"
_DRAFT_LIFE_SECONDS = 24 * 3600
# Nobody can have posted in such a directory. `post` says what is wrong with it.
_NO_DIRECTORY = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


class LedgerError(HostError):
    """The directory of records cannot be used."""


class Ledger:
    def __init__(self, directory: str | None = None) -> None:
        chosen = directory or os.environ.get("ANYDEVICE_DIR", "").strip()
        self.directory = os.path.abspath(os.path.expanduser(chosen)) if chosen else DEFAULT_FOLDER
        self._seen: dict[str, Record | None] = {}  # Records are written once, and the dead stay dead.

    def read(self) -> list[Record]:
        """Return every record, the dead ones too."""
        tokens = self.tokens()
        self._seen = {token: self._seen[token] for token in tokens if token in self._seen}
        return [*filter(None, map(self._look_at_file, tokens)), *unrecorded().values()]

    def tokens(self) -> list[str]:
        return [name.removesuffix(_SUFFIX) for name in self.names() if name.endswith(_SUFFIX)]

    def look(self, token: str) -> Record | None:
        """Return one record as it stands now, or None if it is gone or junk."""
        return unrecorded().get(token) or (self._look_at_file(token) if locks.CAN_LOCK else None)

    def post(self, record: Record) -> Entry:
        """Publish a record. Nobody sees it before it is whole, readable and alive."""
        if not locks.CAN_LOCK:
            raise LedgerError("Claims on GPUs need Linux or Windows, and a Python that can lock files.")
        record = record._replace(token=new_token(), kernel=kernel_id())
        try:
            return Entry(record, FlagFile.publish(self._path(record.token), encode(record), ALIVE))
        except OSError as error:
            raise self._unusable(error) from None

    def join(self, record: Record) -> Entry | None:
        """Take a second grip on a granted record. None if it has died: the dead are not revived."""
        if not locks.CAN_LOCK:
            return None
        try:
            file = FlagFile.open(self._path(record.token))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._unusable(error) from None
        if file.is_held_elsewhere(ALIVE):
            file.hold(ALIVE)
            # Asked again: if its holder left just before, others may have seen it dead.
            if file.is_held_elsewhere(ALIVE):
                entry = Entry(record, file)
                entry.grant()
                return entry
        file.close()
        return None

    def delete(self, tokens: Iterable[str]) -> None:
        """Delete dead records, and the drafts that killed writers left long ago."""
        for token in tokens:
            locks.delete(self._path(token))
        for name in self.names():
            path = os.path.join(self.directory, name)
            with contextlib.suppress(OSError):
                if (
                    name.endswith(locks.DRAFT_SUFFIX)
                    and time.time() - os.lstat(path).st_mtime > _DRAFT_LIFE_SECONDS
                ):
                    os.unlink(path)

    def last_change(self) -> int | None:
        """Return something that differs once a record has been posted or deleted."""
        try:
            return os.stat(self.directory).st_mtime_ns
        except OSError:
            return None

    def _look_at_file(self, token: str) -> Record | None:
        record = self._seen.get(token)
        if token in self._seen and not (record and record.alive):
            return record
        try:
            # GRANTED first, so that a holder which lets go meanwhile is never taken for a pending one.
            seen = locks.glimpse(self._path(token), (GRANTED, ALIVE, STUCK), 0 if record else MAX_BYTES)
        except OSError as error:
            if error.errno in locks.NO_LOCKS_ERRORS:
                return None
            raise self._unusable(error) from None
        if seen is None:
            return None
        if record := record or decode(seen.content):
            granted, alive, stuck = seen.held
            record = record._replace(
                token=token,
                uid=seen.owner,
                user=user_name(seen.owner),
                touched=seen.touched,
                granted=granted,
                alive=alive,
                stuck=stuck,
            )
        self._seen[token] = record
        return record

    def names(self) -> list[str]:
        try:
            return os.listdir(self.directory) if locks.CAN_LOCK else []
        except OSError as error:
            if error.errno in _NO_DIRECTORY:
                return []
            raise self._unusable(error) from None

    def _path(self, token: str) -> str:
        return os.path.join(self.directory, token + _SUFFIX)

    def _unusable(self, error: OSError) -> LedgerError:
        move = "have everyone on this machine set ANYDEVICE_DIR to"
        cause, remedy = error.strerror, f"Make it a directory with {SHARED_RIGHTS}, or {move} another"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = f"Free some space there, or {move} another directory"
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            remedy = OPEN_FILES_REMEDY
        elif error.errno in locks.NO_LOCKS_ERRORS:
            cause = f"its file system has no working locks ({cause})"
            remedy = f"Mount it with locks, or {move} a directory on a local disk"
        return LedgerError(f"GPU claims cannot be recorded in {self.directory:.200}: {cause}. {remedy}.")
