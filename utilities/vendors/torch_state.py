"""The caller's own torch, looked at only if the caller has imported and started it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection
from typing import Any


def started_torch(accelerator: str) -> Any:
    """Return `torch.cuda` or its like if this process, or the one that forked it, has started it."""
    module = sys.modules.get(f"torch.{accelerator}")
    return module if getattr(module, "_initialized", False) else None


def empty_torch_cache(accelerator: str, ordinals: Collection[int]) -> None:
    module = started_torch(accelerator)
    # In a fork of a process that has started it, torch can no longer call the driver.
    if module and module.is_initialized() and any(map(module.memory_reserved, ordinals)):
        gc.collect()  # A finished model often sits in a reference cycle.
        module.empty_cache()
