"""The seam between the search and one maker's devices.

A vendor is not an accelerator: NVIDIA and AMD both serve "cuda", and one card can serve two accelerators.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from ..exceptions import warn_once
from ..system.children import Children, Message
from .device import Condition, Device, Inventory
from .torch_state import empty_torch_cache, has_torch_started, started_torch

ACCELERATOR_VARIABLE = "ANYDEVICE_ACCELERATOR"  # What "auto" means.

OK, ABSENT, NOTE, FAULT = "ok", "absent", "note", "fault"


class Finding(NamedTuple):
    """What one of the doctor's checks reports."""

    check: str  # A backend's name, or "driver", "mask", "order", "gpu" or "ledger".
    status: str
    message: str


class Scan(NamedTuple):
    """What a scan is asked for."""

    usage: bool = True  # Memory, load, processes and health too, of the devices that the mask permits.
    hidden_too: bool = False
    # Seconds after which a silent device counts as hung once the driver has answered. None is the deadline.
    patience: float | None = None
    unread: Set[str] = frozenset()  # The ids of devices that would hang. They are listed, but not measured.
    exact: bool = False  # The caller may take a device without a probe, so no ordinal may be a guess.

    def measures(self, device: Device) -> bool:
        return self.usage and (self.hidden_too or device.permitted) and device.id not in self.unread


class ProbeResult(NamedTuple):
    """What a probe showed. `UNTRIED` means that the scan had the ordinals wrong, and must be repeated."""

    condition: Condition
    text: str | None = None  # The cause and the remedy: of a failure, or of having no figures.
    free: int | None = None  # As the probe saw it, its own context counted as used.
    total: int | None = None
    unified: bool = False

    @classmethod
    def of(cls, answer: Message) -> "ProbeResult":
        """Read a worker's answer: the figures, or an `error` and perhaps `hung` or `full`."""
        if answer.get("hung"):
            return cls(Condition.HUNG, f"hung: its probe gave {answer['error']}; it may need a reset")
        if answer.get("full"):
            return cls(Condition.FULL, f"it is full, or another process has it to itself ({answer['error']})")
        if "error" in answer:
            return cls(Condition.BROKEN, f"its probe failed ({answer['error']}); it may need a reset")
        return cls(Condition.PROVEN, **answer)

    def applied_to(self, device: Device) -> Device:
        device = device.with_health(self.condition, self.text)
        if self.condition is not Condition.PROVEN or device.reading.measured:
            return device
        # The vendor had no other way to read this device.
        total = device.reading.total or self.total
        device = device.with_reading(measured=True, total=total)
        if self.unified:
            return device.with_host_memory()
        if device.reading.unified:
            return device
        if total is None or self.free is None:
            return device.with_reading(doubt=self.text)
        return device.with_reading(free=self.free, used=total - self.free)


class Monitor(NamedTuple):
    """How to understand a child that keeps reading some devices, more cheaply than scans could."""

    to_devices: Callable[[Message], list[Device]]
    patience: float  # Seconds of silence, once it has spoken, after which a scan must take over.


class Vendor(ABC):
    """No method may start a driver in the caller, and each takes at most one deadline."""

    name: str  # As in "NVIDIA".
    accelerator: str  # The name of the accelerator that drives its devices.
    runtime: str  # What numbers them in a process, as in "CUDA".
    masks: tuple[str, ...]  # The variables that hide devices. `anydevice find` prints a value of the first.
    # The bare workers that `scan` and `probe` use, if any. The search starts them ahead of time.
    scan_worker: str | None = None
    probe_worker: str | None = None

    @abstractmethod
    def scan(self, wanted: Scan) -> Inventory:
        """Return the devices, their usage and their links. A sick driver gives a `Problem`, not an error."""

    @abstractmethod
    def probe(self, devices: Sequence[Device], children: Children) -> dict[str, ProbeResult]:
        """Try all devices at once, in `children`, which the caller ends. Return a result for each id."""

    @abstractmethod
    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        """Return the variables that give a job these devices in order. They need have no ordinal here."""

    def seems_present(self) -> bool:
        """Say at once, with no child and no library loaded, whether its driver may be here."""
        return True

    def has_started(self) -> bool:
        """Say, without starting it, whether its runtime has read the masks here or before this fork."""
        return has_torch_started(self.accelerator)

    def standalone_mask(self, inventory: Inventory, devices: Sequence[Device]) -> str:
        """Return a value of the first mask that is right with no other variable changed."""
        return self.job_environment(inventory, devices)[self.masks[0]]

    def cache_key(self) -> object:
        """Return what a count depends on. It is asked at every count, so it must be quick."""
        return started_torch(self.accelerator), *map(os.environ.get, self.masks)

    def masks_in_force(self) -> str:
        return settings_of(self.masks)

    def monitor(self, devices: Sequence[Device], children: Children, pause: float = 0) -> Monitor | None:
        """Start watching devices, and rest up to `pause` seconds between readings if that saves work.

        Without a monitor, a waiter scans every few seconds.
        """
        return None

    def with_torch_problems(self, inventory: Inventory) -> Inventory:
        """Set `torch_problem` on the devices that the installed torch cannot run on."""
        return inventory

    def empty_cache(self, ordinals: Collection[int]) -> None:
        """Give back what the caller's torch has cached on these devices, which would keep them occupied."""
        empty_torch_cache(self.accelerator, ordinals)

    def check(self, inventory: Inventory) -> Iterator[Finding]:
        """Yield the doctor's findings on the driver and the mask."""
        if problem := inventory.problem:
            status = FAULT if problem.broken or problem.masked else ABSENT
            yield Finding("mask" if problem.masked else "driver", status, str(problem))


def settings_of(names: Iterable[str]) -> str:
    """Quote those of these variables that are set."""
    return " and ".join(f"{name}={os.environ[name]!r:.80}" for name in names if name in os.environ)


def warn_of_late_mask(masks: Iterable[str], runtime: str) -> None:
    names = " or ".join(masks)
    warn_once(
        f"{names} was changed after {runtime} had started in this process, so the change has no effect."
    )


def hiding_environment(vendors: Iterable[Vendor]) -> dict[str, str]:
    """Return the variables that hide all devices of these vendors. A job's own variables go on top."""
    return {
        name: value
        for vendor in vendors
        for name, value in vendor.job_environment(Inventory(), []).items()
        if name in vendor.masks
    }
