"""Keep other libraries' CUDA checks from starting the driver."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .api import is_cuda_available, num_cuda_devices
from .imports import after_import
from .system.host import torch_build


@contextmanager
def fork_safe_cuda_checks() -> Iterator[None]:
    """Answer `torch.cuda.is_available()` and `device_count()` from a child process.

    torch may be imported before the block or inside it. Everything is put back afterwards.
    """
    with ExitStack() as undo:

        def patch(torch: Any) -> None:
            # The last is where references that were taken earlier end up when torch must ask the driver.
            for owner, name, safe in (
                (torch.cuda, "is_available", is_cuda_available),
                (torch.cuda, "device_count", num_cuda_devices),
                (torch._C, "_cuda_getDeviceCount", num_cuda_devices),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, safe)

        if torch_build().cuda or torch_build().hip:
            undo.callback(after_import(["torch"], patch))
        yield
