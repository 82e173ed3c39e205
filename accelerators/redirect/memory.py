"""torch.cuda's memory figures, read from the target."""

from __future__ import annotations

import gc
from typing import Any

import torch

from ...utilities.units import format_bytes
from .journal import Journal, answer
from .target import Target

_RESETS = ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")


class _Meter:
    """Fills the gaps in an accelerator's figures, because programs do arithmetic on these."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._highest: dict[torch.device, tuple[int, int]] = {}

    def stats(self, device: Any = None) -> dict[str, int]:
        where = self._target.device(device)
        memory = self._target.accelerator.memory(where)
        allocated = _bytes_in_tensors(where) if memory.allocated is None else memory.allocated
        reserved = allocated if memory.reserved is None else memory.reserved
        peak, peak_reserved = self._highest.get(where, (0, 0))
        peak = max(peak, allocated) if memory.peak is None else memory.peak
        peak_reserved = max(peak_reserved, reserved, peak)
        self._highest[where] = peak, peak_reserved
        return {
            "active_bytes.all.current": allocated,
            "active_bytes.all.peak": peak,
            "allocated_bytes.all.current": allocated,
            "allocated_bytes.all.peak": peak,
            "reserved_bytes.all.current": reserved,
            "reserved_bytes.all.peak": peak_reserved,
        }

    def nested_stats(self, device: Any = None) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for key, value in self.stats(device).items():
            kind, pool, moment = key.split(".")
            nested.setdefault(kind, {}).setdefault(pool, {})[moment] = value
        return nested

    def summary(self, device: Any = None, abbreviated: bool = False) -> str:
        lines = [f"{key}: {format_bytes(value)}" for key, value in self.stats(device).items()]
        return "\n".join([f"Memory of {self._target.device(device)}, which stands in for CUDA", *lines])

    def reset_peaks(self, device: Any = None) -> None:
        where = self._target.device(device)
        self._target.accelerator.reset_peak_memory(where)
        self._highest.pop(where, None)

    def free_and_total(self, device: Any = None) -> tuple[int | None, int | None]:
        memory = self._target.accelerator.memory(self._target.device(device))
        if memory.free is None or memory.total is None:
            self._target.warn_once(
                f"{self._target.name} does not report its free or total memory, so "
                "torch.cuda.mem_get_info() gives None for it. Set the program's memory limit yourself."
            )
        return memory.free, memory.total


def patch(journal: Journal, target: Target) -> None:
    meter = _Meter(target)

    def figure(key: str) -> Any:
        return lambda device=None: meter.stats(device)[key]

    def empty_cache() -> None:
        target.accelerator.empty_cache(target.device())

    def set_fraction(fraction: float, device: Any = None) -> None:
        target.warn_once(
            f"torch.cuda.set_per_process_memory_fraction has no effect, because CUDA is redirected to "
            f"{target.name}. Limit the program's memory by its batch size."
        )

    functions = {
        "memory_allocated": figure("allocated_bytes.all.current"),
        "max_memory_allocated": figure("allocated_bytes.all.peak"),
        "memory_reserved": figure("reserved_bytes.all.current"),
        "memory_cached": figure("reserved_bytes.all.current"),
        "max_memory_reserved": figure("reserved_bytes.all.peak"),
        "max_memory_cached": figure("reserved_bytes.all.peak"),
        "memory_stats": meter.stats,
        "memory_stats_as_nested_dict": meter.nested_stats,
        "memory_summary": meter.summary,
        "mem_get_info": meter.free_and_total,
        **dict.fromkeys(_RESETS, meter.reset_peaks),
        "reset_accumulated_memory_stats": lambda device=None: None,  # None are kept.
        "empty_cache": empty_cache,
        "ipc_collect": lambda: None,
        "set_per_process_memory_fraction": set_fraction,
        "get_per_process_memory_fraction": lambda device=None: 1.0,
    }
    for name, function in functions.items():
        answer(journal, name, function)


def _bytes_in_tensors(device: torch.device) -> int:
    """Add up the storages that Python can reach, for a device that keeps no account of its own."""
    plain = {torch.Tensor, torch.nn.Parameter}
    tensors = [each for each in gc.get_objects() if type(each) in plain]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    storages = [
        each.untyped_storage() for each in tensors if each.device == device and _has_plain_storage(each)
    ]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def _has_plain_storage(tensor: torch.Tensor) -> bool:
    is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout is torch.strided and not is_wrapper
