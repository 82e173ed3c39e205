"""Where CUDA's library is, and what it shows: in a child, or in this process if it runs here."""

from __future__ import annotations

import functools
import os

from ...system.children import Message, ask
from ...system.host import IS_WINDOWS, has_library, torch_build
from ..card_reader import RUNTIME_WORKER
from ..torch_state import may_have_loaded, runtimes_view, started_torch

LIBRARY = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"


@functools.cache
def driver_folder() -> str:
    """Return "", unless the driver's libraries are where only torch would look, as on NixOS."""
    if has_library(LIBRARY) or not torch_build().cuda:
        return ""
    from .run_paths import torchs_run_paths

    return next((each for each in torchs_run_paths() if os.path.exists(f"{each}/{LIBRARY}")), "")


def cuda_request(**question: object) -> Message:
    return {"runtime": "CUDA", "libraries": [os.path.join(driver_folder(), LIBRARY)], **question}


def ask_cuda(masks: dict[str, str] | None = None, **question: object) -> Message:
    """Return its `devices` and its `version`, or else an `error`. `masks` replace the current ones."""
    return ask(RUNTIME_WORKER, cuda_request(**question), masks or {}, bare=True)


def started_cuda() -> Message | None:
    """Return this process's `devices` and `contexts`, if something else has started CUDA in it."""
    return runtimes_view("CUDA", [LIBRARY], started_torch("cuda")) if may_have_loaded("libcuda.so") else None
