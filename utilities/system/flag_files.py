"""What a file with flags is on every system. `locks` gives this system's kind."""

from __future__ import annotations

import os
from typing import NamedTuple

DRAFT_SUFFIX = ".draft"

User = int | str  # A uid, or on Windows a security identifier.


class Glimpse(NamedTuple):
    content: bytes
    owner: User
    touched: float
    held: list[bool]


class Grip:
    """This process's grip on a file. A forked child loses it, unless it is `kept_by_forks`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.kept_by_forks = False
        self.descriptors: list[int] = []  # The file's is the last. Only `system` reads them.
        self._opener = os.getpid()

    @property
    def is_open(self) -> bool:
        return bool(self.descriptors)

    @property
    def is_inherited(self) -> bool:
        return self._opener != os.getpid()
