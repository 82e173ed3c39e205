"""Running out of memory raises CUDA's class, in CUDA's words, so that a program can try a smaller batch.

Catching every operation would slow every operation. So the error is exchanged where it leaves a module or a
backward pass, and in `tensors.py` where it leaves a factory or a move.
"""

from __future__ import annotations

from typing import Any

import torch

from .journal import Function, Journal
from .target import Target


def patch(journal: Journal, target: Target) -> None:
    for owner, name in ((torch.nn.Module, "__call__"), (torch.autograd, "_engine_run_backward")):
        if hasattr(owner, name):
            journal.replace(owner, name, _exchanging(getattr(owner, name), target))


def _exchanging(original: Function, target: Target) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            target.raise_if_out_of_memory(error)
            raise

    return call
