"""With the CPU as the target, a move between the host and the "device" must copy, as it does on CUDA.

Programs rely on that: they set weights aside with `.cpu()`, and scale a batch in place after `.cuda()`. So a
factory, a move or a copy notes on the storage which side it is on, and `tensor.device` hands that note on.
The result of any other operation has an unknown side, since following every operation would slow them all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from .journal import Function, Journal
from .target import DEVICE, HOST, UNKNOWN, default_device, names_cuda

FROM_DATA = ("tensor", "as_tensor", "asarray")

# Weights live on as the results of these, as in `deepcopy(model).half()`.
_COPYING = ("__deepcopy__", "bfloat16", "clone", "contiguous", "double", "float", "half")

_Tensor: Any = torch._C.TensorBase  # It has the methods as they were before any patch.
_PLAIN = (torch.Tensor, Parameter)
_is_tracing = torch._C._is_tracing
_true_device = _Tensor.device.__get__


def patch(journal: Journal) -> None:
    """Patch what never names CUDA. `tensors.py` has the factories and `to`."""

    def device(tensor: torch.Tensor) -> Any:
        return getattr(_storage(tensor), "_side", UNKNOWN) if tensor.is_cpu else _true_device(tensor)

    def copy(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return finish_copy(tensor, original(tensor, *args, **kwargs))

    def cpu(original: Function, tensor: torch.Tensor, /, **kwargs: Any) -> Any:
        return finish_move(tensor, original(tensor, **kwargs), "cpu", HOST)

    def convert(original: Function, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, dtype, *args, **kwargs)
        # `torch.FloatTensor` is the host's. Its name may also come from `x.type()`, which tells no side.
        if isinstance(dtype, type):
            return finish_move(tensor, result, "cpu", HOST)
        return result if dtype is None else finish_copy(tensor, result)

    def from_numpy(original: Function, array: Any) -> Any:
        return original(array) if is_dynamo_compiling() else _noted(original(array), HOST)

    def clone_inputs(original: Function, inputs: Any) -> Any:
        """torch.jit.trace traces again with copies of the inputs, and must record the same moves."""
        copies = original(inputs)
        for tensor, copy in zip(tree_leaves(inputs), tree_leaves(copies), strict=False):
            if isinstance(tensor, torch.Tensor):
                _noted(copy, tensor.device)
        return copies

    journal.set(torch.UntypedStorage, "_side", UNKNOWN)
    journal.set(torch.Tensor, "device", property(device))
    for owner in (torch.Tensor, FunctionalTensor):  # torch.compile traces with the second, which has its own.
        journal.intercept(owner, "cpu", cpu)
    for name in _COPYING:
        journal.intercept(torch.Tensor, name, copy)
    journal.intercept(torch.Tensor, "type", convert)
    journal.intercept(torch.Tensor, "type_as", lambda original, tensor, other: tensor.to(other))
    journal.intercept(torch, "from_numpy", from_numpy)
    journal.intercept(getattr(torch.jit, "_trace", None), "_clone_inputs", clone_inputs)


def destination(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the device on which a call to one of torch's functions puts its result."""
    if (named := kwargs.get("device")) is not None:
        return named
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor):
            return (name in FROM_DATA and default_device()) or each.device
    return default_device() or HOST


def finish_making(result: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Note the side of a factory's result. Two of them return what they are given, and so are moves."""
    if is_dynamo_compiling() or "out" in kwargs or name == "from_dlpack":
        return result
    where = destination(name, args, kwargs)
    if name not in ("as_tensor", "asarray") or kwargs.get("requires_grad"):
        return _noted(result, where)
    if not any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())):
        _noted(result, HOST)  # It may share the memory of an array.
    return finish_move(result, result, None, where)


def finish_copy(source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result if result is source or is_dynamo_compiling() else _noted(result, source.device)


def finish_move(source: torch.Tensor, result: torch.Tensor, named: Any, where: Any) -> torch.Tensor:
    """Copy where torch found that needless and CUDA would not. `where` is the device that `named` became."""
    if result is not source:
        return _noted(result, where)
    if not source.is_cpu:
        return source
    if (storage := _storage(source)) is None:  # As under torch.compile, where `x.device` tells nothing.
        return _Tensor.to(source, copy=True) if isinstance(named, str) or names_cuda(named) else source
    side = storage._side
    if (side is UNKNOWN or where is UNKNOWN) and _is_tracing():
        # A guess could differ in the second trace, with which torch.jit.trace checks the first.
        return source
    if where is UNKNOWN:  # The device of some result, which is rarely the host.
        stays = side is not HOST
    elif where is not DEVICE or side is not UNKNOWN:
        stays = side is (DEVICE if where is DEVICE else HOST)
    elif source.requires_grad and torch.is_grad_enabled():
        stays = True  # What is being trained is on the device.
    else:  # A parameter that another process shared must stay shared.
        stays = type(source) is not torch.Tensor and isinstance(source, Parameter) and storage.is_shared()
    return source if stays else _noted(_Tensor.clone(source), where)


def _noted(tensor: torch.Tensor, where: Any) -> torch.Tensor:
    if where is not UNKNOWN and (storage := _storage(tensor)) is not None:
        storage._side = DEVICE if where is DEVICE else HOST
    return tensor


def _storage(tensor: torch.Tensor) -> Any:
    """Return None for a sparse tensor, and for one that only wraps or imitates another."""
    try:
        if type(tensor) in _PLAIN:
            return tensor.untyped_storage()
        if getattr(type(tensor), "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__:
            with torch._C.DisableTorchFunctionSubclass():
                return _Tensor.untyped_storage(tensor)
    except RuntimeError:
        pass
    return None
