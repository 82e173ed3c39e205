"""The directory of records. There is no mutex over it: one Ctrl-Z would then freeze the machine."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable

from ..exceptions import HostError
from ..system import locks
from ..system.folders import DEFAULT_FOLDER, how_to_share
from ..system.forks import no_fork
from ..system.host import OPEN_FILES_REMEDY, kernel_id
from ..system.locks import FlagFile
from ..system.processes import local_pid, pid_namespace, user_name
from .record import MAX_BYTES, Record, decode, encode

# The flags on a record's file.
ALIVE, GRANTED, STUCK = range(3)
_FIRST_RANK = 16  # From here on, one for each local rank that holds the record.

POLL_SECONDS = 0.04
_SUFFIX = ".json"
_OPENING_SECONDS = 0.1
_DRAFT_LIFE_SECONDS = 24 * 3600
# Nobody can have posted in such a directory. `post` says what is wrong with it.
_NO_DIRECTORY = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class LedgerError(HostError):
    """The directory of records cannot be used."""


class OpenRecord:
    """A record that this process keeps alive. Without a file, no other process knows of it."""

    def __init__(self, record: Record, file: FlagFile | None = None) -> None:
        self.record, self.file = record, file
        self.local_rank: int | None = None

    def set_flag(self, flag: int, raised: bool = True) -> None:
        if self.file and self.file.is_open:
            (self.file.hold if raised else self.file.drop)(flag)

    def touch(self) -> None:
        if self.file and self.file.is_open:
            with contextlib.suppress(OSError):  # A failing disk must not end a wait or a launch.
                self.file.touch()

    def grant(self) -> None:
        self.set_flag(GRANTED)
        self.record = self.record._replace(granted=True)

    def hold_as_rank(self, local_rank: int) -> bool:
        """Hold the record as one local rank, and say whether no other process does so."""
        self.local_rank = local_rank
        self.set_flag(_FIRST_RANK + local_rank)
        return not (self.file and self.file.is_held_elsewhere(_FIRST_RANK + local_rank))

    def withdraw(self) -> None:
        """Let go, for forks too, and delete the record unless a rank or a job still holds it."""
        if self.file is None:
            return
        with no_fork():
            try:
                if self.file.is_open and not self.file.is_inherited:
                    self.file.drop_all()
                    if not self.file.is_held_elsewhere(ALIVE):
                        self.file.delete()
            finally:
                self.file.close()


def new_token() -> str:
    return os.urandom(12).hex()


class Ledger:
    def __init__(self, directory: str | None = None) -> None:
        chosen = directory or os.environ.get("ANYDEVICE_DIR", "").strip()
        self.directory = os.path.normpath(os.path.expanduser(chosen)) if chosen else DEFAULT_FOLDER
        if not os.path.isabs(self.directory):
            raise ValueError(
                f"ANYDEVICE_DIR={chosen!r:.200} is a relative path, so jobs that start in different folders "
                "would not see each other's claims. Give an absolute one."
            )
        self.is_optional = False  # Its reader can do without it.
        self._seen: dict[str, Record | None] = {}  # Records are written once, and the dead stay dead.

    def read(self) -> list[Record]:
        """Return every record, the dead ones too."""
        found = {token: self.look(token) for token in self.tokens()}
        if found:  # One may have been replaced since the listing, by a record that the listing lacks.
            found |= {token: self.look(token) for token in self.tokens() if token not in found}
        self._seen = {token: self._seen[token] for token in found if token in self._seen}
        return list(filter(None, found.values()))

    def tokens(self) -> list[str]:
        return [name.removesuffix(_SUFFIX) for name in self._names() if name.endswith(_SUFFIX)]

    def paths(self, suffix: str) -> list[str]:
        return [os.path.join(self.directory, name) for name in self._names() if name.endswith(suffix)]

    def post(self, record: Record) -> OpenRecord:
        """Publish a record. Nobody sees it before it is whole, readable and alive."""
        record = record._replace(token=new_token(), kernel=kernel_id(), pid_namespace=pid_namespace())
        try:
            return OpenRecord(record, FlagFile.publish(self._path(record.token), encode(record), ALIVE))
        except OSError as error:
            raise self._unusable(error) from None

    def join(self, record: Record) -> OpenRecord | None:
        """Hold a granted record too. None if it has died: the dead are not revived."""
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
                joined = OpenRecord(record, file)
                joined.grant()
                return joined
        file.close()
        return None

    def delete(self, tokens: Iterable[str]) -> None:
        """Delete dead records, and the drafts that killed writers left long ago."""
        for token in tokens:
            locks.delete(self._path(token))
        for path in self.paths(locks.DRAFT_SUFFIX):
            with contextlib.suppress(OSError):
                if time.time() - os.lstat(path).st_mtime > _DRAFT_LIFE_SECONDS:
                    os.unlink(path)

    def last_change(self) -> int | None:
        """Return something that differs once a record has been posted or deleted."""
        try:
            return os.stat(self.directory).st_mtime_ns
        except OSError:
            return None

    def look(self, token: str) -> Record | None:
        """Return one record as it stands now, or None if it is gone or junk."""
        record = self._seen.get(token)
        if token in self._seen and not (record and record.alive):
            return record
        try:
            # GRANTED first, so that a holder which lets go meanwhile is never taken for a pending one.
            seen = locks.read_file(self._path(token), (GRANTED, ALIVE, STUCK), 0 if record else MAX_BYTES)
        except OSError as error:
            if error.errno in locks.NO_LOCKS_ERRORS:
                return None
            raise self._unusable(error) from None
        if seen is None:
            return None
        granted, alive, stuck = seen.held
        if record is None and (record := decode(seen.content)) and alive:  # A container has pids of its own.
            record = record._replace(pid=local_pid(record.pid, record.pid_namespace) or 0)
        if record:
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

    def watch(
        self,
        records: Iterable[Record],
        seen_at: float,
        give_up: float,
        tick: Callable[[], bool | None],
        interval: float = POLL_SECONDS,
    ) -> None:
        """Return once a record differs from how it was seen, `tick` returns True, or the time is up."""

        def condition(record: Record | None, now: float) -> object:
            if record is None or not record.alive:
                return None
            return record.granted, record.stuck, record.has_expired(now), record.is_stopped(now)

        before = {record.token: condition(record, seen_at) for record in records}
        while time.monotonic() < give_up:
            if any(condition(self.look(token), time.time()) != seen for token, seen in before.items()):
                return
            time.sleep(max(0, min(interval, give_up - time.monotonic())))
            if tick():
                return

    def _names(self, is_first_try: bool = True) -> list[str]:
        try:
            return os.listdir(self.directory)
        except OSError as error:
            is_closed = isinstance(error, PermissionError)
            if is_closed and is_first_try:  # Another user may have just made it, and be about to open it up.
                time.sleep(_OPENING_SECONDS)
                return self._names(is_first_try=False)
            if error.errno in _NO_DIRECTORY or (is_closed and self.is_optional):
                return []
            raise self._unusable(error) from None

    def _path(self, token: str) -> str:
        return os.path.join(self.directory, token + _SUFFIX)

    def _unusable(self, error: OSError) -> LedgerError:
        move = "have everyone on this machine set ANYDEVICE_DIR to"
        cause, remedy = error.strerror, f"{how_to_share(self.directory)}, or {move} another"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = f"Free some space there, or {move} another directory"
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            remedy = OPEN_FILES_REMEDY
        elif error.errno in locks.NO_LOCKS_ERRORS:
            cause = f"its file system has no working locks ({cause})"
            remedy = f"Mount it with locks, or {move} a directory on a local disk"
        return LedgerError(f"GPU claims cannot be recorded in {self.directory:.200}: {cause}. {remedy}.")
