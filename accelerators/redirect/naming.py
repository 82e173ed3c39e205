"""What to call a target. This needs no torch, so the command can use it."""

from __future__ import annotations

from ..accelerator import Accelerator


def describe(accelerator: Accelerator) -> str:
    index = accelerator._default_index
    return accelerator.name() if index is None else f"{accelerator.name()}:{index}"
