"""What CUDA looks like from inside this process, if something else has already started it."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from ..torch_state import started_torch
from .cuda_worker import Driver, DriverError


class StartedCuda(NamedTuple):
    devices: list[dict[str, Any]]  # By ordinal. A later change of the mask has no effect on them.
    contexts: dict[str, int | None]


def started_cuda() -> StartedCuda | None:
    """Look without starting anything: the driver is asked only if it is loaded and initialised."""
    try:
        driver = Driver(getattr(os, "RTLD_NOLOAD", 0))
        handles = driver.devices()
        devices = [driver.describe(handle) for handle in handles]
        active = [ordinal for ordinal, handle in enumerate(handles) if driver.has_context(handle)]
    except (OSError, DriverError):
        return None
    cuda = started_torch("cuda")
    contexts = {devices[ordinal]["id"]: cuda.memory_reserved(ordinal) if cuda else None for ordinal in active}
    return StartedCuda(devices, contexts)
