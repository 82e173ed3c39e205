"""One-line helpers for training scripts, under the names that such scripts already use."""

from __future__ import annotations

import gc
import sys

from ..utilities.exceptions import AcceleratorUnavailableError, warn
from .accelerator import Accelerator
from .common.arguments import split_device
from .common.lazy_torch import torch
from .registry import AcceleratorRegistry, get_accelerator, loaded_accelerators, lookup

__all__ = [
    "HAS_CUDA",
    "HAS_MPS",
    "HAS_XPU",
    "clean_memory",
    "clean_memory_on_device",
    "current_accelerator",
    "get_preferred_device",
    "init_ipex",
    "is_available",
    "synchronize",
    "synchronize_device",
]

# Worked out when read, so that importing this module counts nothing.
HAS_CUDA: bool
HAS_MPS: bool
HAS_XPU: bool


def __getattr__(name: str) -> bool:
    if name not in ("HAS_CUDA", "HAS_MPS", "HAS_XPU"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _has(name.removeprefix("HAS_"))


def clean_memory() -> None:
    """Collect garbage, and empty the cache of every device that this process has used."""
    gc.collect()
    for accelerator in loaded_accelerators():
        Accelerator.teardown(accelerator)  # A subclass's may do more than empty the caches.


def clean_memory_on_device(device: torch.device | str | None) -> None:
    """Collect garbage, and empty one device's cache if it was ever used."""
    gc.collect()
    if _is_redirected(device):
        with torch.cuda.device(split_device(device)[1]):
            torch.cuda.empty_cache()
    elif accelerator := _in_use_for(device):
        accelerator.empty_cache(device)


def synchronize_device(device: torch.device | str | None) -> None:
    """Wait for one device's work, if it was ever used."""
    if _is_redirected(device):
        torch.cuda.synchronize(split_device(device)[1])
    elif accelerator := _in_use_for(device):
        accelerator.synchronize(device)


def get_preferred_device() -> torch.device:
    """Return the device that "auto" picks: the CPU where there is no GPU, but not where it is broken."""
    return get_accelerator().device()


def is_available() -> bool:
    """Say whether there is anything better than the CPU. Raises `RuntimeError` if that is broken."""
    return get_accelerator().device_type != "cpu"


def current_accelerator() -> torch.device:
    """Return the preferred device. Raises `RuntimeError` if that is the CPU."""
    accelerator = get_accelerator()
    if accelerator.device_type == "cpu":
        raise AcceleratorUnavailableError(
            "There is no accelerator, only the CPU. `anydevice doctor` says why, "
            "and get_preferred_device() accepts the CPU."
        )
    return accelerator.device()


def synchronize() -> None:
    """Wait for the preferred device's work, if it was ever used."""
    accelerator = get_accelerator()
    if accelerator.in_use():
        accelerator.synchronize()


def init_ipex() -> None:
    """Redirect CUDA calls to the XPU, if there is one and CUDA does not work."""
    if not _has("xpu") or _has("cuda"):
        return
    from .redirect import ipex_init

    succeeded, error = ipex_init()
    if not succeeded:
        warn(f"CUDA calls are not redirected to the XPU: {error}")


def _has(name: str) -> bool:
    return name in AcceleratorRegistry and bool(AcceleratorRegistry.get(name).is_available())


def _is_redirected(device: torch.device | str | None) -> bool:
    """Say whether a CUDA device stands for another, which only torch.cuda then knows."""
    is_cuda = device is not None and split_device(device)[0] == "cuda"
    return is_cuda and "torch" in sys.modules and hasattr(torch.cuda.is_available, "_redirected")


def _in_use_for(device: torch.device | str | None) -> Accelerator | None:
    if device is None or (kind := split_device(device)[0]) == "meta":
        return None
    accelerator = lookup(kind)
    return accelerator if accelerator.in_use() and accelerator.is_available() else None
