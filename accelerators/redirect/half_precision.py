"""With the CPU as the target, half precision is computed in float32.

Most processors have no instructions for it, and are many times slower. And autocast cannot tell the host's
tensors from the device's, so it would overflow numbers that CUDA leaves alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from ..common.torch_internals import has_kernel_for_key, skipping_key
from ..training.autocast_kernels import cast_by_cuda
from .journal import Function, Journal

HALF = frozenset({torch.float16, torch.bfloat16})
COSTLY_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_FEW_ROWS = 8  # Up to here, as in decoding one token, widening the weights costs more than it saves.
# CUDA computes these in half precision, and the CPU has no kernel for that.
_WITHOUT_KERNEL = (
    (nn.functional, "avg_pool3d"),
    (torch, "rrelu"),
    (torch._C._nn, "_upsample_bicubic2d_aa"),
    (torch._C._nn, "_upsample_bilinear2d_aa"),
    (torch._C._nn, "multi_margin_loss"),
    (torch._C._nn, "multilabel_margin_loss"),
)


def patch(journal: Journal) -> None:
    def compute(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        first: Any = args[0] if args else kwargs.get("input")
        if not _is_half(first):
            return original(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        return original(*args, **kwargs).to(first.dtype)

    for owner, name in _WITHOUT_KERNEL:
        journal.intercept(owner, name, compute)
    journal.on_undo([_widen_under_autocast()].clear)  # The kernels last as long as their library.


def call_layer(call: Function, layer: nn.Module, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the `COSTLY_LAYERS` on a half-precision batch. This serves a model without autocast."""
    if is_dynamo_compiling() or x.is_nested or x.shape[:-1].numel() <= _FEW_ROWS:
        return call(layer, x, *args, **kwargs)
    with torch.autocast("cuda"):
        result = call(layer, x, *args, **kwargs)
    return tree_map_only(torch.Tensor, lambda each: each.to(x.dtype), result)


def _widen_under_autocast() -> torch.library.Library:
    """The CPU's autocast widens the operations that it lists. Add those that only CUDA's lists."""
    library, without_autocast = torch.library.Library("aten", "IMPL"), skipping_key("AutocastCPU")

    def widening(operation: Function) -> Function:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with without_autocast():
                return operation(*map(_widened, args), **kwargs)

        return kernel

    def normalizing(operation: Function) -> Function:
        """These are on no list, but now meet a float32 input with half weights and running statistics."""

        def kernel(*args: Any) -> Any:
            wide = list(map(_widened, args))
            with without_autocast():
                result = operation(*wide)
            for statistic, updated in zip(args[3:5], wide[3:5], strict=True):
                if statistic is not updated:
                    statistic.copy_(updated)
            return result

        return kernel

    for norm in (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default):
        library.impl(norm, normalizing(norm), "AutocastCPU")
    # Under CUDA's autocast, torch's transformer layer never takes this fused path.
    for operation in cast_by_cuda("_transformer_encoder_layer_fwd"):
        if not has_kernel_for_key(operation.name(), "AutocastCPU"):
            library.impl(operation, widening(operation), "AutocastCPU")
    return library


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in HALF


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return value.float() if _is_half(value) else value
