"""Read `CUDA_VISIBLE_DEVICES` as the driver does. A mistake is named, never repaired: CUDA would not."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..device import Device
from .readings import is_instance, traits_of

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
NO_DEVICE = "-1"  # Not "", which Windows drops.
UUID_PREFIXES = ("GPU-", "MIG-")


class MaskReading(NamedTuple):
    devices: list[Device]
    flaw: str | None = None  # Why the reading ended early.


def read_mask(mask: str | None, gpus: Sequence[Device]) -> MaskReading:
    """Return the devices that a mask names, in its order. Integers count the whole GPUs of `gpus`."""
    numbered = [gpu for gpu in gpus if not is_instance(gpu)]
    if mask is None:
        return MaskReading(numbered)
    by_uuid = mask.startswith(UUID_PREFIXES)  # The first entry sets the kind for all.
    named: list[Device] = []
    for entry in mask.removesuffix(",").split(","):
        matches = _with_uuid(entry, gpus) if by_uuid else _with_number(entry, numbered)
        if len(matches) != 1:
            return MaskReading(named, f"{entry!r:.60} names {'several GPUs' if matches else 'no GPU'}")
        if matches[0] in named:
            return MaskReading([], f"{entry!r:.60} repeats a GPU, which hides them all")
        named += matches
    return MaskReading(named)


def _with_number(entry: str, gpus: list[Device]) -> list[Device]:
    number = re.match(r"\s*([+-]?)0*([0-9]{1,9})", entry)  # Text after it is ignored.
    index = int(number[1] + number[2]) if number else -1
    return gpus[index : index + 1] if index >= 0 else []


def _with_uuid(entry: str, gpus: Sequence[Device]) -> list[Device]:
    if not entry.startswith(UUID_PREFIXES) or entry in UUID_PREFIXES:
        return []
    if older := re.fullmatch(r"MIG-(GPU-[^/]+)/(\d+/\d+)", entry):
        siblings = [gpu for gpu in gpus if (traits_of(gpu).parent or "").startswith(older[1])]
        return [gpu for gpu in siblings if traits_of(gpu).instance == older[2]]
    return [gpu for gpu in gpus if gpu.id.startswith(entry)]
