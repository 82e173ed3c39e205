"""Intel GPUs."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import replace
from typing import ClassVar

from ..utilities.exceptions import warn
from ..utilities.system.host import is_wsl
from ..utilities.units import GIB
from .accelerator import Device
from .descriptions import DeviceMemory, DeviceProperties
from .lazy_torch import torch
from .native import NativeAccelerator
from .xpu_count import count_devices, import_extension, runtime_has_started

_ARC_A_SERIES = re.compile(r"Arc\S* (Pro )?A\d")  # These refuse a single allocation of 4 GiB.
_FORCE_EMPTY_CACHE = "ANYDEVICE_XPU_EMPTY_CACHE"


class XPUAccelerator(NativeAccelerator):
    device_type = "xpu"

    # For each device, the driver's last new figure for free memory, and what we had reserved then.
    _readings: ClassVar[dict[int, tuple[int, int]]] = {}
    _has_warned_about_wsl = False

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return count_devices().problem

    @classmethod
    def auto_device_count(cls) -> int:
        return count_devices().devices

    @classmethod
    def _suits_auto(cls) -> bool:
        count = count_devices()
        if count.broken:
            warn(f"Passing over XPU. {count.problem}")
        return count.problem is None

    @functools.cached_property
    def distributed_backend(self) -> str:  # type: ignore[override]
        return "xccl" if getattr(torch.distributed, "is_xccl_available", bool)() else "gloo"

    def properties(self, device: Device = None) -> DeviceProperties:
        found = torch.xpu.get_device_properties(self.device(device).index)

        def flag(name: str) -> bool | None:
            return bool(getattr(found, name)) if hasattr(found, name) else None

        return DeviceProperties(
            name=found.name,
            total_memory=found.total_memory,
            supports_float64=flag("has_fp64"),
            supports_bfloat16=flag("has_bfloat16_conversions"),
            supports_pinned_memory=True,
            integrated=flag("is_integrated_gpu"),
            max_allocation=4 * GIB - 1 if _ARC_A_SERIES.search(found.name) else None,
        )

    def memory(self, device: Device = None) -> DeviceMemory:
        index = self.device(device).index
        figures = super().memory(index)
        if figures.total is None or figures.reserved is None:
            return figures
        free = figures.total - figures.reserved
        if figures.free is not None:
            reported, reserved_then = self._readings.get(index, (None, 0))
            if reported != figures.free:
                reported, reserved_then = self._readings[index] = figures.free, figures.reserved
            # Some drivers give a constant. What we have reserved since it last moved is not free.
            free = min(free, figures.free - (figures.reserved - reserved_then))
        return replace(figures, free=max(free, 0), estimated=free != figures.free)

    def empty_cache(self, device: Device = None) -> None:
        index = self.device(device).index
        if not is_wsl() or os.environ.get(_FORCE_EMPTY_CACHE, "").strip() == "1":
            super().empty_cache(index)
        elif self._is_started(index) and not XPUAccelerator._has_warned_about_wsl:
            XPUAccelerator._has_warned_about_wsl = True
            warn(
                f"Not emptying the cache of xpu:{index}, because under WSL that leaks video memory. "
                f"Set {_FORCE_EMPTY_CACHE}=1 to empty it anyway."
            )

    def _free_and_total(self, index: int) -> tuple[int, int] | None:
        try:
            return super()._free_and_total(index)
        except RuntimeError:  # On many integrated GPUs, and under WSL.
            return None

    def _in_use(self) -> bool:
        return runtime_has_started()

    def _new_device(self, index: int) -> torch.device:
        device = super()._new_device(index)
        import_extension()
        return device
