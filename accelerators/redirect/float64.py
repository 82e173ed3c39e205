"""float64 becomes float32 on its way to a device that has none. Other devices pay nothing for this."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from .journal import Function, Journal
from .target import Target
from .tensors import factories

NARROWER: dict[Any, torch.dtype] = {
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
    float: torch.float32,
    complex: torch.complex64,
}
_FROM_DATA = ("tensor", "as_tensor", "asarray")


def narrow_dtype(target: Target, dtype: Any, device: Any) -> torch.dtype | None:
    """Return the dtype to use instead if the device cannot hold this one, and say so once."""
    if dtype not in NARROWER or not target.lacks_float64(device):
        return None
    target.warn_once(
        f"A {target.accelerator.name()} device has no float64, so float64 becomes float32 on it, and "
        "complex128 complex64. Keep on the CPU whatever needs the precision."
    )
    return NARROWER[dtype]


def patch(journal: Journal, target: Target) -> None:
    if not any(map(target.lacks_float64, target.devices)):
        return
    for owner, name in factories():
        if name not in ("new", "from_dlpack"):  # They take no dtype.
            journal.intercept(owner, name, _narrowing_factory(target, name in _FROM_DATA))

    def to(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        device, dtype, flags = _read_move(tensor, args, kwargs)
        narrower = narrow_dtype(target, dtype, device)
        if narrower is None:
            return original(tensor, *args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key not in ("device", "dtype")}
        # Converted where it is, since the device may refuse even to be the end of a float64 copy.
        return original(original(tensor, narrower), device, narrower, *flags, **options)

    def widen(dtype: torch.dtype) -> Function:
        return lambda original, tensor, **options: (
            tensor.to(dtype, **options)
            if target.lacks_float64(tensor.device)
            else original(tensor, **options)
        )

    journal.intercept(torch.Tensor, "to", to)
    journal.intercept(torch.Tensor, "double", widen(torch.float64))
    journal.intercept(torch.Tensor, "cdouble", widen(torch.complex128))


def _narrowing_factory(target: Target, from_data: bool) -> Function:
    def make(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        template = args[0] if args and isinstance(args[0], torch.Tensor) else None
        device = kwargs.get("device")
        if device is None:
            device = _default_device() if template is None else template.device
        if device is None or not target.lacks_float64(device):
            return original(*args, **kwargs)
        dtype = kwargs.get("dtype")
        if dtype is None and template is not None:
            dtype = template.dtype
        elif dtype is None and (from_data or torch.get_default_dtype() is torch.float64):
            dtype = _inferred_dtype(original, args, kwargs)
        if narrower := narrow_dtype(target, dtype, device):
            kwargs["dtype"] = narrower
        return original(*args, **kwargs)

    return make


def _default_device() -> torch.device | None:
    """Unlike get_default_device in some versions, this sees `with torch.device(...)`."""
    if is_dynamo_compiling() or not torch._C._len_torch_function_stack():
        return None
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def _inferred_dtype(factory: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ask the factory itself, on the device that holds no data."""
    return factory(*args, **{**kwargs, "device": "meta"}).dtype


def _read_move(
    tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, list[bool]]:
    """Return the device and dtype that `tensor.to(*args, **kwargs)` asks for, and its positional flags."""
    device, dtype, flags = kwargs.get("device"), kwargs.get("dtype"), []
    for argument in args:
        if isinstance(argument, torch.Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, (torch.dtype, type)):
            dtype = argument
        elif isinstance(argument, bool):
            flags.append(argument)
        elif argument is not None:
            device = argument
    return tensor.device if device is None else device, dtype or tensor.dtype, flags
