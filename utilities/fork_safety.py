"""Keep other libraries' CUDA checks from starting the driver."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from .counting import is_cuda_available, num_cuda_devices
from .host import torch_build


@contextmanager
def fork_safe_cuda_checks() -> Iterator[None]:
    """Answer `torch.cuda.is_available()` and `device_count()` from a child process.

    torch may be imported before the block or inside it. Everything is put back afterwards.
    """
    with ExitStack() as undo:

        def patch(torch: Any) -> None:
            # The last is where references that were taken earlier end up when NVML cannot answer.
            for owner, name, safe in (
                (torch.cuda, "is_available", is_cuda_available),
                (torch.cuda, "device_count", num_cuda_devices),
                (torch._C, "_cuda_getDeviceCount", num_cuda_devices),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, safe)

        if torch_build().cuda or torch_build().hip:
            if "torch" in sys.modules:
                patch(sys.modules["torch"])
            else:
                finder = _AfterTorchImport(patch)
                sys.meta_path.insert(0, finder)
                undo.callback(sys.meta_path.remove, finder)
        yield


class _AfterTorchImport:
    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action, self._is_looking = action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_looking = False
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            del spec.loader.exec_module
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]
