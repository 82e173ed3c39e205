"""The private names of torch that several modules rely on. A test checks each on every torch in CI."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .lazy_torch import torch


def can_assign_data(tensor: torch.Tensor, contents: torch.Tensor) -> bool:
    return torch._has_compatible_shallow_copy_type(tensor, contents)


def replace_contents(parameter: torch.Tensor, contents: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Do what assigning to `.data` would. Raises `RuntimeError` if C++ holds the parameter weakly."""
    replacement = torch.Tensor._make_subclass(torch.nn.Parameter, contents, parameter.requires_grad)
    replacement.grad = gradient
    # Not swap_tensors, which refuses a parameter that an old graph holds, as weight_norm's does.
    torch._C._swap_tensor_impl(parameter, replacement)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)  # This attaches them to the new contents.


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def plugin_device_type() -> str:
    """Return the device type in torch's one slot for plug-ins: "privateuseone", unless it was renamed."""
    return torch._C._get_privateuse1_backend_name()


def aten_operator(name: str) -> Any:
    """Find one by a name such as "sum" or "sum.dim_IntList"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def aten_kernel(name: str, key: str) -> Callable[..., Any]:
    """Return an operator's kernel for one key of the dispatcher, whichever the dispatcher would choose."""
    return functools.partial(aten_operator(name)._op_dk, getattr(torch._C.DispatchKey, key))


def has_kernel(operator: str, device_type: str) -> bool:
    return has_kernel_for_key(operator, torch._C._dispatch_key_for_device(device_type))


def has_kernel_for_key(operator: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


def skipping_key(key: str) -> Callable[[], AbstractContextManager[Any]]:
    """Return a maker of contexts in which the dispatcher passes over a key."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return lambda: torch._C._ExcludeDispatchKeyGuard(keys)
