"""Making tensors on CUDA, moving them there, and pinning them for the journey."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._device import DeviceContext
from torch.utils.data import DataLoader

from .journal import Function, Journal, asked_by_insider
from .sides import finish_copy, finish_making, finish_move
from .target import DEVICE, Target, same_side

# These take a device too, but have no operator of their name.
_WITHOUT_SCHEMA = (
    (torch, "asarray"),
    (torch, "from_dlpack"),
    (torch.Tensor, "new"),
    (torch.Tensor, "new_tensor"),
    (torch.nested, "nested_tensor"),
    (torch.nested, "as_nested_tensor"),
    (torch.fft, "fftfreq"),
    (torch.fft, "rfftfreq"),
)


@functools.cache
def functions_with(parameter: str) -> list[tuple[Any, str]]:
    """Return the owner and name of each function and method of this torch that has such a parameter."""
    names = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(argument.name == parameter and argument.kwarg_only for argument in schema.arguments)
    }
    public = sorted(name for name in names - {"to", "Generator"} if not name.startswith("_"))
    found = [(owner, name) for name in public for owner in (torch, torch.Tensor)]
    found += [(torch.linalg, name.removeprefix("linalg_")) for name in public if name.startswith("linalg_")]
    return [(owner, name) for owner, name in found if hasattr(owner, name)]


def factories() -> list[tuple[Any, str]]:
    """Return everything that makes a tensor on `device=`."""
    return functions_with("device") + [each for each in _WITHOUT_SCHEMA if hasattr(*each)]


def patch(journal: Journal, target: Target) -> None:
    for owner, name in factories():
        journal.replace(owner, name, _placing_factory(getattr(owner, name), name, target))
    _patch_moves(journal, target)
    _patch_default_device(journal, target)
    for owner in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        _patch_is_cuda(journal, target, owner)
    journal.set(PackedSequence, "is_cuda", property(lambda self: target.holds(self.data.device)))
    _patch_pinning(journal, target)


def _placing_factory(original: Function, name: str, target: Target) -> Function:
    place, pins, is_cpu = target.place, target.pins, target.type == "cpu"

    def factory(*args: Any, **kwargs: Any) -> Any:
        try:
            if "device" in kwargs:
                kwargs["device"] = place(kwargs["device"])
            if "pin_memory" in kwargs and not pins and target.is_open:
                kwargs["pin_memory"] = False
            result = original(*args, **kwargs)
            return finish_making(result, name, args, kwargs) if is_cpu and target.is_open else result
        except RuntimeError as error:
            target.raise_if_out_of_memory(error)
            raise

    return factory


def _placing_move(original: Function, target: Target) -> Function:
    place, dtype, is_cpu = target.place, torch.dtype, target.type == "cpu"

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if "tensor" in kwargs:
                args = (kwargs.pop("tensor"),)
            named = kwargs.get("device", args[0] if args else None)
            if named is None or type(named) is dtype or type(named) is type:  # Only a conversion.
                result = original(self, *args, **kwargs)
                return finish_copy(self, result) if is_cpu and target.is_open else result
            where = place(named)
            if "device" in kwargs:
                result = original(self, *args, **kwargs | {"device": where})
            else:
                result = original(self, where, *args[1:], **kwargs)
            if not (is_cpu and target.is_open):
                return result
            is_tensor = where is not DEVICE and isinstance(where, torch.Tensor)
            return finish_move(self, result, named, where.device if is_tensor else where)
        except RuntimeError as error:
            target.raise_if_out_of_memory(error)
            raise

    return to


def _patch_moves(journal: Journal, target: Target) -> None:
    def cuda(
        original: Function,
        tensor: torch.Tensor,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Any:
        where = "cuda" if device is None else f"cuda:{target.ordinal(device)}"
        return tensor.to(where, non_blocking=non_blocking, memory_format=memory_format)

    def parse_to(original: Function, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = target.place(kwargs["device"])
        args = (*map(target.place, args[:1]), *args[1:])
        device, *rest = original(*args, **kwargs)
        if device is not None and target.type == "cpu":
            device = same_side(kwargs.get("device") or args[0], device)
        return device, *rest

    def blocking(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("non_blocking", None)
        flag = next((place for place, each in enumerate(args) if place > 1 and type(each) is bool), None)
        return original(*(args if flag is None else (*args[:flag], False, *args[flag + 1 :])), **kwargs)

    # CUDA keeps the source of such a copy alive, and orders later work after it. MPS does neither.
    if target.type not in ("cpu", "xpu"):
        for name in ("to", "type", "copy_"):
            journal.intercept(torch.Tensor, name, blocking)
    journal.replace(torch.Tensor, "to", _placing_move(torch.Tensor.to, target))
    journal.intercept(torch.Tensor, "cuda", cuda)
    journal.intercept(torch._C._nn, "_parse_to", parse_to)  # Module.to reads its arguments with this.


def _patch_default_device(journal: Journal, target: Target) -> None:
    """Cover `with torch.device("cuda")` and `set_default_device`, which call the unpatched factories."""

    def begin(original: Function, context: Any, device: Any) -> None:
        original(context, placed := target.place(device))
        context.device = same_side(placed, context.device)

    journal.intercept(DeviceContext, "__init__", begin)


def _patch_is_cuda(journal: Journal, target: Target, owner: Any) -> None:
    truth = owner.is_cuda

    def is_cuda(self: Any) -> Any:
        return (not asked_by_insider() and target.holds(self.device)) or truth.__get__(self)

    journal.set(owner, "is_cuda", property(is_cuda))


def _patch_pinning(journal: Journal, target: Target) -> None:
    def pin(original: Function, data: Any, device: Any = None) -> Any:
        return original(data) if target.pins else data.clone()  # Programs write to the pinned copy.

    def is_pinned(original: Function, data: Any, device: Any = None) -> Any:
        return target.pins and original(data)

    def make_loader(original: Function, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        loader.pin_memory = loader.pin_memory and target.pins
        loader.pin_memory_device = ""

    journal.intercept(torch.Tensor, "pin_memory", pin)
    journal.intercept(torch.Tensor, "is_pinned", is_pinned)
    if not target.pins:
        journal.intercept(torch.UntypedStorage, "pin_memory", pin)
    journal.intercept(DataLoader, "__init__", make_loader)
