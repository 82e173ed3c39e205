"""Read `CUDA_VISIBLE_DEVICES` as the driver does. A mistake is named, never repaired: CUDA would not."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..device import Gpu

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
ROCM_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", MASK)
NO_DEVICE = "-1"  # Not "", which Windows drops.

_UUID_PREFIXES = ("GPU-", "MIG-")


class MaskReading(NamedTuple):
    gpus: list[Gpu]
    flaw: str | None = None  # Why the reading ended early.


def read_mask(mask: str | None, gpus: Sequence[Gpu]) -> MaskReading:
    """Return the devices that a mask names, in its order. Integers count the whole GPUs of `gpus`."""
    numbered = [gpu for gpu in gpus if not gpu.is_instance]
    if mask is None:
        return MaskReading(numbered)
    by_uuid = mask.startswith(_UUID_PREFIXES)  # The first entry sets the kind for all.
    named: list[Gpu] = []
    for token in mask.removesuffix(",").split(","):
        matches = _with_uuid(token, gpus) if by_uuid else _with_number(token, numbered)
        if len(matches) != 1:
            return MaskReading(named, f"{token!r:.60} names {'several GPUs' if matches else 'no GPU'}")
        if matches[0] in named:
            return MaskReading([], f"{token!r:.60} repeats a GPU, which hides them all")
        named += matches
    return MaskReading(named)


def _with_number(token: str, gpus: list[Gpu]) -> list[Gpu]:
    number = re.match(r"\s*([+-]?)0*([0-9]{1,9})", token)  # Text after it is ignored.
    index = int(number[1] + number[2]) if number else -1
    return gpus[index : index + 1] if index >= 0 else []


def _with_uuid(token: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    if not token.startswith(_UUID_PREFIXES) or token in _UUID_PREFIXES:
        return []
    if older := re.fullmatch(r"MIG-(GPU-[^/]+)/(\d+/\d+)", token):
        return [gpu for gpu in gpus if (gpu.parent or "").startswith(older[1]) and gpu.instance == older[2]]
    return [gpu for gpu in gpus if gpu.uuid.startswith(token)]


def rocm_entries(count: int, physical: bool = False) -> list[str]:
    """Return what HIP's mask calls each ordinal or, if `physical`, what ROCR's mask under it does."""
    entries = [str(ordinal) for ordinal in range(count)]
    below, hip, cuda = map(os.environ.get, ROCM_MASKS)
    for mask in (cuda if hip is None else hip, below if physical else None):
        if mask:
            listed = {str(index): entry.strip() for index, entry in enumerate(mask.split(","))}
            entries = [listed.get(entry, entry) for entry in entries]
    return entries
