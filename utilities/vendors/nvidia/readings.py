"""From what the workers report to `Device`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...system.host import IS_WINDOWS, is_wsl
from ..device import Device, DeviceProcess

# Some drivers report a memory figure for these, but it counts the host's page cache as used.
_UNIFIED_MODELS = {"GB10", "Orin", "Thor"}
_PROHIBITED = "its compute mode is prohibited; an administrator can allow it (nvidia-smi -c 0)"


class Place(NamedTuple):
    """Where a GPU or a MIG instance sits: a device's `vendor_data`."""

    bus: tuple[int, int, int] | None = None
    parent: str | None = None  # Of an instance: its GPU's UUID, and "gpu instance/compute instance".
    instance: str | None = None


def place_of(device: Device) -> Place:
    return device.vendor_data or Place()


def is_instance(device: Device) -> bool:
    return device.id.startswith("MIG-")


def to_device(reported: dict[str, Any]) -> Device:
    fields = dict(reported)
    place = Place(*(fields.pop(name, None) for name in Place._fields))
    mode, in_mig_mode = fields.pop("mode", None), fields.pop("mig", False)
    processes = tuple(map(DeviceProcess._make, fields.pop("processes", ())))
    device = Device(**fields, vendor_data=place, processes=processes, exclusive=mode == "exclusive")
    if mode == "prohibited":
        device = device._replace(fault=device.fault or _PROHIBITED)
    if in_mig_mode:
        device = device._replace(divided="it is in MIG mode, so only its instances can be used")
    if is_instance(device):
        device = device._replace(alone="a process can use only one MIG instance")
    if device.display is None and (IS_WINDOWS or is_wsl()):  # There, NVML may show nothing of a desktop.
        device = device._replace(display=True)
    if device.unified or _UNIFIED_MODELS & set((device.name or "").split()):
        device = device.with_host_memory()._replace(integrated=True)
    return device


def has_plain_numbers(devices: Sequence[Device]) -> bool:
    """Say whether, under PCI_BUS_ID order, CUDA's integers are sure to be nvidia-smi's."""
    whole = [device for device in devices if device.capability and not device.divided]
    buses = [bus for device in whole if (bus := place_of(device).bus)]
    return 0 < len(buses) == len(devices) and buses == sorted(buses)


def has_one_model(devices: Sequence[Device]) -> bool:
    """Say whether CUDA's default order, fastest first, is the PCI order."""
    return len({device.name for device in devices if device.id and not is_instance(device)}) == 1
