"""On CUDA, a module that is moved keeps its parameter objects. On a plug-in's device torch makes new ones.

That would untie shared weights, leave an earlier optimizer with the old ones, and break lazy modules.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from .journal import Function, Journal
from .target import Target


def patch(journal: Journal, target: Target) -> None:
    def apply(original: Function, module: nn.Module, fn: Function, *args: Any, **kwargs: Any) -> Any:
        convert = fn.convert if isinstance(fn, _InPlace) else fn  # It calls itself for each child.
        if not isinstance(module, torch.jit.ScriptModule):  # That holds the contents, not the objects.
            convert = _InPlace(convert, target)
        return original(module, convert, *args, **kwargs)

    if target.type == torch._C._get_privateuse1_backend_name():
        journal.intercept(nn.Module, "_apply", apply)


class _InPlace:
    def __init__(self, convert: Function, target: Target) -> None:
        self.convert = convert
        self._ends = {"cpu", target.type}

    def __call__(self, tensor: torch.Tensor) -> Any:
        moved = self.convert(tensor)
        if _is_plain_parameter(tensor):
            # One that C++ holds weakly cannot be swapped, and torch then replaces it.
            with torch._C.DisableTorchFunctionSubclass(), contextlib.suppress(RuntimeError):
                if {tensor.device.type, moved.device.type} == self._ends:
                    self._swap(tensor, moved)
        return moved

    def _swap(self, parameter: torch.Tensor, moved: torch.Tensor) -> None:
        replacement = torch.Tensor._make_subclass(nn.Parameter, moved, parameter.requires_grad)
        if parameter.grad is not None:
            replacement.grad = self.convert(parameter.grad)
        # Not swap_tensors, which refuses a parameter that an old graph holds, as weight_norm's does.
        torch._C._swap_tensor_impl(parameter, replacement)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(parameter, name)) is not None:
                setattr(parameter, name, hooks)  # This attaches them to the new contents.


def _is_plain_parameter(tensor: torch.Tensor) -> bool:
    """One with its own dispatch, such as a quantized weight, is more than its contents."""
    kind = type(tensor)
    return issubclass(kind, nn.Parameter) and kind.__torch_dispatch__ is nn.Parameter.__torch_dispatch__
