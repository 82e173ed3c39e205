"""Backends over a `torch.<device>` module: the base class, and the one that needs no plug-in."""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from typing import Any, ClassVar

from ..utilities.vendors.choice import BUILT_IN_NAMES
from .accelerator import Accelerator, DeviceLike
from .common import torch_internals
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch


class NativeAccelerator(Accelerator):
    """A backend over the module `torch.<device_type>`, in the style of `torch.cuda`.

    A subclass needs only `device_type`. The module needs `device_count`, `current_device`, `set_device`,
    `synchronize`, `manual_seed_all`, `get_rng_state` and `set_rng_state`. Properties and memory come from
    the module, or else from `torch.accelerator`. What neither knows is None.
    """

    out_of_memory_phrases: ClassVar[tuple[str, ...]] = ("Failed to allocate",)

    @property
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

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        index = self.device(device).index
        found = self._ask("get_device_properties", index)
        dtypes = (self._ask_torch("get_device_capability", index) or {}).get("supported_dtypes")
        # A device may store bfloat16 and not compute in it. Its vendor offers autocast where it does.
        low_dtypes = self._ask("get_amp_supported_dtype") or dtypes
        return DeviceProperties(
            name=getattr(found, "name", None),
            total_memory=getattr(found, "total_memory", None) or self._free_and_total(index)[1],
            supports_float64=torch.float64 in dtypes if dtypes else None,
            supports_bfloat16=torch.bfloat16 in low_dtypes if low_dtypes else None,
            supports_fused_optimizer=torch_internals.has_kernel("aten::_fused_adamw_", self.device_type),
        )

    def synchronize(self, device: DeviceLike = None) -> None:
        if self.in_use(index := self.device(device).index):
            self._module.synchronize(index)

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        index = self.device(device).index
        free, total = self._free_and_total(index)
        return DeviceMemory(
            total=total or self.properties(index).total_memory,
            free=free,
            allocated=self._ask("memory_allocated", index),
            reserved=self._ask("memory_reserved", index),
            peak=self._ask("max_memory_allocated", index),
        )

    def reset_peak_memory(self, device: DeviceLike = None) -> None:
        if self.in_use(index := self.device(device).index):
            self._ask("reset_peak_memory_stats", index)

    def empty_cache(self, device: DeviceLike = None) -> None:
        if self.in_use(index := self.device(device).index):
            # The call takes no device, and has been known to start whichever one is current.
            with self.use_device(index):
                self._ask("empty_cache")

    def get_device_stats(self, device: DeviceLike = None) -> dict[str, Any]:
        """Return the known fields of `memory`, and the allocator's statistics."""
        allocator = self._ask("memory_stats", self.device(device).index) or {}
        return {**super().get_device_stats(device), **allocator}

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)
        (getattr(self._module, "manual_seed_all", None) or self._module.manual_seed)(int(seed))

    def get_rng_state(self, device: DeviceLike = None) -> torch.Tensor:
        state: torch.Tensor = self._module.get_rng_state(self.device(device))
        return state

    def set_rng_state(self, state: torch.Tensor, device: DeviceLike = None) -> None:
        self._module.set_rng_state(state.cpu(), self.device(device))

    def in_use(self, index: int | None = None) -> bool:
        if not (super().in_use() and hasattr(torch, self.device_type)):
            return False
        return not hasattr(self._module, "is_initialized") or bool(self._module.is_initialized())

    def current_index(self) -> int:
        index: int = self._module.current_device() if self.in_use() else 0
        return index

    def set_current_index(self, index: int) -> None:
        self._module.set_device(index)

    def _free_and_total(self, index: int) -> tuple[int | None, int | None]:
        return self._ask("mem_get_info", index) or self._ask_torch("get_memory_info", index) or (None, None)

    def _ask(self, function: str, *arguments: object) -> Any:
        """Call the vendor's function, or else its namesake in `torch.accelerator`."""
        found = getattr(self._module, function, None)
        return found(*arguments) if found else self._ask_torch(function, *arguments)

    def _ask_torch(self, function: str, *arguments: object) -> Any:
        """Return the answer of `torch.accelerator`, or None if it has none for this device."""
        if _torchs_accelerator() != self.device_type:
            return None
        try:
            return getattr(torch.accelerator, function)(*arguments)
        except (AttributeError, RuntimeError):  # This torch lacks the function, or the vendor its part of it.
            return None


class GenericAccelerator(NativeAccelerator):
    """A device that `torch.accelerator` knows and no plug-in describes. `package` is what added it."""

    package: ClassVar[str | None]

    @staticmethod
    @functools.cache
    def for_type(device_type: str) -> type[GenericAccelerator]:
        collectives = getattr(torch.distributed, "Backend", None)
        backend = collectives.default_device_backend_map.get(device_type, "gloo") if collectives else "gloo"
        package = getattr(getattr(torch, device_type), "__name__", "").partition(".")[0]
        members = {
            "device_type": device_type,
            "distributed_backend": backend,
            "package": package if package in sys.modules and package != "torch" else None,
        }
        return type(GenericAccelerator.__name__, (GenericAccelerator,), members)

    def __reduce__(self) -> tuple[Any, ...]:
        # The class cannot be imported.
        return _blank, (self.device_type, self.package), self.__getstate__()

    def synchronize(self, device: DeviceLike = None) -> None:
        if self.in_use():
            torch.accelerator.synchronize(self.device(device))

    def current_index(self) -> int:
        return torch.accelerator.current_device_index() if self.in_use() else 0

    def set_current_index(self, index: int) -> None:
        torch.accelerator.set_device_index(index)


def type_known_to_torch() -> str | None:
    """Return the device type of a `GenericAccelerator`. torch is imported only if it may have one."""
    from importlib.metadata import entry_points

    # A vendor's package is either imported by the program, or has torch import it through this group.
    if "torch" not in sys.modules and not entry_points(group="torch.backends"):
        return None
    device_type = _torchs_accelerator()
    if device_type is None or device_type in BUILT_IN_NAMES or not torch.accelerator.device_count():
        return None
    return device_type


def _torchs_accelerator() -> str | None:
    try:
        device = torch.accelerator.current_accelerator()
    except (AttributeError, RuntimeError):  # Before torch 2.6, and on 2.6 without an accelerator.
        return None
    return None if device is None else device.type


def _blank(device_type: str, package: str | None) -> GenericAccelerator:
    if package:
        import_module(package)
    return GenericAccelerator.for_type(device_type)()
