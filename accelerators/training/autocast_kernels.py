"""CUDA's autocast rules as kernels: for a plug-in device that lacks some, and for the redirect's target.

torch dispatches to them only inside an autocast context, in the thread that entered it.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..common import torch_internals

_KEY = "AutocastPrivateUse1"

# Two of CUDA's lists in ATen/autocast_mode.h. All else that it casts, it casts to float32.
_LOW_PRECISION = """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm
    addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv
    prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
# On CUDA these are made of ops that it casts to float32. Another device may have one kernel for the whole.
_COMPOSED = ("cross_entropy_loss", "linalg_norm", "linalg_norm.ord_str")

_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.
_lock = threading.Lock()


def register_kernels() -> None:
    """Give the plug-in device the rules that its vendor has not."""
    with _lock:
        if _libraries:
            return
        others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        _libraries.extend((others, aten))
        if not torch._C._dispatch_has_backend_fallback(getattr(torch._C.DispatchKey, _KEY)):
            if hasattr(others, "fallback"):
                others.fallback(torch.library.fallthrough_kernel, _KEY)
            else:  # torch 2.4
                others.m.fallback_fallthrough(_KEY)  # type: ignore[union-attr]
        _register(aten, torch_internals.plugin_device_type(), _KEY)


def follow_cuda(device_type: str) -> list[torch.library.Library]:
    """Put CUDA's rules in place of a device's own, until the list that this returns is emptied."""
    if device_type == torch_internals.plugin_device_type():
        register_kernels()
        return []
    if device_type == "xpu":  # ATen gives it the same lists.
        return []
    aten = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _register(aten, device_type, f"Autocast{device_type.upper()}")
    return [aten]


def cast_by_cuda(*others: str) -> Iterator[Any]:
    """Yield the operators that this torch casts on CUDA, and some others. Every build has those kernels."""
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    for name in (*(each.removeprefix("aten::") for each in listed if each.startswith("aten::")), *others):
        yield torch_internals.aten_operator(name)


def _register(aten: torch.library.Library, device_type: str, key: str) -> None:
    rules = dict.fromkeys(_LOW_PRECISION.split(), "low") | dict.fromkeys(_WIDEST.split(), "widest")
    for op in cast_by_cuda(*_COMPOSED):
        rule = rules.get(op.overloadpacket.__name__, "float32")
        # A kernel that is there already is faster, and caches the cast weights.
        if not torch_internals.has_kernel_for_key(op.name(), key) or (rule == "widest" and key != _KEY):
            aten.impl(op, _casting(op, rule, device_type, key), key)


def _casting(op: Any, rule: str, device_type: str, key: str) -> Callable[..., Any]:
    without_autocast = torch_internals.skipping_key(key)
    lacks_low_precision = op.name() == "aten::grid_sampler"  # DirectML runs it on the CPU, with torch 2.4.

    def kernel(*arguments: Any, **options: Any) -> Any:
        given = (value.dtype for value in arguments if _is_eligible(value, device_type))
        is_full = rule == "float32" or (rule == "widest" and torch.float32 in given)
        dtype = torch.float32 if is_full else torch.get_autocast_dtype(device_type)
        with without_autocast():
            if lacks_low_precision and _is_eligible(arguments[0], device_type):
                return op(*_cast(arguments, torch.float32, device_type), **options).to(dtype)
            if options.get("dtype") is None:  # A dtype that the caller names is kept.
                arguments = _cast(arguments, dtype, device_type)
            return op(*arguments, **options)

    return kernel


def _cast(value: Any, dtype: torch.dtype, device_type: str) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype, device_type) for item in value]
    return value.to(dtype) if _is_eligible(value, device_type) else value


def _is_eligible(value: object, device_type: str) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.device.type == device_type
    )
