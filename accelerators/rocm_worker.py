"""List or probe AMD GPUs through a ROCm build of torch, which reads their stacked masks itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..utilities.vendors.amd.vendor import describe


def work(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Probe the device at `request["ordinal"]`. Without that, list the devices."""
    import torch

    if not torch.cuda.is_available():
        yield {"devices": [], "error": "torch finds no device"}
        return
    torch.cuda.init()  # Before this, torch's count is a guess from the masks.
    if "ordinal" not in request:
        yield {"devices": describe(torch.cuda)}
        return
    torch.cuda.set_device(request["ordinal"])
    pattern = torch.arange(256)
    try:
        intact = torch.equal(pattern.cuda().cpu(), pattern)
    except torch.cuda.OutOfMemoryError:
        yield {"error": "out of memory", "full": True}
        return
    yield {"free": torch.cuda.mem_get_info()[0]} if intact else {"error": "memory read back wrongly"}
