"""The accelerator, which supplies what torch-directml lacks."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..accelerator import Accelerator, DeviceLike
from ..common.descriptions import DeviceMemory, DeviceProperties
from ..common.lazy_torch import torch
from ..training.precision import Context
from . import dxcore, guards, package
from .vendor import DirectMLVendor

if TYPE_CHECKING:
    from ...utilities.policy.request import Request
    from ...utilities.vendors.base import Vendor

_TILE_BYTES = 10**6  # Not a MiB.

_Value = TypeVar("_Value")


class DirectMLAccelerator(Accelerator):
    """Any DirectX 12 GPU on Windows or WSL, through torch-directml, which is no longer developed.

    Its first device also mends that package's silent faults, for all torch code in the process.
    """

    device_type = package.DEVICE_TYPE
    out_of_memory_phrases = ("Could not allocate tensor with", "Not enough memory resources")

    @classmethod
    def name(cls) -> str:
        return super().name().replace(cls.device_type, "directml")

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return package.describe().problem

    @classmethod
    def auto_device_count(cls) -> int:
        return package.describe().devices

    def vendor_for(self, request: Request) -> Vendor:
        return DirectMLVendor.for_search(self, request)

    def make_device(self, index: int) -> torch.device:
        package.load()
        device = super().make_device(index)
        guards.install()
        return device

    def setup_device(self, device: torch.device) -> None:
        super().setup_device(device)
        guards.keep_backward_working(self.device(device))

    def to(self, value: _Value, device: DeviceLike = None, **options: Any) -> _Value:
        guards.keep_backward_working(self.device(device))
        return super().to(value, device, **options)

    def owns(self, device: torch.device | str) -> bool:
        # Other plug-ins use the same device type, and only one can have it.
        return super().owns(device) and (package.is_imported() or self.device_type not in str(device).lower())

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        index = self.device(device).index
        adapter = _adapter(index)
        return DeviceProperties(
            name=_name(index) or None,
            total_memory=adapter.total_memory if adapter else None,
            supports_float64=bool(package.load().module.has_float64_support(index)),
            supports_bfloat16=False,
            supports_pinned_memory=False,
            integrated=adapter.integrated if adapter else None,
            supports_fused_optimizer=False,
        )

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        target = self.device(device)
        figures, adapter = _heap(target).read(), _adapter(target.index)
        if adapter is None:
            return figures
        free = adapter.headroom()
        return replace(figures, total=adapter.total_memory, free=free, estimated=free is not None)

    def reset_peak_memory(self, device: DeviceLike = None) -> None:
        _heap(self.device(device)).reset_peak()

    def generator(self, seed: int | None = None, device: DeviceLike = None) -> torch.Generator:
        self.device(device)
        return torch.Generator() if seed is None else torch.Generator().manual_seed(int(seed))

    def inference_mode(self) -> Context:
        # Real inference mode fails here, and the guards replace it only from the first device on.
        return torch.no_grad()

    def in_use(self, index: int | None = None) -> bool:
        return package.is_imported()

    def current_index(self) -> int:
        if not hasattr(self._current, self.device_type):
            self.set_current_index(next(iter(_by_preference()), 0))
        return super().current_index()

    def stored_dtype(self, dtype: torch.dtype, device: DeviceLike = None) -> torch.dtype:
        if package.has_dtype(dtype):
            return super().stored_dtype(dtype, device)
        if dtype.is_floating_point:
            return torch.float32
        raise TypeError(f"directml has no {dtype}. Keep such tensors on the CPU, or convert them first.")

    def runs_torch_scaler(self) -> bool:
        return False  # It has no kernels for that, so every gradient would go to the CPU and back.

    def compile_problem(self, backend: object = "inductor") -> str | None:
        return "torch.compile does not support torch-directml. Leave it out to avoid this warning."


def _by_preference() -> list[int]:
    """Return the index of every adapter, the discrete ones first."""
    adapters = _adapters_in_order() or list(map(_adapter, range(package.load().devices)))
    integrated = [bool(adapter and adapter.integrated) for adapter in adapters]
    return sorted(range(len(adapters)), key=integrated.__getitem__)


def _name(index: int) -> str:
    """Return an adapter's name, which starts it."""
    return dxcore.clean_name(package.load().module.device_name(index))


def _adapters_in_order() -> list[dxcore.Adapter | None]:
    """Return DXCore's list if it should be torch-directml's too, else nothing."""
    adapters = dxcore.hardware_adapters()
    is_masked = "," in os.environ.get(package.MASK, "")  # Without a comma it is ignored.
    return list(adapters) if len(adapters) == package.load().devices and not is_masked else []


@functools.cache
def _adapter(index: int) -> dxcore.Adapter | None:
    """Return DXCore's entry for a device, or None rather than one that may be another's."""
    name, in_order = _name(index), _adapters_in_order()
    candidates = in_order[index : index + 1] or dxcore.hardware_adapters()
    namesakes = [adapter for adapter in candidates if adapter and adapter.name == name]
    return namesakes[0] if len(namesakes) == 1 else None


class _Heap:
    """This process's memory on one adapter, from torch-directml's map of the tiles in its heap."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._size = self._peak = 0

    def read(self) -> DeviceMemory:
        tiles = self._tiles()
        if not tiles and not self._is_tiled():
            return DeviceMemory()
        allocated, size = round(sum(tiles) * _TILE_BYTES), len(tiles) * _TILE_BYTES
        # The heap grows only when it is full, so growth reveals a peak between two readings.
        self._peak = max(self._peak, allocated, size if size > self._size else 0)
        self._size = size
        return DeviceMemory(allocated=allocated, reserved=size, peak=self._peak)

    def reset_peak(self) -> None:
        self._peak = self.read().allocated or 0

    def _tiles(self) -> list[float]:
        return list(package.load().module.gpu_memory(self._device.index))

    def _is_tiled(self) -> bool:
        """Tell an unused heap from the allocator without tiles, whose map is always empty."""
        _held = torch.empty(1, device=self._device)
        return bool(self._tiles())


_heap = functools.cache(_Heap)
