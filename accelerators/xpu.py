"""Intel GPUs."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from ..utilities.exceptions import warn_once
from ..utilities.search.scanning import known_inventory
from ..utilities.system.host import has_library, is_wsl
from ..utilities.vendors.choice import hardware
from ..utilities.vendors.intel.masks import VARIABLES, masks_in_force
from ..utilities.vendors.intel.readings import traits_of
from ..utilities.vendors.intel.torch_xpu import ask_torch, import_extension, problem_with_build
from ..utilities.vendors.problem import Problem
from ..utilities.vendors.workers.level_zero import LIBRARY
from .accelerator import DeviceLike
from .common import torch_internals
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch
from .native import NativeAccelerator

if TYPE_CHECKING:
    from ..utilities.policy.request import Request
    from ..utilities.vendors.base import Vendor
    from ..utilities.vendors.device import Device

_FORCE_EMPTY_CACHE = "ANYDEVICE_XPU_EMPTY_CACHE"


class XPUAccelerator(NativeAccelerator):
    """Intel's GPUs. Counting them does not start torch's runtime."""

    device_type = "xpu"
    masks = tuple(VARIABLES)
    out_of_memory_phrases = ("OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY", "size larger than 4GB")

    # For each device, the driver's last new figure for free memory, and what we had reserved then.
    _readings: ClassVar[dict[int, tuple[int, int]]] = {}

    @classmethod
    def unavailable_reason(cls) -> str | None:
        found = _count_devices()
        return found if isinstance(found, str) else None

    @classmethod
    def auto_device_count(cls) -> int:
        found = _count_devices()
        return found if isinstance(found, int) else 0

    @functools.cached_property
    def distributed_backend(self) -> str:  # type: ignore[override]
        return "xccl" if getattr(torch.distributed, "is_xccl_available", bool)() else "gloo"

    def vendor_for(self, request: Request) -> Vendor:
        # torch may reach a loader that we cannot.
        return hardware("intel") if in_level_zero(0) else super().vendor_for(request)

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        index = self.device(device).index
        found, gpu = torch.xpu.get_device_properties(index), in_level_zero(index)
        limit = traits_of(gpu).largest_allocation if gpu else None

        def flag(name: str) -> bool | None:
            return bool(getattr(found, name)) if hasattr(found, name) else None

        return DeviceProperties(
            name=found.name,
            total_memory=found.total_memory,
            supports_float64=flag("has_fp64"),
            supports_bfloat16=flag("has_bfloat16_conversions"),
            supports_pinned_memory=True,
            integrated=gpu.integrated if gpu else flag("is_integrated_gpu"),
            max_allocation=limit if limit and limit < found.total_memory else None,
            # The kernel computes in float64.
            supports_fused_optimizer=torch_internals.has_kernel("aten::_fused_adamw_", "xpu")
            and flag("has_fp64"),
        )

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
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

    def empty_cache(self, device: DeviceLike = None) -> None:
        index = self.device(device).index
        if not is_wsl() or os.environ.get(_FORCE_EMPTY_CACHE, "").strip() == "1":
            super().empty_cache(index)
        elif self.in_use(index):
            warn_once(
                "Not emptying the XPU's cache, because under WSL that leaks video memory. "
                f"Set {_FORCE_EMPTY_CACHE}=1 to empty it anyway."
            )

    def in_use(self, index: int | None = None) -> bool:
        return _has_started()

    def make_device(self, index: int) -> torch.device:
        device = super().make_device(index)
        import_extension()
        return device

    def _free_and_total(self, index: int) -> tuple[int | None, int | None]:
        try:
            return super()._free_and_total(index)
        except RuntimeError:  # On many integrated GPUs, and under WSL.
            return None, None


def in_level_zero(ordinal: int) -> Device | None:
    visible = known_inventory(hardware("intel")).visible
    return visible[ordinal] if ordinal < len(visible) else None


def _has_started() -> bool:
    module = sys.modules.get("torch.xpu")
    return module is not None and module.is_initialized()


def _count_devices() -> int | str:
    """Return the count, or why there is none. Asking torch's runtime would spoil fork and fix the masks."""
    if reason := problem_with_build():
        return reason
    if _has_started():
        import_extension()
        return torch.xpu.device_count() or _none_found()
    inventory = known_inventory(hardware("intel"))
    if (problem := inventory.problem) is None:
        return len(inventory.visible)
    if problem.masked or problem.hung or (not problem.broken and has_library(LIBRARY)):
        return problem
    answer = ask_torch(describing=False)  # In a child. torch may reach a loader by a path of its own.
    if "error" in answer:
        remedy = f"Check {masks_in_force() or 'the driver and torch'}."
        return Problem(f"Counting Intel GPUs failed: {answer['error']}. {remedy}", broken=True)
    return int(answer["count"]) or (problem if problem.broken else _none_found())


def _none_found() -> str:
    masks = masks_in_force()
    remedy = f"Check {masks}." if masks else "Install Intel's GPU driver and Level Zero."
    return f"torch finds no Intel GPU. {remedy}"
