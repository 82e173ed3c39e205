"""An AMD device's `vendor_data`."""

from __future__ import annotations

from typing import NamedTuple

from ..device import Device
from .kfd import Node


class Place(NamedTuple):
    address: str
    node: Node | None = None  # None where the kernel's files are missing.
    rocr_entry: str | None = None  # What names it in ROCr's mask, if that is known.
    hip_entry: str | None = None  # What names it in HIP's mask, under the inherited mask of ROCr.


def place_of(device: Device) -> Place:
    place: Place = device.vendor_data
    return place
