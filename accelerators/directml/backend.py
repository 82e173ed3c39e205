"""The accelerator, which supplies what torch-directml lacks."""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ...utilities.exceptions import warn
from ..accelerator import Accelerator, Device
from ..descriptions import DeviceMemory, DeviceProperties
from ..lazy_torch import torch
from . import dxcore, package
from .heap import Heap


class DirectMLAccelerator(Accelerator):
    device_type = "privateuseone"

    @classmethod
    def name(cls) -> str:
        return "directml"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return package.load().problem

    @classmethod
    def auto_device_count(cls) -> int:
        return package.load().devices

    @classmethod
    def _suits_auto(cls) -> bool:
        if package.load().broken:
            warn(f"Passing over DirectML. {cls.unavailable_reason()}")
        return cls.is_available()

    def owns(self, device: torch.device | str) -> bool:
        # Other plug-ins use the same device type, and only one can have it.
        return super().owns(device) and (package.is_imported() or self.device_type not in str(device).lower())

    def properties(self, device: Device = None) -> DeviceProperties:
        index = self.device(device).index
        adapter = _adapter(index)
        return DeviceProperties(
            name=_name(index) or None,
            total_memory=adapter.total_memory if adapter else None,
            supports_float64=bool(package.load().module.has_float64_support(index)),
            supports_bfloat16=False,
            supports_pinned_memory=False,
            integrated=adapter.integrated if adapter else None,
        )

    def synchronize(self, device: Device = None) -> None:
        """Wait by reading one element back. DirectML cannot say whether a device was ever used."""
        torch.zeros(1, device=self.device(device)).item()

    def memory(self, device: Device = None) -> DeviceMemory:
        target = self.device(device)
        figures, adapter = _heap(target).read(), _adapter(target.index)
        if adapter is None:
            return figures
        free = adapter.headroom()
        return replace(figures, total=adapter.total_memory, free=free, estimated=free is not None)

    def reset_peak_memory(self, device: Device = None) -> None:
        _heap(self.device(device)).reset_peak()

    def inference_mode(self) -> AbstractContextManager[Any]:
        # Under the real thing, a linear layer fails on a version counter.
        return torch.no_grad()

    def _in_use(self) -> bool:
        return package.is_imported()

    def _current_index(self) -> int:
        index: int | None = getattr(self._current, self.device_type, None)
        if index is None:
            index = self._by_preference()[0] if self.auto_device_count() else 0
            self._set_current_index(index)
        return index

    def _by_preference(self) -> list[int]:
        adapters = _adapters_in_order() or list(map(_adapter, range(self.auto_device_count())))
        integrated = [bool(adapter and adapter.integrated) for adapter in adapters]
        return sorted(range(len(adapters)), key=integrated.__getitem__)

    def _runs_torch_scaler(self) -> bool:
        return False  # It has no kernels for that, so every gradient would go to the CPU and back.


def _name(index: int) -> str:
    """Return an adapter's name, which starts it."""
    return dxcore.clean_name(package.load().module.device_name(index))


def _adapters_in_order() -> list[dxcore.Adapter | None]:
    """Return DXCore's list if it should be torch-directml's too, else nothing."""
    adapters = dxcore.hardware_adapters()
    is_masked = "," in os.environ.get("DML_VISIBLE_DEVICES", "")  # Without a comma it is ignored.
    return list(adapters) if len(adapters) == package.load().devices and not is_masked else []


@functools.cache
def _adapter(index: int) -> dxcore.Adapter | None:
    """Return DXCore's entry for a device, or None rather than one that may be another's."""
    name, in_order = _name(index), _adapters_in_order()
    candidates = in_order[index : index + 1] or dxcore.hardware_adapters()
    namesakes = [adapter for adapter in candidates if adapter and adapter.name == name]
    return namesakes[0] if len(namesakes) == 1 else None


@functools.cache
def _heap(device: torch.device) -> Heap:
    return Heap(package.load().module, device)
