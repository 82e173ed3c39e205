"""The one way in which tensors come to the CPU to be stored or sent."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from .nested import map_nested

HOST_TYPES = ("cpu", "meta")


def to_cpu(value: Any) -> Any:
    """Return a nesting of containers with a CPU tensor for each one on a device. Tied weights stay tied."""
    return map_nested(value, (torch.Tensor,), CpuCopies())


class CpuCopies:
    """Copies the tensors of one checkpoint, with one storage for all the aliases of a tensor."""

    def __init__(self) -> None:
        self._alike: dict[object, list[torch.Tensor]] = defaultdict(list)  # By what aliases have in common.
        self._contents: dict[torch.Tensor, torch.Tensor] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a leaf on the CPU that is a parameter if the tensor is, and has its attributes."""
        if tensor.device.type in HOST_TYPES or torch.nn.parameter.is_lazy(tensor):
            return tensor
        if (first := self.first_alias(tensor)) not in self._contents:
            self._contents[first] = first.cpu()
        contents = self._contents[first]
        if issubclass(type(tensor), torch.nn.Parameter):
            result: torch.Tensor = torch.nn.Parameter(contents, tensor.requires_grad)
        else:
            result = contents.detach().requires_grad_(tensor.requires_grad)
        if type(contents) is torch.Tensor:  # A wrapper's attributes are the tensors that it wraps.
            vars(result).update(vars(tensor))
        return result

    def first_alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor detached, as one object for all its aliases."""
        # The real torch-directml gives no view's offset, so two equal rows of a tensor would pass for one.
        is_view, tensor = tensor._is_view(), tensor.detach()
        if (
            is_view
            or tensor.is_inference()
            or type(tensor) is not torch.Tensor
            or tensor.layout != torch.strided
        ):
            return tensor
        alike = self._alike[tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()]
        # Autograd counts a write to a tensor as one to its aliases. Equal numbers alone prove nothing: two
        # fresh moments of Adam are equal, and must stay apart.
        versions = [(other, other._version) for other in alike]
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor):
            torch.autograd.graph.increment_version(tensor)
            aliases = [other for other, version in versions if other._version != version]
        for other in aliases:
            if other.cpu().equal(tensor.cpu()):
                return other
        alike.append(tensor)
        return tensor
