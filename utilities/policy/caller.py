"""How the one who asks is related to the claims and the devices."""

from __future__ import annotations

from collections.abc import Mapping, Set
from enum import Enum
from typing import NamedTuple


class Mine(Enum):
    """Whether the calling thread was given a device by an earlier search."""

    NO = "no"
    IDLE = "idle"  # It was, and nothing runs there.
    IN_USE = "in use"  # It was, and has begun to compute since.


class Caller(NamedTuple):
    now: float
    pid: int = 0
    is_rank: bool = False

    # Claims, by token.
    ancestors: Set[str] = frozenset()  # Those that it runs under.
    own: Set[str] = frozenset()  # This thread's, whose devices it may take again.
    holds: Set[str] = frozenset()  # Those that this process keeps while it waits.
    jobs: Mapping[str, str] = {}  # This process's leases that a job runs under, each with that job's name.

    # Devices, by id.
    mine: Mapping[str, Mine] = {}
    contexts: Mapping[str, int | None] = {}  # See `Inventory.contexts`.
    of_other_threads: Set[str] = frozenset()  # Another thread was given them, and computes there.
    reserved: Set[str] = frozenset()  # This thread has reserved them, and cannot release them while it waits.
    job_choice: Set[str] = frozenset()  # Another rank, which has ended since, chose them at this call.

    # Processes on the devices. Inside a container, the driver's pids are the host's and mean nothing.
    recognises_pids: bool = False
    kin: Set[int] = frozenset()  # Those of its own job: its descendants and its fellow ranks.
