"""Mends what torch-directml gets wrong without a word, for all torch code in the process.

Most guards are kernels in torch's dispatcher, so they hold in every thread and for calls from C++, and
tensors on other devices never meet them. They use private names of torch, which torch-directml pins.
"""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ...utilities.exceptions import warn_once
from ..common.lazy_torch import torch
from ..common.torch_internals import aten_kernel
from . import operators
from .package import DEVICE_TYPE, has_dtype

_KEY = "PrivateUse1"
_TORCHS_OWN = "CompositeExplicitAutograd"


@functools.cache  # Which also keeps the library, and so its kernels, alive.
def install() -> torch.library.Library:
    aten = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        aten.impl("copy_", _copy_into, _KEY)
        aten.impl("empty.memory_format", _empty, _KEY)
        aten.impl("view_as_complex", lambda tensor: _check_dtype(torch.complex64), _KEY)
        # The package has kernels for these too. torch's are sure to go through `empty` or `empty_like`.
        for factory in ("full", "ones_like"):
            aten.impl(factory, aten_kernel(factory, _TORCHS_OWN), _KEY)
    aten.impl("_to_copy", _copy_to, _KEY)
    for name, guard in (
        ("empty_like", _empty_like),
        ("slice.Tensor", _slice),
        ("select.int", _replayed),
        ("diagonal", _replayed),
    ):
        aten.impl(name, functools.partial(guard, aten_kernel(name, _TORCHS_OWN)), _KEY)
    for owner, name in ((torch, "as_strided"), (torch.Tensor, "as_strided"), (torch.Tensor, "as_strided_")):
        setattr(owner, name, _refusing_an_offset(getattr(owner, name)))
    if hasattr(torch.jit, "script"):  # TorchScript knows its built-in functions by identity.
        torch.jit._builtins._register_builtin(torch.as_strided, "aten::as_strided")
    operators.correct(aten)
    _guard_modules()
    torch.inference_mode.__enter__ = _enter_no_grad  # type: ignore[method-assign]
    return aten


def _copy_into(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """The package's own does not broadcast or write into a CPU tensor, and gives zeros between adapters."""
    raw_copy, source = torch.ops.aten._copy_from, _as_tensor(source)
    if not target.numel():
        return target
    if source.numel() == target.numel() == 1:
        source = source.reshape(target.size())  # The package's `nonzero` pads its count to four dimensions.
    if source.device.type == DEVICE_TYPE and source.device != target.device:
        # It returns the values in a new tensor, and leaves this one blank.
        source = raw_copy(source, torch.empty(source.size(), dtype=source.dtype, device="cpu"))
    if target.device.type != DEVICE_TYPE:
        return target.copy_(source)
    if source.size() != target.size():
        source = source.expand(target.size())
    raw_copy(source.to(target.dtype).contiguous() if source.is_cpu else source, target)
    return target


def _copy_to(
    source: Any, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **others: Any
) -> torch.Tensor:
    """`Tensor.to`. An adapter takes a tensor in channels_last, and then fails on it in backward."""
    source = _as_tensor(source)
    dtype, device = dtype or source.dtype, device or source.device
    if device.type == DEVICE_TYPE or memory_format is torch.preserve_format:
        memory_format = None
    return torch.empty(source.size(), dtype=dtype, device=device, memory_format=memory_format).copy_(source)


def _empty(size: list[int], *, dtype: Any = None, memory_format: Any = None, **others: Any) -> Any:
    """`zeros`, `randn` and the other factories start here. This hides the package's own kernel for good."""
    _check_dtype(dtype or torch.get_default_dtype())
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            "directml computes wrongly in a torch.inference_mode() that began before its first device was "
            "handed out. Call select_device first, or use torch.no_grad()."
        )
    if memory_format not in (None, torch.contiguous_format):
        raise RuntimeError(f"directml has no {memory_format}. Leave memory_format out.")
    strides = [1] * len(size)
    for axis in reversed(range(1, len(size))):
        strides[axis - 1] = strides[axis] * max(size[axis], 1)
    return torch.ops.aten.empty_strided.default(size, strides, dtype=dtype, **others)


def _empty_like(usual: Any, model: torch.Tensor, **options: Any) -> Any:
    if (options.get("device") or model.device).type == DEVICE_TYPE:
        _check_dtype(options.get("dtype") or model.dtype)
    return usual(model, **options)


def _check_dtype(dtype: torch.dtype) -> None:
    if not has_dtype(dtype):  # The package would abort the process.
        raise TypeError(f"directml has no {dtype}. Use another dtype, or keep the tensor on the CPU.")


def _as_tensor(value: Any) -> torch.Tensor:
    """torch hands a kernel in Python a plain number where an operator was given one."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def _slice(
    usual: Any, tensor: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """The package crashes on a view that has an offset and no elements."""
    if not range(tensor.size(dim))[start:end]:
        start = end = 0
    return _replayed(usual, tensor, dim, start, end, step)


def _replayed(usual: Any, *arguments: Any) -> Any:
    """The package hides a view's offset, so after `y[2:].mul_(3)` autograd would credit the wrong elements.

    It can replay how the view was made instead. That setting belongs to a thread, so it is made on the way.
    """
    torch._C._set_view_replay_enabled(True)
    return usual(*arguments)


def _refusing_an_offset(as_strided: Callable[..., Any]) -> Callable[..., Any]:
    """The package counts it from a view's first element, and torch from the first of its base."""

    @functools.wraps(as_strided)
    def guarded(input: Any, size: Any, stride: Any, storage_offset: int | None = None) -> Any:
        if storage_offset is not None and input.device.type == DEVICE_TYPE:
            raise NotImplementedError("directml takes no storage_offset. Slice the tensor first.")
        return as_strided(input, size, stride, storage_offset)

    return guarded


def _guard_modules() -> None:
    from ..training.moving import keeping_parameters

    original: Any = torch.nn.Module._apply

    @functools.wraps(original)
    def apply(module: Any, convert: Any, *arguments: Any, **options: Any) -> Any:
        # transformers looks for kernels on the Hugging Face hub at each `train()`, and refuses this device.
        if hasattr(type(module), "set_use_kernels") and convert(torch.empty(0)).device.type == DEVICE_TYPE:
            module.use_kernels = False
        # torch would make new parameters, which breaks ties and leaves an optimizer with the old ones.
        return original(module, keeping_parameters(module, convert), *arguments, **options)

    torch.nn.Module._apply = apply  # type: ignore[method-assign,assignment]
    if "transformers.modeling_utils" not in sys.modules:  # Later, it would break the models loaded so far.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")


def _enter_no_grad(context: Any) -> None:
    """Real inference mode passes over the guards above autograd, and fails on a linear layer."""
    context._inference_mode_context = torch.no_grad() if context.mode else torch._C._InferenceMode(False)
    context._inference_mode_context.__enter__()  # torch's own `__exit__` leaves it.


def keep_backward_working(device: torch.device) -> None:
    """Autograd starts a thread for each device at the first `backward()`, and none for a later device."""
    if _has_no_thread(device):
        warn_once(
            "A backward() ran before torch-directml was imported, so autograd has no thread for DirectML, "
            "and now works in the calling thread. Call select_device before the first backward()."
        )
        torch.autograd.set_multithreading_enabled(False)


@functools.cache
def _has_no_thread(device: torch.device) -> bool:
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
        try:
            leaf = torch.ones(1, dtype=torch.float32, device="cpu").to(device).requires_grad_()
            leaf.backward(leaf.detach())
        except RuntimeError as error:  # Any other, as after a fork, is no reason to stop inference.
            return "device_ready_queues_" in str(error)
    return False
