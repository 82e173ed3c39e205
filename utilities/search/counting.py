"""Count GPUs. The answer is kept until the mask changes, so that only the first call starts a child."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..vendors.nvidia.caller import started_torch_cuda
from ..vendors.nvidia.inventory import Inventory, take_inventory
from ..vendors.nvidia.masks import ORDER, ROCM_MASKS

_VARIABLES = (*ROCM_MASKS, ORDER)
_latest: tuple[object, Inventory, int, bool] | None = None


def num_cuda_devices() -> int:
    """Return how many devices CUDA would show under the current mask. Fork stays safe."""
    latest = _latest
    return latest[2] if latest and latest[0] == _circumstances() else len(visible_inventory().visible)


def is_cuda_available() -> bool:
    """Say whether CUDA would show a device under the current mask. Fork stays safe."""
    return num_cuda_devices() > 0


def visible_inventory(measure: bool = False) -> Inventory:
    """Return the latest inventory that was taken under the current mask. Its usage may be old."""
    latest = _latest
    if latest and latest[0] == _circumstances() and latest[3] >= measure:
        return latest[1]
    return fresh_inventory(measure)


def fresh_inventory(
    measure: bool = True, hidden_too: bool = False, meanwhile: Callable[[], None] | None = None
) -> Inventory:
    global _latest
    circumstances = _circumstances()
    hung = [gpu for gpu in _latest[1].gpus if gpu.hung] if _latest else []
    inventory = take_inventory(measure, hidden_too, hung, meanwhile)
    _latest = circumstances, inventory, len(inventory.visible), measure
    return inventory


def _circumstances() -> object:
    return started_torch_cuda(), *map(os.environ.get, _VARIABLES)
