"""The calls for which torch-directml gives wrong numbers or crashes. Most are computed on the CPU instead.

Each condition takes its operator's positional arguments, of which torch leaves out trailing defaults.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..common.lazy_torch import torch
from ..common.torch_internals import aten_kernel, aten_operator
from ..training.nested import map_nested

_UNREDUCED, _MEAN = 0, 1
_BELOW, _ABOVE = "PrivateUse1", "AutogradPrivateUse1"  # The device's keys on each side of autograd.
_OUT_FORM = "CompositeExplicitAutogradNonFunctional"  # torch's kernel, which calls the package's `out` form.


def _always(*_: Any) -> bool:
    return True


def _is_empty(x: Any, *_: Any) -> bool:
    return not x.numel()


def _is_strided(*arguments: Any) -> bool:
    """Some kernels read a tensor as if it were contiguous."""
    return any(isinstance(each, torch.Tensor) and not each.is_contiguous() for each in arguments)


def _convolves_otherwise(x: Any, weight: Any, bias: Any, *settings: Any) -> bool:
    *_, output_padding, _groups = settings
    return any(output_padding) or _is_strided(bias)


def _weighs_otherwise(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> bool:
    """The package takes -100 for the hundredth class from the end, and writes into `weight`."""
    writes = weight is not None and ignored >= 0
    return reduction == _UNREDUCED or writes or _is_strided(weight) or ignored in target.cpu()


def _pools_otherwise(
    x: Any, size: Any, stride: Any = (), padding: Any = (), dilation: Any = (1,), ceil_mode: bool = False
) -> bool:
    return ceil_mode or max(dilation) > 1 or x.dim() == 3


# Guarded below autograd, so that calls from torch's own kernels are corrected too.
_WRONG_RESULT: dict[str, Any] = {
    # With no elements, as in `loss[mask].sum()`, the result is whatever was in memory.
    "sum.dim_IntList mean.dim prod.dim_int all all.dim any any.dim": _is_empty,
    # Other norms overwrite their input.
    "linalg_vector_norm norm.ScalarOpt_dim": lambda x, p=2, *_: p not in (None, 0, 1, 2) or _is_empty(x),
    # Values are lost, and with them the gradients of `gather`, `sort` and `max`.
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add": _always,
    "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce scatter_add_": _always,
    "tril tril_ triu triu_": lambda x, *_: x.dim() > 3,
    "hardsigmoid_backward": _is_strided,
    "div_.Tensor_mode": _always,
    "sort.stable": lambda x: not x.dim(),
}

# Guarded above autograd, since the gradient is wrong too, or a guard below would hide the package's kernel.
_WRONG_OPERATOR: dict[str, Any] = {
    "prod dot equal max min logsumexp": _is_empty,
    "var.correction std_mean.correction": lambda x, dim=None: dim is None or _is_empty(x),
    # The gradients of unreduced losses ignore the weight that each is given afterwards.
    "mse_loss smooth_l1_loss": lambda x, target, reduction=_MEAN, *_: reduction == _UNREDUCED,
    "nll_loss_forward nll_loss2d_forward": _weighs_otherwise,
    "convolution": _convolves_otherwise,
    "_adaptive_avg_pool2d": lambda x, size: all(size) and (x.size(-2) % size[0] or x.size(-1) % size[1]),
    "avg_pool2d avg_pool3d": lambda x, size, stride=(), padding=(), ceil_mode=False, *_: ceil_mode,
    "max_pool2d_with_indices": _always,  # Its indices count across channels.
    "upsample_bilinear2d": lambda x, size, align_corners, *_: not align_corners,
    "upsample_nearest2d": lambda x, size, *scales: any(scale % 1 for scale in scales if scale),
    "reflection_pad2d": lambda x, pad: min(pad) < 0 or sum(pad[:2]) != sum(pad[2:]),
    "reflection_pad1d replication_pad1d replication_pad2d": lambda x, pad: min(pad) < 0,
    "masked_select": lambda x, mask: x.size() != mask.size() or _is_strided(x, mask),
    "masked_scatter masked_scatter_ hardswish hardswish_ hardswish_backward": _is_strided,
    "_unique2": lambda x, *_: x.dim() != 1,
    "_prelu_kernel": lambda x, slopes: slopes.numel() > 1 and torch.is_grad_enabled(),
    "_cdist_forward _linalg_slogdet median.dim nanmedian.dim rot90": _always,
}


def correct(aten: torch.library.Library) -> None:
    for table, key, usual_key in (_WRONG_RESULT, _BELOW, _OUT_FORM), (_WRONG_OPERATOR, _ABOVE, "Autograd"):
        for names, is_wrong in table.items():
            for name in names.split():
                aten.impl(name, _on_cpu_if(is_wrong, name, usual_key), key)
    for name in ("arange", "arange.start", "arange.start_step", "eye", "eye.m"):
        aten.impl(name, _made_on_cpu(name), _BELOW)
    _correct_on_the_adapter(aten)


def _correct_on_the_adapter(aten: torch.library.Library) -> None:
    """These are too common to go to the CPU in their usual forms."""
    for name in ("mul.Tensor", "mul_.Tensor"):
        aten.impl(name, _casting_masks(name), _BELOW)
    gather, flip = aten_kernel("gather", _OUT_FORM), aten_kernel("flip", "Autograd")
    aten.impl("gather", lambda x, dim, index, **rest: gather(x, _positive(dim, x), index, **rest), _BELOW)
    aten.impl("flip", lambda x, dims: flip(x, [_positive(dim, x) for dim in dims]), _ABOVE)
    pool = _on_cpu_if(_pools_otherwise, "max_pool2d_with_indices", "Autograd")
    aten.impl("max_pool2d", lambda *arguments: pool(*arguments)[0], _ABOVE)
    aten.impl("max_pool1d", _max_pool1d, _ABOVE)
    # The package keeps the first value that it pads a shape with, and pads by nothing into blank memory.
    pad = _on_cpu_if(lambda x, by, value=0: value != 0, "constant_pad_nd", "Autograd")
    aten.impl("constant_pad_nd", lambda x, by, *value: pad(x, by, *value) if any(by) else x.clone(), _ABOVE)


def _on_cpu_if(is_wrong: Callable[..., Any], name: str, usual_key: str) -> Callable[..., Any]:
    operator, usual = aten_operator(name), aten_kernel(name, usual_key)

    def kernel(x: torch.Tensor, *others: Any, **options: Any) -> Any:
        if x.is_cpu or not is_wrong(x, *others):  # The first is a mix of devices, which should still raise.
            return usual(x, *others, **options)
        # The CPU's kernels for float16 are missing or slow.
        result = operator(*_moved((x, *others), "cpu", {torch.float16: torch.float32}), **options)
        if operator._schema.is_mutable:
            return x.copy_(result)
        was_widened = x.dtype is torch.float16 and options.get("dtype") is None
        return _moved(result, x.device, {torch.float32: torch.float16} if was_widened else {})

    return kernel


def _moved(value: Any, device: Any, casts: dict[torch.dtype, torch.dtype]) -> Any:
    return map_nested(value, (torch.Tensor,), lambda each: each.to(device, casts.get(each.dtype, each.dtype)))


def _positive(dim: int, x: torch.Tensor) -> int:
    """The package's `gather` misreads a negative one, and its `flip` crashes."""
    return range(max(x.dim(), 1))[dim]


def _max_pool1d(
    x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    """torch's own would ask for the indices, and so go to the CPU."""
    settings = (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation)
    return torch.max_pool2d(x.unsqueeze(-2), *settings, ceil_mode).squeeze(-2)


def _casting_masks(name: str) -> Callable[..., Any]:
    """The package takes `x * mask` for a logical and, and returns booleans."""
    usual, is_in_place = aten_kernel(name, _OUT_FORM), aten_operator(name)._schema.is_mutable

    def kernel(left: Any, right: Any) -> Any:
        if getattr(right, "dtype", None) is torch.bool:
            right = right.to(torch.result_type(left, right))
        elif isinstance(right, bool) and left.dtype is not torch.bool:
            right = int(right)
        if getattr(left, "dtype", None) is torch.bool and not is_in_place:
            left = left.to(torch.result_type(left, right))
        return usual(left, right)

    return kernel


def _made_on_cpu(name: str) -> Callable[..., Any]:
    """The package crashes in `eye`, and leaves `arange` empty where torch's own code calls it."""
    operator, cpu = aten_operator(name), torch.device("cpu")
    return lambda *arguments, device, **options: operator(*arguments, device=cpu, **options).to(device)
