"""This process's grip on one record."""

from __future__ import annotations

import os

from ..system.forks import PerProcess, no_fork
from ..system.locks import FlagFile
from .record import Record

# The flags on a record's file.
ALIVE, GRANTED, STUCK = range(3)
FIRST_SEAT = 16  # From here on, one for each local rank that holds the record.

# Where no file can be written, the threads of one process still see each other's records here.
_unrecorded: PerProcess[dict[str, Entry]] = PerProcess(dict)


class Entry:
    """A record that this process keeps alive. Without a file, only this process knows of it."""

    def __init__(self, record: Record, file: FlagFile | None = None) -> None:
        self.record, self.file = record, file
        self.seat: int | None = None
        if file is None:
            _unrecorded.value[record.token] = self

    @property
    def is_open(self) -> bool:
        return self.file.is_open if self.file else _unrecorded.value.get(self.record.token) is self

    def set_flag(self, flag: int, raised: bool = True) -> None:
        if self.file and self.file.is_open:
            (self.file.hold if raised else self.file.drop)(flag)

    def grant(self) -> None:
        self.set_flag(GRANTED)
        self.record = self.record._replace(granted=True)

    def take_seat(self, seat: int) -> bool:
        """Hold the record as one local rank, and say whether no other process does so."""
        self.seat = seat
        self.set_flag(FIRST_SEAT + seat)
        return not (self.file and self.file.is_held_elsewhere(FIRST_SEAT + seat))

    def withdraw(self) -> None:
        """Let go, for forks too, and delete the record unless a rank or a job still holds it."""
        if self.file is None:
            _unrecorded.value.pop(self.record.token, None)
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


def unrecorded() -> dict[str, Record]:
    return {token: entry.record for token, entry in list(_unrecorded.value.items())}
