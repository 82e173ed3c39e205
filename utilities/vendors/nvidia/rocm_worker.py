"""List or probe AMD GPUs through a ROCm build of torch, which reads their stacked masks itself."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def describe(cuda: Any) -> list[dict[str, Any]]:
    """Describe the devices of a started `torch.cuda`. A UUID that this torch lacks is None."""
    found = []
    for ordinal in range(cuda.device_count()):
        properties = cuda.get_device_properties(ordinal)
        uuid = str(getattr(properties, "uuid", ""))
        found.append(
            {
                "uuid": f"GPU-{uuid}" if uuid.strip("0-") else None,
                "name": properties.name,
                "total": properties.total_memory,
                "unified": bool(properties.is_integrated),
            }
        )
    return found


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
        yield {"error": "out of memory", "busy": True}
        return
    yield {"free": torch.cuda.mem_get_info()[0]} if intact else {"error": "memory read back wrongly"}
