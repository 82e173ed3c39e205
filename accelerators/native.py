"""What the backends with a `torch.<device>` module share."""

from __future__ import annotations

import functools
from typing import Any

from .accelerator import Accelerator, Device
from .descriptions import DeviceMemory, DeviceProperties
from .lazy_torch import torch


class NativeAccelerator(Accelerator):
    """A backend over the module `torch.<device_type>`, in the style of `torch.cuda`.

    A subclass needs only `device_type`. A figure that the module does not offer is None.
    """

    @functools.cached_property
    def _module(self) -> Any:
        return getattr(torch, self.device_type)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if not hasattr(torch, cls.device_type):
            return f"torch has no module torch.{cls.device_type}. Import the package that adds it."
        if not cls.auto_device_count():
            return f"torch.{cls.device_type} finds no device. Check the driver and any visibility mask."
        return None

    @classmethod
    def auto_device_count(cls) -> int:
        return int(getattr(torch, cls.device_type).device_count()) if hasattr(torch, cls.device_type) else 0

    def properties(self, device: Device = None) -> DeviceProperties:
        found = self._optional("get_device_properties", self.device(device).index)
        return DeviceProperties(
            name=getattr(found, "name", None), total_memory=getattr(found, "total_memory", None)
        )

    def synchronize(self, device: Device = None) -> None:
        if device is None and self._default_index is None:
            if self._is_initialized():
                self._module.synchronize()
        elif self._is_started(index := self.device(device).index):
            self._module.synchronize(index)

    def memory(self, device: Device = None) -> DeviceMemory:
        index = self.device(device).index
        free, total = self._free_and_total(index) or (None, self.properties(index).total_memory)
        return DeviceMemory(
            total=total,
            free=free,
            allocated=self._optional("memory_allocated", index),
            reserved=self._optional("memory_reserved", index),
            peak=self._optional("max_memory_allocated", index),
        )

    def reset_peak_memory(self, device: Device = None) -> None:
        index = self.device(device).index
        if self._is_started(index):
            self._optional("reset_peak_memory_stats", index)

    def empty_cache(self, device: Device = None) -> None:
        index = self.device(device).index
        if self._is_started(index):
            # The call takes no device, and has been known to start whichever one is current.
            with self.use_device(index):
                self._optional("empty_cache")

    def get_device_stats(self, device: Device = None) -> dict[str, Any]:
        """Return the known fields of `memory`, and the allocator's statistics."""
        allocator = self._optional("memory_stats", self.device(device).index) or {}
        return {**super().get_device_stats(device), **allocator}

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)
        self._seed_devices(int(seed))

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        state: torch.Tensor = self._module.get_rng_state(self.device(device))
        return state

    def set_rng_state(self, state: torch.Tensor, device: Device = None) -> None:
        self._module.set_rng_state(state, self.device(device))

    def _new_generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device)

    def _seed_devices(self, seed: int) -> None:
        self._module.manual_seed_all(seed)

    def _free_and_total(self, index: int) -> tuple[int, int] | None:
        figures: tuple[int, int] | None = self._optional("mem_get_info", index)
        return figures

    def _agrees_on_bfloat16(self) -> bool:
        return (
            len({self.properties(index).supports_bfloat16 for index in range(self.auto_device_count())}) == 1
        )

    def _in_use(self) -> bool:
        return super()._in_use() and hasattr(torch, self.device_type) and self._is_initialized()

    def _is_initialized(self) -> bool:
        check = getattr(self._module, "is_initialized", None)
        return check is None or check() is not False

    def _is_started(self, index: int) -> bool:
        """Say whether this process may have used the device. Must not start it."""
        return self._is_initialized()

    def _current_index(self) -> int:
        index: int = self._module.current_device() if self._is_initialized() else 0
        return index

    def _set_current_index(self, index: int) -> None:
        self._module.set_device(index)

    def _optional(self, function: str, *arguments: object) -> Any:
        found = getattr(self._module, function, None)
        return None if found is None else found(*arguments)
