"""Optimizer options that ask for CUDA's kernels. They change the speed of a step, not its result."""

from __future__ import annotations

from typing import Any

import torch

from .journal import Function, Journal
from .target import Target


def patch(journal: Journal, target: Target) -> None:
    has_fused_kernels = target.type != torch._C._get_privateuse1_backend_name()

    def begin(original: Function, /, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("capturable", None)  # For CUDA graphs.
        if not has_fused_kernels:
            kwargs.pop("fused", None)
        original(*args, **kwargs)

    for each in list(vars(torch.optim).values()):
        if isinstance(each, type) and issubclass(each, torch.optim.Optimizer) and "__init__" in vars(each):
            journal.intercept(each, "__init__", begin)
