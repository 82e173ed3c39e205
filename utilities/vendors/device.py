"""What every vendor says about its devices. Sizes are bytes, and an unknown value is None."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

from ..system.host import host_memory
from ..units import MIB
from .problem import Problem

NOISE = 64 * MIB  # Less than any context, and more than an X server keeps on a GPU without a display.


class Link(IntEnum):
    """How two devices reach each other. Lower is closer."""

    DIRECT = 0  # The vendor's own interconnect.
    PCIE_SWITCH = 1
    NUMA_NODE = 2
    FAR = 3


class DeviceProcess(NamedTuple):
    pid: int  # The host's, which may mean nothing inside a container.
    memory: int | None
    draws: bool = False
    computes: bool = True


class Reading(NamedTuple):
    """A device's memory and use at one moment."""

    measured: bool = False  # Else only a probe can tell how it is used.
    total: int | None = None
    used: int | None = None  # None where the figure would count the host's cache.
    free: int | None = None
    idle_use: int = 0  # How much of `used` may be the driver's own, where it has no figure for that.
    estimated: bool = False  # `free` is what one process could have, and says nothing of the others.
    unified: bool = False  # Its memory is the host's.
    holds_cache: bool = False  # The system keeps files in its memory, so `used` tells nothing of jobs.
    load: int | None = None  # Percent.
    display: bool | None = None
    processes: tuple[DeviceProcess, ...] = ()
    doubt: str | None = None  # Why neither these figures nor a probe can tell that it is free.

    @property
    def capacity(self) -> int | None:
        """The memory that programs can have: the total less the driver's reserve."""
        return self.total if self.used is None or self.free is None else self.used + self.free


class Condition(IntEnum):
    """From `BROKEN` on, a device cannot be used."""

    UNTRIED = auto()
    PROVEN = auto()  # A probe has just passed.
    FULL = auto()  # It had no room for a probe.
    BROKEN = auto()
    STARTING = auto()  # The fault ends by itself, as while a service comes up.
    HUNG = auto()  # It missed a deadline.
    PASSED_OVER = auto()  # A note says that it hung lately, so it has not been tried.


class Health(NamedTuple):
    condition: Condition = Condition.UNTRIED
    text: str | None = None  # The cause and the remedy.
    repair: str | None = None  # Why it wants a reset, though it works.


class Device(NamedTuple):
    """One thing that a job can be given: a card, or a partition of one."""

    # The same under every mask, in every container and with every torch. Empty if it is too sick to say.
    id: str = ""
    accelerator: str = "cuda"
    number: int | None = None  # As the vendor's own tool shows it.
    name: str | None = None
    capability: tuple[int, int] | None = None
    architecture: str | None = None  # Of AMD's, as in "gfx1030".
    integrated: bool = False  # Part of the processor, and so weaker than any card beside it.
    exclusive: bool = False  # It takes one process at a time.
    divided: str | None = None  # Why only its partitions, which follow it in the list, can be used.
    alone: str | None = None  # Why a job that has it can have no other device.
    overlaps: tuple[str, ...] = ()  # Other ids for the same hardware: a card's tiles, or a tile's card.
    card: Any = None  # What its vendor's worker reads it by. None where no worker can.
    vendor_data: Any = None  # Only its vendor reads this.

    reading: Reading = Reading()
    health: Health = Health()

    # As the caller sees it.
    ordinal: int | None = None
    permitted: bool = False  # By the mask. A partition can be that and have no ordinal.
    torch_problem: str | None = None  # Why the installed torch cannot run on it, if that was checked.

    @property
    def label(self) -> str:
        if self.ordinal is not None:
            return f"{self.accelerator}:{self.ordinal}"
        return self.id[:12] if self.alone or self.number is None else f"GPU {self.number}"

    @property
    def fault(self) -> str | None:
        """Why it cannot be used, and the remedy."""
        return self.health.text if self.health.condition >= Condition.BROKEN else None

    def is_(self, condition: Condition) -> bool:
        return self.health.condition is condition

    def with_reading(self, **figures: Any) -> "Device":
        return self._replace(reading=self.reading._replace(**figures))

    def with_health(self, condition: Condition, text: str | None = None) -> "Device":
        device = self._replace(health=Health(condition, text, self.health.repair))
        return device.with_reading(measured=True) if device.fault else device  # No probe need try it.

    def with_host_memory(self) -> "Device":
        """Return it with the figures of a device whose memory is the host's."""
        host = host_memory()
        total = self.reading.total or host.total
        free = None if host.available is None or total is None else min(host.available, total)
        return self.with_reading(unified=True, total=total, used=None, free=free)

    def updated_from(self, newer: "Device") -> "Device":
        """Return a newer description of this device, with what only a whole scan finds out."""
        return newer._replace(
            ordinal=self.ordinal, permitted=self.permitted, torch_problem=self.torch_problem
        )


def health_from(fault: str | None, repair: str | None = None) -> Health:
    return Health(Condition.BROKEN if fault else Condition.UNTRIED, fault, repair)


def dashed(uuid: bytes) -> str:
    """Write sixteen bytes as a UUID."""
    text = uuid.hex()
    return "-".join((text[:8], text[8:12], text[12:16], text[16:20], text[20:]))


class Inventory(NamedTuple):
    """One vendor's devices at one moment."""

    devices: Sequence[Device] = ()  # In the order of the vendor's tool, the sick and the hidden ones too.
    links: Mapping[frozenset[str], Link] = {}  # By pairs of ids. A missing pair is far.
    # The devices on which the caller has a context, and what torch holds there, if it is torch's.
    contexts: Mapping[str, int | None] = {}
    problem: Problem | None = None
    why_so_few: str | None = None  # What, other than the mask, keeps devices from having an ordinal.

    @property
    def visible(self) -> list[Device]:
        """The devices that have an ordinal, in that order."""
        numbered = [device for device in self.devices if device.ordinal is not None]
        return sorted(numbered, key=lambda device: device.ordinal or 0)

    @property
    def is_absent(self) -> bool:
        return self.problem is not None and not (self.problem.broken or self.problem.masked)

    def updated(self, devices: Iterable[Device]) -> "Inventory":
        newer = {device.id: device for device in devices if device.id}
        return self._replace(devices=[newer.get(device.id, device) for device in self.devices])
