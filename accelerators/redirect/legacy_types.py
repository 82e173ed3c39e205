"""torch.cuda.FloatTensor and its kin: as constructors, in `isinstance` and as arguments."""

from __future__ import annotations

from typing import Any

import torch

from .journal import Function, Journal
from .target import Target

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    dtype: torch.dtype
    _target: Target

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        where = cls._target.device(device)
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(where, cls.dtype)
        return getattr(torch, cls.__name__)(*args, **kwargs).to(where)

    def __instancecheck__(cls, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return (value.device.type, value.dtype, value.layout) == (cls._target.type, cls.dtype, torch.strided)


def patch(journal: Journal, target: Target) -> None:
    dtypes: dict[object, torch.dtype] = {}  # By every way to name a type on the device.
    for name in (f"{kind}Tensor" for kind in _KINDS):
        dtype = getattr(torch, name).dtype
        members = {"dtype": dtype, "layout": torch.strided, "is_cuda": True, "is_sparse": False}
        stand_in = _TensorType(name, (), {**members, "_target": target, "__module__": "torch.cuda"})
        spellings = (stand_in, getattr(torch.cuda, name), f"torch.cuda.{name}", f"torch.{target.type}.{name}")
        dtypes.update(dict.fromkeys(spellings, dtype))
        journal.set(torch.cuda, name, stand_in)

    def convert(
        original: Function,
        tensor: torch.Tensor,
        dtype: Any = None,
        non_blocking: bool = False,
        **options: Any,
    ) -> Any:
        if isinstance(dtype, torch.dtype) and target.lacks_float64(tensor.device):
            return tensor.to(dtype, non_blocking, **options)
        if dtype not in dtypes:
            return original(tensor, dtype, non_blocking, **options)
        where = tensor.device if tensor.device.type == target.type else target.device()
        return tensor.to(where, dtypes[dtype], non_blocking, **options)

    has_moved_default = False

    def set_default(original: Function, t: Any) -> None:
        nonlocal has_moved_default
        if t in dtypes:
            torch.set_default_dtype(dtypes[t])
            torch.set_default_device(target.device())
        else:
            original(t)
            if has_moved_default:
                torch.set_default_device(None)
        has_moved_default = t in dtypes

    journal.intercept(torch.Tensor, "type", convert)
    journal.intercept(torch, "set_default_tensor_type", set_default)
