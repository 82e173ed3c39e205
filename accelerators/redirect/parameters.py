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

_PLAIN = (nn.Parameter, nn.UninitializedParameter)


def patch(journal: Journal, target: Target) -> None:
    def apply(original: Function, module: nn.Module, fn: Function, *args: Any, **kwargs: Any) -> Any:
        # It calls itself for each child.
        return original(module, fn if isinstance(fn, _InPlace) else _InPlace(fn, target), *args, **kwargs)

    if target.type == torch._C._get_privateuse1_backend_name():
        journal.intercept(nn.Module, "_apply", apply)


class _InPlace:
    def __init__(self, convert: Function, target: Target) -> None:
        self._convert = convert
        self._ends = {"cpu", target.type}

    def __call__(self, tensor: torch.Tensor) -> Any:
        moved = self._convert(tensor)
        if type(tensor) in _PLAIN and {tensor.device.type, moved.device.type} == self._ends:
            # A parameter that something else holds cannot be swapped, and torch then replaces it.
            with torch._C.DisableTorchFunctionSubclass(), contextlib.suppress(RuntimeError):
                self._swap(tensor, moved)
        return moved

    def _swap(self, parameter: torch.Tensor, moved: torch.Tensor) -> None:
        replacement = torch.Tensor._make_subclass(type(parameter), moved, parameter.requires_grad)
        vars(replacement).update(vars(parameter))
        if parameter.grad is not None:
            replacement.grad = self._convert(parameter.grad)
        torch.utils.swap_tensors(parameter, replacement)
