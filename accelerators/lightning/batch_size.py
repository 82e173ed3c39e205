"""Making Lightning's batch-size finder back off on any backend. It knows only CUDA's and Linux's words."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..accelerator import Accelerator
from .packages import TRAINER


class _IsOutOfMemory:
    def __init__(self, lightnings: Callable[[BaseException], bool]) -> None:
        self._lightnings = lightnings
        self.backends: dict[type, Accelerator] = {}

    def __call__(self, error: BaseException) -> bool:
        return self._lightnings(error) or any(each.is_out_of_memory(error) for each in self.backends.values())


def teach_batch_size_finder(backend: Accelerator) -> None:
    """Widen the finder's test, for which Lightning has no hook."""
    for package in TRAINER.values():
        finder: Any = sys.modules.get(f"{package}.tuner.batch_size_scaling")
        if hasattr(finder, "is_oom_error"):
            if not isinstance(finder.is_oom_error, _IsOutOfMemory):
                finder.is_oom_error = _IsOutOfMemory(finder.is_oom_error)
            finder.is_oom_error.backends[type(backend)] = backend
