"""What CUDA looks like from inside this process, if something else has already started it."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from ...system.host import torch_build
from ...units import MIB

_CONTEXT_ALLOWANCE = 768 * MIB


class StartedCuda(NamedTuple):
    devices: list[dict[str, Any]]  # By ordinal. A later change of the mask has no effect on them.
    contexts: dict[int, int]  # For each ordinal with a context, about how much memory this process has.


def started_torch_cuda() -> Any:
    """Return `torch.cuda` if the caller has imported and started it, else None."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "_initialized", False) else None


def started_cuda() -> StartedCuda | None:
    """Look without starting anything: the driver is asked only if it is loaded and initialised."""
    cuda = started_torch_cuda()
    if cuda and torch_build().hip:
        from .rocm_worker import describe

        devices = describe(cuda)
        active = [ordinal for ordinal in range(len(devices)) if cuda.memory_reserved(ordinal)]
    else:
        from .cuda_worker import Driver, DriverError

        try:
            driver = Driver(getattr(os, "RTLD_NOLOAD", 0))
            handles = driver.devices()
            devices = [driver.describe(handle) for handle in handles]
            active = [ordinal for ordinal, handle in enumerate(handles) if driver.has_context(handle)]
        except (OSError, DriverError):
            return None
    held = {
        ordinal: _CONTEXT_ALLOWANCE + (cuda.memory_reserved(ordinal) if cuda else 0) for ordinal in active
    }
    return StartedCuda(devices, held)
