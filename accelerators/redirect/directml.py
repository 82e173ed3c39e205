"""What CUDA programs do as a matter of course, and torch-directml refuses. Its backend mends the rest."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..common.torch_internals import can_assign_data, has_storage, replace_contents
from ..directml import DirectMLAccelerator
from .journal import Function, Journal
from .target import Target

# These find tied weights by their addresses. Anybody else might read from one, and gets torch's error.
_COMPARING = ("accelerate.", "diffusers.", "huggingface_hub.", "peft.", "safetensors.", "transformers.")


@dataclass(frozen=True)
class _Extent:
    """What libraries ask of a storage before they save a model: its size, and whether another shares it."""

    device: torch.device
    _identity: int
    _size: int

    def data_ptr(self) -> int:
        return self._identity

    def nbytes(self) -> int:
        return self._size

    size = __len__ = nbytes


def patch(journal: Journal, target: Target) -> None:
    if isinstance(target.accelerator, DirectMLAccelerator):
        _patch_factories(journal, target)
        _patch_data(journal, target)
        _patch_addresses(journal, target)


def _patch_factories(journal: Journal, target: Target) -> None:
    def new_tensor(original: Function, tensor: torch.Tensor, data: Any, **options: Any) -> Any:
        if options.get("device") is None:
            options["device"] = tensor.device  # torch 2.4 would take that of the data.
        return original(tensor, data, **options)

    def new(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Made from sizes or a list, its result has no index, and would not mix with other tensors."""
        is_alias = len(args) == 1 and isinstance(args[0], torch.Tensor)
        if tensor.device.type != target.type or kwargs or is_alias:
            return original(tensor, *args, **kwargs)
        return original(torch.empty(0, dtype=tensor.dtype, device="cpu"), *args).to(tensor.device)

    journal.intercept(torch.Tensor, "new_tensor", new_tensor)
    journal.intercept(torch.Tensor, "new", new)


def _patch_data(journal: Journal, target: Target) -> None:
    """Offloading code moves a weight by `weight.data = weight.data.cuda()`."""
    data: Any = torch.Tensor.data

    def assign(tensor: torch.Tensor, contents: Any) -> None:
        ends = {tensor.device.type, contents.device.type} if isinstance(contents, torch.Tensor) else None
        if ends != {"cpu", target.type} or not tensor.is_leaf or can_assign_data(tensor, contents):
            data.__set__(tensor, contents)
        else:
            replace_contents(tensor, contents, None if tensor.grad is None else tensor.grad.to(contents))

    journal.set(torch.Tensor, "data", property(data.__get__, assign))


def _patch_addresses(journal: Journal, target: Target) -> None:
    """Give each tensor a number in place of the address that it lacks, for those who only compare them."""
    numbers = WeakIdKeyDictionary()
    unused = itertools.count(2**64, 2**48)  # Beyond every real address, and further apart than any size.

    def is_spared(tensor: torch.Tensor) -> bool:
        asker = sys._getframe(3).f_globals.get("__name__", "")  # Above the hook and the journal's wrapper.
        return tensor.device.type == target.type and not has_storage(tensor) and asker.startswith(_COMPARING)

    def number(tensor: torch.Tensor) -> int:
        return int(numbers.setdefault(tensor, next(unused)))

    def data_ptr(original: Function, tensor: torch.Tensor) -> Any:
        return number(tensor) if is_spared(tensor) else original(tensor)

    def untyped_storage(original: Function, tensor: torch.Tensor) -> Any:
        return (
            _Extent(tensor.device, number(tensor), tensor.nbytes) if is_spared(tensor) else original(tensor)
        )

    def view(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """safetensors sends bytes, and then views them in their dtype."""
        changes_dtype = "dtype" in kwargs or (args and isinstance(args[0], torch.dtype))
        if changes_dtype and is_spared(tensor):
            return original(tensor.cpu(), *args, **kwargs).to(tensor.device)
        return original(tensor, *args, **kwargs)

    journal.intercept(torch.Tensor, "data_ptr", data_ptr)
    journal.intercept(torch.Tensor, "untyped_storage", untyped_storage)
    journal.intercept(torch.Tensor, "view", view)
