"""torch.cuda's memory figures, read from the target."""

from __future__ import annotations

import gc
import re
from contextlib import nullcontext
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor as _is_wrapper

from ...utilities.exceptions import warn_once
from ...utilities.system.host import reset_peak_resident_memory, resident_memory
from ...utilities.units import format_bytes
from ..common.torch_internals import has_storage
from .journal import Journal, answer
from .target import Target

_RESETS = ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")
_CUDA_STATISTIC = re.compile(
    r"\w+\.(all|small_pool|large_pool)\.(current|peak|allocated|freed)|(num|oversize)_[\w.]+|max_split_size"
)


class _Statistics(dict[str, int]):
    def __missing__(self, key: str) -> None:
        """Return None for what only CUDA's allocator counts, such as "segment.all.peak"."""
        if not _CUDA_STATISTIC.fullmatch(key):
            raise KeyError(key)


class _Meter:
    """Fills the gaps in an accelerator's figures, because programs do arithmetic on these."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._highest: dict[torch.device, tuple[int, int]] = {}

    def stats(self, device: Any = None) -> dict[str, int]:
        return _Statistics(self._bytes(device) | self._counters())

    def _counters(self) -> dict[str, int]:
        """A retry is CUDA's allocator emptying its cache, which never happens here."""
        return {"num_alloc_retries": 0, "num_ooms": self._target.times_out_of_memory}

    def _bytes(self, device: Any) -> dict[str, int]:
        where = self._target.device(device)
        if self._target.type == "cpu":  # torch does not count there, so the whole process is measured.
            (allocated, peak), reserved = resident_memory(), None
        else:
            memory = self._target.accelerator.memory(where)
            allocated = _bytes_in_tensors(where) if memory.allocated is None else memory.allocated
            peak, reserved = memory.peak, memory.reserved
        highest, highest_reserved = self._highest.get(where, (0, 0))
        reserved = reserved or allocated
        if peak is None:
            peak = max(highest, allocated)
        peak_reserved = max(highest_reserved, reserved, peak)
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
        nested: dict[str, Any] = self._counters()
        for key, value in self._bytes(device).items():
            kind, pool, moment = key.split(".")
            nested.setdefault(kind, {}).setdefault(pool, {})[moment] = value
        return nested

    def summary(self, device: Any = None, abbreviated: bool = False) -> str:
        lines = [f"{key}: {format_bytes(value)}" for key, value in self._bytes(device).items()]
        return "\n".join([f"Memory of {self._target.device(device)}, which stands in for CUDA", *lines])

    def reset_peaks(self, device: Any = None) -> None:
        where = self._target.device(device)
        self._target.accelerator.reset_peak_memory(where)
        if self._target.type == "cpu":
            reset_peak_resident_memory()
        self._highest.pop(where, None)

    def reset_counters(self, device: Any = None) -> None:
        self._target.times_out_of_memory = 0

    def used(self, device: Any = None) -> int | None:
        memory = self._target.accelerator.memory(self._target.device(device))
        return None if memory.free is None or memory.total is None else memory.total - memory.free

    def free_and_total(self, device: Any = None) -> tuple[int | None, int | None]:
        memory = self._target.accelerator.memory(self._target.device(device))
        if memory.free is None or memory.total is None:
            warn_once(
                f"{self._target.name} does not report its free or total memory, so "
                "torch.cuda.mem_get_info() gives None for it. Set the program's memory limit yourself."
            )
        return memory.free, memory.total


def _bytes_in_tensors(device: torch.device) -> int:
    """Add up what Python can reach. That is slow, so it serves only a device that keeps no account."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    sizes = {}
    for tensor in tensors:
        if tensor.device == device and tensor.layout is torch.strided and not _is_wrapper(tensor):
            if has_storage(tensor):
                sizes[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
            else:  # DirectML shows none.
                base = tensor if tensor._base is None else tensor._base
                sizes[id(base)] = base.nbytes
    return sum(sizes.values())


def patch(journal: Journal, target: Target) -> None:
    meter = _Meter(target)

    def figure(key: str) -> Any:
        return lambda device=None: meter.stats(device)[key]

    def empty_cache() -> None:
        if target.count():
            target.accelerator.empty_cache(target.device())

    def set_fraction(fraction: float, device: Any = None) -> None:
        warn_once(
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
        "reset_accumulated_memory_stats": meter.reset_counters,
        "device_memory_used": meter.used,
        "list_gpu_processes": lambda device=None: f"{target.name} stands in for CUDA, and lists no processes",
        "get_allocator_backend": lambda: "native",  # torch's own, as opposed to "cudaMallocAsync".
        "caching_allocator_enable": lambda value=True: None,
        "caching_allocator_disabled": nullcontext,
        **dict.fromkeys(("host_memory_stats", "host_memory_stats_as_nested_dict"), dict),
        **dict.fromkeys(
            ("reset_accumulated_host_memory_stats", "reset_peak_host_memory_stats"), lambda: None
        ),
        "empty_cache": empty_cache,
        "ipc_collect": lambda: None,
        "set_per_process_memory_fraction": set_fraction,
        "get_per_process_memory_fraction": lambda device=None: 1.0,
    }
    for name, function in functions.items():
        answer(journal, name, function)
