"""Where CUDA's devices go."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

import torch

from ...utilities.exceptions import warn
from ...utilities.units import plural
from ..accelerator import Accelerator
from .handle import describe

_SPELLINGS = frozenset({str, int, torch.device})

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _constant(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return a function that torch.compile calls instead of tracing. It does that for no method."""

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return method(*args, **kwargs)

    return torch.compiler.assume_constant_result(call)  # type: ignore[no-any-return]


def names_cuda(device: object) -> bool:
    """Say whether torch would read a device argument as CUDA. A bare index is a CUDA ordinal."""
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, Integral) and not isinstance(device, bool)


def visible_devices(accelerator: Accelerator) -> list[torch.device]:
    """Return the device for each CUDA ordinal."""
    if accelerator._default_index is not None:
        return [accelerator.device()]
    return [accelerator.device(index) for index in range(accelerator.auto_device_count())]


class Target:
    """An accelerator, seen through CUDA's ordinals."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.name = describe(accelerator)
        self.type = accelerator.device_type
        self.devices = visible_devices(accelerator)
        self.properties = {device: accelerator.properties(device) for device in self.devices}
        # Before torch.accelerator, pinning means CUDA's pinned memory.
        self.pins = hasattr(torch, "accelerator") and all(
            each.supports_pinned_memory for each in self.properties.values()
        )
        self._without_float64 = {
            device for device, each in self.properties.items() if each.supports_float64 is False
        }
        self._places: dict[object, Any] = {}
        self._warned: set[str] = set()
        self.is_open = True
        self.place = self._fast_place()
        self.lacks_float64 = _constant(self._lacks_float64)
        self.warn_once = _constant(self._warn_once)

    def close(self) -> None:
        """Stop translating, for wrappers that somebody still holds after the undo."""
        self.is_open = False
        self._places.clear()

    def _fast_place(self) -> Callable[[Any], Any]:
        known = self._places.get

        def place(device: Any) -> Any:
            """Translate a device argument that means CUDA. Return anything else as it is."""
            return (type(device) in _SPELLINGS and known(device)) or self._place(device)

        return torch.compiler.assume_constant_result(place)  # type: ignore[no-any-return]

    def _place(self, device: Any) -> Any:
        if not self.is_open:
            return device
        if names_cuda(device):
            ordinal = int(device) if isinstance(device, Integral) else torch.device(device).index
            if (ordinal is None or ordinal == -1) and len(self.devices) > 1:
                return self.current()
            found = self._by_ordinal(ordinal)
        else:
            found = device
        if type(device) in _SPELLINGS:
            self._places[device] = found
        return found

    def device(self, device: Any = None) -> torch.device:
        """Read the `device` argument of a torch.cuda call. A tensor's true device is accepted too."""
        if device is None:
            return self.current()
        if isinstance(device, torch.cuda.device):
            device = device.idx
        found = torch.device(self.place(device))
        if found.type != self.type:
            raise ValueError(f"Expected a cuda device (redirected to {self.name}), but got: {device}")
        if found.index is None or self.type == "cpu":
            return self.current()
        return self._by_ordinal(found.index)

    def current(self) -> torch.device:
        return self.devices[0] if len(self.devices) == 1 else self.accelerator.current_device()

    def _lacks_float64(self, device: Any) -> bool:
        placed = self.place(device)
        if isinstance(placed, str):
            placed = torch.device(placed)
        elif not isinstance(placed, torch.device):  # A tracer's proxy, or a mistake for torch to report.
            return False
        if placed.index is None and placed.type == self.type:
            placed = self.current()
        return placed in self._without_float64

    def ordinal(self, device: Any = None) -> int:
        return self.devices.index(self.device(device))

    def _warn_once(self, message: str) -> bool:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
        return True

    def refusal(self, feature: str, remedy: str = "Turn that feature off") -> NotImplementedError:
        return NotImplementedError(
            f"{feature} needs real CUDA, and CUDA is redirected to {self.name}. "
            f"{remedy}, or run on an NVIDIA GPU."
        )

    def _by_ordinal(self, ordinal: int | None) -> torch.device:
        first = self.devices[0]
        # -1 is what get_device() says on the CPU, and `first.index` what it says on a chosen device.
        if ordinal in (None, -1, first.index) or (self.type == "cpu" and ordinal and ordinal > 0):
            return first
        if ordinal is None or not 0 <= ordinal < len(self.devices):
            raise RuntimeError(
                f"Invalid device ordinal: there is no cuda:{ordinal}, because CUDA is redirected to "
                f"{self.name}, which offers {plural(len(self.devices), 'device')}. "
                f"Choose an ordinal below {len(self.devices)}."
            )
        return self.devices[ordinal]
