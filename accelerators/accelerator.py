"""The interface that a training loop is written against."""

from __future__ import annotations

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any, ClassVar, TypeAlias

from ..utilities.device_parser import parse_indices, whole_number
from ..utilities.exceptions import AcceleratorUnavailableError
from ..utilities.units import plural
from .descriptions import DeviceMemory, DeviceProperties
from .device_names import ALIASES, CHOICES, split_device
from .lazy_torch import torch
from .search import find_by_free_memory

Device: TypeAlias = "torch.device | str | int | None"


class Accelerator(ABC):
    """One kind of torch device.

    A `device` argument is a `torch.device`, its string, an index, or None for `device()`.
    The defaults suit a device that has no `torch.<device>` module and draws from the CPU's random
    numbers. One that has such a module derives from `NativeAccelerator`.
    """

    device_type: ClassVar[str]
    distributed_backend: str = "gloo"

    # The current index belongs to the backend and the thread, as it does in torch.cuda.
    _current = threading.local()

    def __init__(self, index: int | None = None) -> None:
        """`index` fixes the default device. Without it, that is the current one."""
        self._default_index: int | None = None
        self._devices: dict[object, torch.device] = {}  # By every spelling that holds an index.
        self._without_index: set[object] = set()  # Spellings of the default device.
        self._autocast_dtypes: dict[object, torch.dtype] = {}  # By index (None: any) or by dtype.
        if index is not None:
            self._default_index = self._index(index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self._default_index is None else self._default_index})"

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process has checked no device and prepared no autocast, whatever this one has done.
        state = {name: value for name, value in vars(self).items() if name != "_module"}
        return state | {"_devices": {}, "_autocast_dtypes": {}}

    # The backend. These are callable on the class, and none of them starts a device.

    @classmethod
    def name(cls) -> str:
        """Return the name under which the backend is registered."""
        return cls.device_type

    @classmethod
    @abstractmethod
    def unavailable_reason(cls) -> str | None:
        """Return None if the backend can run here, else the cause and the remedy."""

    @classmethod
    @abstractmethod
    def auto_device_count(cls) -> int:
        """Return how many devices are visible."""

    @classmethod
    def is_available(cls) -> bool:
        return cls.unavailable_reason() is None

    @classmethod
    def parse_devices(cls, devices: Any) -> Any:
        """Turn a selection into a list of indices: "1" is a count, "1," an index, "auto" all."""
        return parse_indices(devices, cls.auto_device_count(), cls.name())

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        return [torch.device(cls.device_type, index) for index in cls.parse_devices(devices)]

    @classmethod
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description=cls.__name__)

    @classmethod
    def _suits_auto(cls) -> bool:
        """Say whether "auto" should pick this backend. Warn here about devices that are broken."""
        return cls.is_available()

    # Choosing a device

    def find_usable_devices(self, num_devices: int = -1, **options: Any) -> list[int]:
        """Return the indices of devices to use. The options are `find_usable_cuda_devices`'s."""
        return find_by_free_memory(self, self._by_preference(), num_devices, **options)

    def device(self, index: Device = None) -> torch.device:
        """Return a device of this backend, without starting it."""
        if index is None and (index := self._default_index) is None:
            index = self._current_index()
        kind = type(index)  # Exactly, since True and 1.0 would find the entry for 1.
        if kind is int or kind is torch.device or kind is str:
            if known := self._devices.get(index):
                return known
            if index in self._without_index:
                return self.device()
        number = self._index(index)
        device = self._devices[number] = self._devices.get(number) or self._new_device(number)
        if kind is torch.device or kind is str:
            if split_device(index)[1] is None:
                self._without_index.add(index)
            else:
                self._devices[index] = device
        return device

    def current_device(self) -> torch.device:
        return self.device(self._current_index())

    @contextmanager
    def use_device(self, device: Device) -> Iterator[torch.device]:
        """Make a device current in this thread, and then the one that was current before."""
        target, previous = self.device(device), self._current_index()
        self._set_current_index(target.index or 0)
        try:
            yield target
        finally:
            self._set_current_index(previous)

    def local_device(self) -> torch.device:
        """Return this rank's device, or the default one outside a distributed job."""
        from .local_rank import local_index

        return self.device(local_index(self.name(), self.auto_device_count(), os.environ))

    def owns(self, device: torch.device | str) -> bool:
        """Say whether a device is of this backend's kind."""
        return self._answers_to(split_device(device)[0])

    def setup_device(self, device: torch.device) -> None:
        """Make a device current. Raises `ValueError` for one of another kind."""
        self._set_current_index(self.device(device).index or 0)

    def teardown(self) -> None:
        """Give back what the backend has cached."""
        self._empty_caches()

    # One device

    @abstractmethod
    def properties(self, device: Device = None) -> DeviceProperties: ...

    @abstractmethod
    def synchronize(self, device: Device = None) -> None:
        """Wait for the device's work. A device that was never used is not started."""

    def memory(self, device: Device = None) -> DeviceMemory:
        return DeviceMemory(total=self.properties(device).total_memory)

    def reset_peak_memory(self, device: Device = None) -> None:
        self.device(device)

    def empty_cache(self, device: Device = None) -> None:
        """Release cached memory. A device that was never used is not started."""
        self.device(device)

    def get_device_stats(self, device: Device = None) -> dict[str, Any]:
        """Return numbers for a logger: the known fields of `memory`."""
        figures = asdict(self.memory(device))
        return {f"memory.{name}": value for name, value in figures.items() if type(value) is int}

    # Random numbers

    def manual_seed(self, seed: int) -> None:
        """Seed the CPU and every device of this backend."""
        torch.default_generator.manual_seed(int(seed))  # Unlike torch.manual_seed, it refuses numpy's.

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        self.device(device)
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Device = None) -> None:
        self.device(device)
        torch.set_rng_state(state)

    def generator(self, seed: int | None = None, device: Device = None) -> torch.Generator:
        """Return a new generator that random operations on the device accept."""
        generator = self._new_generator(self.device(device))
        return generator if seed is None else generator.manual_seed(int(seed))

    # Precision

    def autocast(self, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
        """Run in mixed precision: by default bfloat16 where it is native, else float16."""
        dtype = self._autocast_dtype(dtype)
        if dtype is torch.float32:
            return torch.autocast(self.device_type, enabled=False)
        return torch.autocast(self.device_type, dtype=dtype)

    def grad_scaler(self, dtype: torch.dtype | None = None) -> torch.amp.GradScaler:
        """Return the scaler that goes with `autocast(dtype)`. It is active only for float16."""
        enabled = self._autocast_dtype(dtype) is torch.float16
        if not enabled or self._runs_torch_scaler():
            return torch.amp.GradScaler(self.device_type, enabled=enabled)
        from .scaler import PortableGradScaler

        return PortableGradScaler(self.device_type)

    def inference_mode(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    # For backends to override or call

    def _in_use(self) -> bool:
        """Say whether this process may have used the backend, without starting it."""
        return "torch" in sys.modules

    def _empty_caches(self) -> None:
        if self._in_use() and self.is_available():
            for index in range(self.auto_device_count()):
                self.empty_cache(index)

    def _by_preference(self) -> list[int]:
        """Return the index of every device, the best first."""
        return list(range(self.auto_device_count()))

    def _current_index(self) -> int:
        return getattr(self._current, self.device_type, 0)

    def _set_current_index(self, index: int) -> None:
        setattr(self._current, self.device_type, index)

    def _new_device(self, index: int) -> torch.device:
        count = self.auto_device_count()
        if not count:
            raise AcceleratorUnavailableError(f"{self.name()} is unavailable. {self.unavailable_reason()}")
        if index >= count:
            raise ValueError(
                f"There is no {self.name()}:{index} among the {plural(count, 'device')} visible. "
                f"Choose an index below {count}."
            )
        return torch.device(self.device_type, index)

    def _new_generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator()

    def _answers_to(self, kind: str) -> bool:
        return kind == self.device_type or self.name() in (kind, ALIASES.get(kind))

    def _index(self, device: Device) -> int:
        """Return the index that a `device` argument means. It may be past the last device."""
        if device is None:
            return self._current_index() if self._default_index is None else self._default_index
        index = whole_number(device)
        if index is None:
            kind, index = split_device(device)
            if not self._answers_to(kind):
                remedy = (
                    f"Use get_accelerator({str(device)!r}) for that one."
                    if kind.isidentifier() and kind not in CHOICES
                    else f"Give an int, or a string such as '{self.name()}:0'."
                )
                raise ValueError(
                    f"{type(self).__name__} drives {self.device_type} devices, not {str(device)!r}. {remedy}"
                )
            return self._index(index)
        if index < 0:
            raise ValueError(f"The device index {index} is negative. The first device is 0.")
        return index

    def _autocast_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        key: object = dtype
        if dtype is None:
            if None not in self._autocast_dtypes:
                key = self._current_index() if self._default_index is None else self._default_index
        elif type(dtype) is not torch.dtype:
            raise TypeError(f"dtype must be a torch.dtype, such as torch.float16, not {dtype!r:.60}.")
        if known := self._autocast_dtypes.get(key):
            return known
        device = self.device()
        if dtype is None:
            dtype, key = self._default_autocast_dtype(device), None if self._agrees_on_bfloat16() else key
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(
                f"{self.name()} cannot autocast to {dtype}. "
                "Give torch.bfloat16, torch.float16, or torch.float32 for no casting."
            )
        self._prepare_autocast(dtype)
        self._autocast_dtypes[key] = dtype
        return dtype

    def _default_autocast_dtype(self, device: torch.device) -> torch.dtype:
        return torch.bfloat16 if self.properties(device).supports_bfloat16 else torch.float16

    def _agrees_on_bfloat16(self) -> bool:
        """Say whether all devices are known to, which saves `autocast` asking for the current one."""
        return False

    def _prepare_autocast(self, dtype: torch.dtype) -> None:
        """Make autocast work in this dtype, or raise. torch would only warn, and run in float32."""
        module = getattr(torch, self.device_type, None)
        supported = getattr(module, "get_amp_supported_dtype", lambda: [dtype])()
        if dtype is not torch.float32 and dtype not in supported:
            raise ValueError(f"{self.name()} cannot autocast to {dtype}. Choose among {supported}.")
        if self.device_type == torch._C._get_privateuse1_backend_name():
            from .autocast_kernels import register_kernels

            register_kernels()

    def _runs_torch_scaler(self) -> bool:
        return bool(self.properties().supports_float64)
