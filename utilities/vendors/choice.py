"""Which vendor answers. Each is imported only when it is needed."""

from __future__ import annotations

import functools

from ..system.host import torch_build
from .base import Vendor


@functools.cache
def cuda_vendor() -> Vendor:
    """Return the vendor whose devices the installed torch calls "cuda"."""
    if torch_build().hip:
        from .amd.vendor import Amd

        return Amd()
    from .nvidia.vendor import Nvidia

    return Nvidia()
