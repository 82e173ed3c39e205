"""Applying every patch, or none."""

from __future__ import annotations

import torch

from ..accelerator import Accelerator
from . import (
    amp,
    attention,
    compilers,
    devices,
    float64,
    legacy_types,
    loading,
    memory,
    optimizers,
    parallel,
    parameters,
    randomness,
    streams,
    tensors,
    unsupported,
)
from .journal import Journal
from .target import Target

# float64 wraps what tensors has patched.
_PARTS = (
    tensors,
    float64,
    parameters,
    legacy_types,
    loading,
    devices,
    memory,
    randomness,
    streams,
    amp,
    parallel,
    optimizers,
)


def install(accelerator: Accelerator, slice_attention: bool | None) -> Journal:
    accelerator.device()  # An unavailable backend fails here, before the slow part.
    journal = Journal()
    try:
        compilers.fill_tables(journal)
        target = Target(accelerator)
        journal.on_undo(target.close)
        untouched = dict(vars(torch.cuda))
        for part in _PARTS:
            part.patch(journal, target)
        unsupported.patch(journal, target, untouched)
        attention.keep_fallback(journal)
        attention.patch(journal, accelerator, slice_attention)
        compilers.admit_patches(journal, target)
        if accelerator.name() == "xpu":
            journal.set(torch.cuda, "is_xpu_hijacked", True)  # Copies of Intel's hijack look for this.
    except BaseException:
        journal.undo()
        raise
    return journal
