"""Autocast kernels for a plug-in device that has none, where the first op under autocast would raise.

torch dispatches to them only inside an autocast context, in the thread that entered it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import torch_internals

_KEY = "AutocastPrivateUse1"

# The three lists follow the op reference of torch.amp for CUDA.
_LOW_PRECISION = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity cross_entropy_loss cumprod cumsum dist erfinv exp expm1 frobenius_norm group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_norm
    linalg_vector_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d norm nuclear_norm pdist
    poisson_nll_loss pow prod reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss
    softmax softplus sum tan triplet_margin_loss
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"

_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.
_lock = threading.Lock()
_without_autocast = torch_internals.skipping_key(_KEY)


def register_kernels() -> None:
    with _lock:
        if torch_internals.has_kernel_for_key("aten::mm", _KEY):  # Ours, or the vendor's.
            return
        others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        _libraries.extend((others, aten))
        if not torch_internals.has_fallback(_KEY):
            if hasattr(others, "fallback"):
                others.fallback(torch.library.fallthrough_kernel, _KEY)
            else:  # torch 2.4
                others.m.fallback_fallthrough(_KEY)  # type: ignore[union-attr]
        for names, choose in ((_LOW_PRECISION, _low), (_FLOAT32, _full), (_WIDEST, _widest)):
            for op in _overloads(names):
                aten.impl(op, _casting(op, choose), _KEY)


def _overloads(names: str) -> Iterator[Any]:
    """Yield the forms that return a new tensor. As on CUDA, `out=` forms are left alone."""
    for packet in filter(None, (getattr(torch.ops.aten, name, None) for name in names.split())):
        forms = (getattr(packet, overload) for overload in packet.overloads())
        yield from filter(torch_internals.returns_a_new_tensor, forms)


def _casting(op: Any, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Callable[..., Any]:
    def kernel(*arguments: Any, **options: Any) -> Any:
        dtype = choose(arguments)
        with _without_autocast():
            if options.get("dtype") is None:  # A dtype that the caller names is kept.
                arguments = _cast(arguments, dtype)
            return op(*arguments, **options)

    return kernel


def _low(arguments: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype(torch_internals.plugin_device_type())


def _full(arguments: tuple[Any, ...]) -> torch.dtype:
    return torch.float32


def _widest(arguments: tuple[Any, ...]) -> torch.dtype:
    has_full = any(_is_eligible(value) and value.dtype is torch.float32 for value in arguments)
    return torch.float32 if has_full else _low(arguments)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.device.type == torch_internals.plugin_device_type()
    )
