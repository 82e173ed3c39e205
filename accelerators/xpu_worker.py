"""List the Intel GPUs as torch numbers them. A child runs this where Level Zero alone cannot tell."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module

from ..utilities.system.children import Message
from ..utilities.vendors.intel.ordinals import describe
from .xpu_count import import_extension


def work(request: Message) -> Iterator[Message]:
    torch = import_module("torch")
    import_extension()
    yield {"devices": describe(torch.xpu)} if request["describe"] else {"count": torch.xpu.device_count()}
