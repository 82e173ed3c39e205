"""The interface that a training loop is written against."""

from __future__ import annotations

import copy
import inspect
import itertools
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, cast

from ..utilities.api import find_ordinals
from ..utilities.device_parser import parse_indices, whole_number
from ..utilities.exceptions import AcceleratorUnavailableError, warn_once
from ..utilities.units import plural
from ..utilities.vendors.choice import BUILT_IN_NAMES, CHOICES, cuda_vendor, given_indices
from .common import torch_internals
from .common.arguments import SearchOptions, check_options, request_for, split_device
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch
from .common.subclasses import InferredDeviceType, overrides
from .placement.selection import Selection, select_devices
from .placement.shares import local_index
from .training import precision
from .training.compiling import problem_with_compiler
from .training.precision import Context, Precision
from .training.random_state import RandomState
from .training.transfer import transfer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ..utilities.policy.request import Request
    from ..utilities.vendors.base import Vendor
    from .training.world import World

DeviceLike: TypeAlias = "torch.device | str | int | None"

_Value = TypeVar("_Value")

# The second and third are the host's, on Unix and on Windows.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "DefaultCPUAllocator: not enough memory")

_serials = map(str, itertools.count())


class Accelerator(ABC):
    """One kind of torch device. `get_accelerator` returns one by name.

    A `device` argument is a `torch.device`, its string, an index, or None for the default device.

    The methods here suit a device that has no `torch.<device>` module and draws from the CPU's random
    numbers. A backend that has such a module derives from `NativeAccelerator`.

    Args:
        index: Fixes the default device. Without it, that is the selected one, or else the current one.

    Attributes:
        device_type: torch's name for the device, such as "cuda".
        distributed_backend: The name to give to `init_process_group`.
        masks: The environment variables that decide which devices the backend sees.
        out_of_memory_phrases: The vendor's words for running out of memory, besides "out of memory".
    """

    device_type: ClassVar[str] = InferredDeviceType()  # type: ignore[assignment]
    distributed_backend: str = "gloo"
    masks: ClassVar[tuple[str, ...]] = ()
    out_of_memory_phrases: ClassVar[tuple[str, ...]] = ()
    registered_name: ClassVar[str]  # Set by the registry.

    _current = threading.local()  # The current index belongs to the backend and the thread, as in torch.cuda.
    _selection: Selection
    _serial: str
    _answers: tuple[object, dict[object, Any]]  # What they depend on, and the answers by question.

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # Here, since a subclass written for Lightning does not call our `__init__`.
        self = super().__new__(cls)
        self._selection = Selection()
        self._serial, self._answers = next(_serials), (None, {})
        return self

    def __init__(self, index: int | None = None) -> None:
        if index is not None:
            self._selection = Selection(self._read_index(index))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.default_index is None else self.default_index})"

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process has checked no device and prepared no autocast, whatever this one has done.
        return {name: value for name, value in vars(self).items() if name not in ("_serial", "_answers")}

    # A training loop, in the order of its calls

    def select_device(self, **options: Unpack[SearchOptions]) -> torch.device:
        """Take one device for this process: the named one, else this rank's, else the best usable one.

        It is `select_devices(1)[0]`.
        """
        return self.select_devices(1, **options)[0]

    def select_devices(self, num_devices: int, **options: Unpack[SearchOptions]) -> list[torch.device]:
        """Claim usable devices until this process ends, and make the first current and the default.

        In the main thread, and before the driver has started, this also hides all other devices. So code that
        takes `cuda:0` or every visible GPU gets these. -1 means all that are usable. Each rank of a job gets
        devices of its own. The options are `find_usable_cuda_devices`'s.
        """
        return select_devices(self, self._selection, num_devices, options)

    def world(self) -> World:
        """Return the ranks of this job. If a launcher started several, start the process group if need be.

        Every rank must make the first call, best after `select_device`, which it makes itself if the group
        needs a device. The ranks then agree on the fastest precision that all of their devices have.

        Raises:
            RuntimeError: A rank already has a scaler or an autocast context for another precision.
        """
        from .training.distributed import join_world

        return join_world(self)

    def to(
        self, value: _Value, device: DeviceLike = None, *, dtype: Precision = None, non_blocking: bool = False
    ) -> _Value:
        """Move a tensor, a module, an optimizer's state, an object with its own `to`, or a nesting of them.

        Anything else is left alone. Containers are copied. Modules and optimizers change in place, and are
        put back if the move fails. A module keeps its parameter objects.

        Args:
            value: What to move.
            device: A device of this backend. To bring things back, use the CPU's accelerator.
            dtype: What floating-point tensors become. Without it, a dtype that the device lacks is narrowed
                with one warning.
            non_blocking: Do not wait for the copy, where that is safe. Leave a pinned source alone until
                `synchronize`.

        Raises:
            ValueError: Narrowing would change a value by 1 or more.
            TypeError: The device has nothing like a tensor's dtype.
            RuntimeError: A TorchScript module would lose the parameters that it trains.
        """
        moved: _Value = transfer(self, value, self.device(device), dtype, non_blocking)
        return moved

    def distribute(self, model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """Among several ranks, form the `world` and wrap the model in DDP. Else return the model itself.

        Move the model first. The options are `DistributedDataParallel`'s.

        Raises:
            RuntimeError: The process group cannot exchange this backend's tensors.
        """
        from .training.distributed import distribute

        return distribute(self, model, ddp_options)

    def compile(self, model: _Value, **options: Any) -> _Value:
        """Return `torch.compile(model, **options)` where that can work, else the model, with one warning."""
        if not callable(model):
            raise TypeError(f"compile takes a module or a function, not {model!r:.60}.")
        check_options("torch.compile", options, list(inspect.signature(torch.compile).parameters)[1:])
        if options.get("disable"):
            return model
        if problem := self.compile_problem(options.get("backend") or "inductor"):
            warn_once(f"The model runs uncompiled on {self.name()}. {problem}")
            return model
        return cast(_Value, torch.compile(model, **options))

    def autocast(self, dtype: Precision = None) -> Context:
        """Return a context manager, or decorator, that runs in the precision `autocast_dtype(dtype)`."""
        chosen = self._prepared_dtype(dtype, self._serial)
        if chosen is torch.float32:
            return torch.autocast(self.device_type, enabled=False)
        return torch.autocast(self.device_type, dtype=chosen)

    def grad_scaler(self, dtype: Precision = None, **scaler_options: Any) -> torch.amp.GradScaler:
        """Return the scaler that goes with `autocast(dtype)`. It is active only for float16.

        It loads the state of any other scaler, active or not. The options are `torch.amp.GradScaler`'s.
        """
        from .training.scaler import GradScaler, PortableGradScaler

        is_allowed = scaler_options.pop("enabled", True)
        chosen = self._prepared_dtype(dtype, self._serial) if is_allowed else self.autocast_dtype(dtype)
        enabled = is_allowed and chosen is torch.float16
        kind = PortableGradScaler if enabled and not self.runs_torch_scaler() else GradScaler
        scaler = kind(self.device_type, enabled=enabled, **scaler_options)
        if is_allowed and not self._requested_dtype(dtype):
            scaler.provisional = chosen
        return scaler

    def autocast_dtype(self, dtype: Precision = None) -> torch.dtype:
        """Return what `autocast(dtype)` casts to. float32 means no casting.

        Args:
            dtype: None, "fastest" or "mixed" for the fastest precision that every rank has. Else a
                `torch.dtype`, or a name such as "bf16", "float16", "16-mixed", "32-true" or "no".

        Raises:
            ValueError: The backend cannot cast to that dtype.
        """
        self.device()  # Raises if there is none.
        chosen = self._requested_dtype(dtype) or self.fastest_dtype()
        module = getattr(torch, self.device_type, None)
        supported = getattr(module, "get_amp_supported_dtype", lambda: [torch.bfloat16, torch.float16])()
        if chosen is not torch.float32 and chosen not in supported:  # torch would only warn.
            raise ValueError(
                f"{self.name()} cannot autocast to {chosen}. "
                f"Give {', '.join(map(str, supported))}, or torch.float32 for no casting."
            )
        return chosen

    def finish_step(self) -> None:  # noqa: B027
        """Run what a lazy device, such as XLA's, has recorded. Call it after each optimizer step."""

    def inference_mode(self) -> Context:
        """Return a context manager, or decorator, for evaluation."""
        return torch.inference_mode()

    def save(self, value: Any, path: str | os.PathLike[str]) -> None:
        """Write a file that opens on any machine. `load` reads it if it holds tensors and plain values.

        A failure leaves the old file whole. A path that ends in .safetensors gets that format, which holds
        only tensors by name.

        Raises:
            ValueError: The value holds one rank's shard of a tensor.
        """
        from .training.checkpoints import save

        self.finish_step()
        save(value, path)

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Read tensors and plain values onto the CPU, whatever device saved them. No code in the file runs.

        Raises:
            ValueError: The file is damaged or cut off, or holds other objects.
        """
        from .training.checkpoints import load

        return load(path)

    # Random numbers

    @property
    def random_state(self) -> RandomState:
        """Python's, NumPy's, the host's and the default device's generators, for a checkpoint.

        Like a model or an optimizer, it has `state_dict()` and `load_state_dict(state)`.
        """
        return RandomState(self.name(), self.get_rng_state, self.set_rng_state)

    def manual_seed(self, seed: int) -> None:
        """Seed torch on the CPU and on every device of this backend."""
        torch.default_generator.manual_seed(int(seed))  # Unlike torch.manual_seed, it refuses numpy's.

    def get_rng_state(self, device: DeviceLike = None) -> torch.Tensor:
        """Return the state of the generator that the device draws from."""
        self.device(device)
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: DeviceLike = None) -> None:
        """Restore what `get_rng_state` returned, wherever that tensor is by now."""
        self.device(device)
        torch.set_rng_state(state.cpu())

    def generator(self, seed: int | None = None, device: DeviceLike = None) -> torch.Generator:
        """Return a new generator that random operations on the device accept."""
        target, generator = self.device(device), torch.Generator()
        with suppress(RuntimeError):  # A device that has no generators draws from the CPU's.
            generator = torch.Generator(target)
        return generator if seed is None else generator.manual_seed(int(seed))

    # Which device

    def find_usable_devices(self, num_devices: int = -1, **options: Unpack[SearchOptions]) -> list[int]:
        """Return the indices of devices to use. The options are `find_usable_cuda_devices`'s."""
        request = request_for(num_devices, options)
        return find_ordinals(self.vendor_for(request), request) if request.size else []

    def local_device(self) -> torch.device:
        """Return this rank's device, or the default one outside a distributed job."""
        return self.device(local_index(self))

    def device(self, index: DeviceLike = None) -> torch.device:
        """Return a device of this backend, by default the default one, without starting it."""
        if index is None and (index := self._selection.default) is None:
            index = self.current_index()
            # No mask hides other jobs' devices here, and torch starts on device 0.
            given = () if self.masks or self.device_type == "cpu" else given_indices(self.name())
            if given and index not in given:
                index = given[0]
        known = self._known()
        is_key = type(index) in (int, str, torch.device)  # Exactly, since True and 1.0 would find 1's entry.
        device: torch.device | None = known.get(index) if is_key else None
        if device is None:
            number = self._read_index(index)
            if number is None:  # Such as "cuda".
                return self.device()
            device = known[number] = known.get(number) or self.make_device(number)
            if is_key:
                known[index] = device
        return device

    def current_device(self) -> torch.device:
        """Return the device that is current in this thread."""
        return self.device(self.current_index())

    def setup_device(self, device: torch.device) -> None:
        """Make a device current. Raises `ValueError` for one of another kind."""
        self.set_current_index(self.device(device).index or 0)

    @contextmanager
    def use_device(self, device: DeviceLike) -> Iterator[torch.device]:
        """Make a device current in this thread, and then the one that was current before."""
        target, previous = self.device(device), self.current_index()
        self.set_current_index(target.index or 0)
        try:
            yield target
        finally:
            self.set_current_index(previous)

    def owns(self, device: torch.device | str) -> bool:
        """Say whether a device is of this backend's kind."""
        return split_device(device)[0] in (self.device_type, self.name())

    # One device

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        """Describe a device."""
        self.device(device)
        return DeviceProperties()

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        """Return the device's memory, and what this process uses of it."""
        return DeviceMemory(total=self.properties(device).total_memory)

    def get_device_stats(self, device: DeviceLike = None) -> dict[str, Any]:
        """Return numbers for a logger: the known fields of `memory`."""
        figures = asdict(self.memory(device))
        return {f"memory.{name}": value for name, value in figures.items() if type(value) is int}

    def reset_peak_memory(self, device: DeviceLike = None) -> None:
        """Start `memory().peak` again from what is allocated now."""
        self.device(device)

    def synchronize(self, device: DeviceLike = None) -> None:
        """Wait for the device's work. By default that reads one element back, which starts the device."""
        torch.zeros(1, device=self.device(device)).item()

    def empty_cache(self, device: DeviceLike = None) -> None:
        """Release cached memory. A device that was never used is not started."""
        self.device(device)

    def teardown(self) -> None:
        """Empty the cache of every device in use."""
        if self.in_use() and self.is_available():
            for index in range(self.auto_device_count()):
                self.empty_cache(index)

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Say whether an error means that the device or the host ran out of memory."""
        if not isinstance(error, BaseException):
            raise TypeError(f"is_out_of_memory takes the exception that was caught, not {error!r:.60}.")
        if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):  # One class serves all devices.
            return True
        text = str(error).lower() if isinstance(error, RuntimeError) else ""
        return any(phrase.lower() in text for phrase in _OUT_OF_MEMORY + self.out_of_memory_phrases)

    # The backend. These are callable on the class, and none of them starts a device.

    @classmethod
    def name(cls) -> str:
        """Return the name under which the backend was first registered."""
        return vars(cls).get("registered_name") or cls.device_type

    @classmethod
    def is_available(cls) -> bool:
        """Say whether the backend can run here."""
        if overrides(cls, "unavailable_reason"):
            return cls.unavailable_reason() is None
        return cls.auto_device_count() > 0

    @classmethod
    def unavailable_reason(cls) -> str | None:
        """Return None if the backend can run here, else the cause and the remedy, perhaps as a `Problem`."""
        is_here = cls.is_available() if overrides(cls, "is_available") else cls.auto_device_count() > 0
        return None if is_here else f"{cls.__name__} finds no device. Check the driver and the mask."

    @classmethod
    @abstractmethod
    def auto_device_count(cls) -> int:
        """Return how many devices are visible."""

    @classmethod
    def parse_devices(cls, devices: Any) -> Any:
        """Turn a selection into a list of indices.

        2 and "2" are counts. "2,", [2], "0-3", "[0, 1]" and a range are indices. -1 and "auto" mean all.
        """
        return parse_indices(devices, cls.auto_device_count(), cls.name())

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        """Return the devices of a selection, as `parse_devices` reads it."""
        return [torch.device(cls.device_type, index) for index in cls.parse_devices(devices)]

    @classmethod
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        """Register the class under `name()`."""
        accelerator_registry.register(cls.name(), cls, description=cls.__name__)

    # Hooks: what a backend overrides besides the methods above

    @classmethod
    def suits_auto(cls) -> bool:
        """Say whether "auto" may pick this backend if it is available. A plug-in opts in here."""
        return cls.name() in BUILT_IN_NAMES

    def in_use(self, index: int | None = None) -> bool:
        """Say whether this process may have used the device, or any if None. Must not start it."""
        return "torch" in sys.modules

    def current_index(self) -> int:
        """Return the index of this thread's current device."""
        return getattr(self._current, self.device_type, 0)

    def set_current_index(self, index: int) -> None:
        """Make a device current in this thread."""
        setattr(self._current, self.device_type, index)

    def make_device(self, index: int) -> torch.device:
        """Check an index and return its device. `device` asks once for each, and again if a mask changes."""
        count = self.auto_device_count()
        if not count:
            raise AcceleratorUnavailableError(f"{self.name()} is unavailable. {self.unavailable_reason()}")
        if index >= count:
            raise ValueError(
                f"There is no {self.name()}:{index} among the {plural(count, 'device')} visible. "
                f"Choose an index below {count}."
            )
        return torch.device(self.device_type, index)

    def check_runs(self, index: int) -> None:
        """Raise unless the device exists and the installed torch can run on it."""
        self.device(index)

    def vendor_for(self, request: Request) -> Vendor:
        """Return what reads this backend's devices for a search. By default that asks the accelerator."""
        from .placement.vendor import GenericVendor

        return cuda_vendor() if self.device_type == "cuda" else GenericVendor.for_search(self, request)

    def stored_dtype(self, dtype: torch.dtype, device: DeviceLike = None) -> torch.dtype:
        """Return the dtype in which `to` puts such a tensor on the device, or raise `TypeError`."""
        if dtype in (torch.float64, torch.complex128) and self.properties(device).supports_float64 is False:
            return torch.complex64 if dtype.is_complex else torch.float32
        return dtype

    def fastest_dtype(self) -> torch.dtype:
        """Return the precision in which the default device trains fastest, whatever other ranks have."""
        return torch.bfloat16 if self.properties().supports_bfloat16 else torch.float16

    def runs_torch_scaler(self) -> bool:
        """Say whether torch's own scaler works on the default device. It computes in float64."""
        return bool(self.properties().supports_float64)

    def compile_problem(self, backend: object = "inductor") -> str | None:
        """Return None if `torch.compile` can work with this backend, else the cause and the remedy."""
        return problem_with_compiler(self.device_type, backend)

    # For the rest of this package

    @property
    def default_index(self) -> int | None:
        """The index that was named or selected, or None if the default device is the current one."""
        return self._selection.default

    def with_index(self, index: int) -> Self:
        """Return a copy whose default device is that one, as if it had been named."""
        self.check_runs(index)
        named = copy.copy(self)
        named._selection = Selection(index)
        return named

    def _prepared_dtype(self, request: Precision, serial: str) -> torch.dtype:
        """Return `autocast_dtype(request)`, with autocast ready for it.

        torch.compile calls this instead of tracing it, and again only for other arguments: hence `serial`.
        """
        kind, index, known = self.device_type, self._selection.default, self._known()
        question = request, precision.agreed.get(kind), self.current_index() if index is None else index
        try:
            dtype: torch.dtype = known[question]
        except (KeyError, TypeError):  # The second for an unhashable request, which is refused here.
            dtype = self.autocast_dtype(request)
            if not self._requested_dtype(request):
                precision.provisional[kind].add(dtype)
            if kind == torch_internals.plugin_device_type():
                from .training.autocast_kernels import register_kernels

                register_kernels()
            known[question] = dtype
        return dtype

    # As `torch.compiler.assume_constant_result` would, which imports torch and its compiler.
    _prepared_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _requested_dtype(self, request: Precision) -> torch.dtype | None:
        """Return the dtype that a request comes to, or None if this process's device decides."""
        return precision.named_dtype(request) or precision.agreed.get(self.device_type)

    def _read_index(self, device: object) -> int | None:
        """Return the index in a `device` argument, if it has one. Raises for another backend's device."""
        if (index := whole_number(device)) is not None:
            if index < 0:
                raise ValueError(f"The device index {index} is negative. The first device is 0.")
            return index
        kind, index = split_device(device)
        if kind in (self.device_type, self.name()):
            return index
        remedy = f"Give an int, or a string such as '{self.name()}:0'."
        if kind.isidentifier() and kind not in CHOICES:
            remedy = f"Use get_accelerator({str(device)!r}) for that one."
        raise ValueError(
            f"{type(self).__name__} drives {self.device_type} devices, not {str(device)!r}. {remedy}"
        )

    def _known(self) -> dict[object, Any]:
        """Return the answers that hold under the current masks. A driver that has started ignores those."""
        masks = self.masks and (self.in_use() or [os.environ.get(name) for name in self.masks])
        if masks != self._answers[0]:
            self._answers = masks, {}
        return self._answers[1]
