"""The CPU, where a count of devices is a count of processes."""

from __future__ import annotations

import functools
import platform
import re
import time
from typing import TYPE_CHECKING, Any

from ..utilities.device_parser import parse_selection
from ..utilities.exceptions import DevicesUnavailableError, ImpossibleRequestError
from ..utilities.policy.request import ALL, Request
from ..utilities.system.host import host_memory, read_text
from ..utilities.units import format_bytes
from .accelerator import Accelerator, DeviceLike
from .common.arguments import SearchOptions, request_for
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BFLOAT16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.
_POLL_SECONDS = 0.25


class CPUAccelerator(Accelerator):
    """The host's processors, which any number of jobs and ranks may share."""

    device_type = "cpu"

    @classmethod
    def unavailable_reason(cls) -> None:
        return None

    @classmethod
    def auto_device_count(cls) -> int:
        return 1

    @classmethod
    def parse_devices(cls, devices: Any) -> int:
        """Return a number of processes, as Lightning does. Indices are counted."""
        selection = parse_selection(devices)
        return abs(selection) if isinstance(selection, int) else len(selection)

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        return [torch.device("cpu")] * cls.parse_devices(devices)

    def find_usable_devices(self, num_devices: int = -1, **options: Unpack[SearchOptions]) -> list[int]:
        """Return one index for each process. Nothing is claimed, and only `min_free` can stand in the way."""
        request = request_for(num_devices, options)
        if request.size and request.models:
            raise ValueError(f"The CPU is no {' or '.join(map(repr, request.models))}. Leave model out.")
        shortage = _await_memory(request) if request.size and request.memory_needs else None
        if shortage and request.size != ALL:
            raise shortage
        return [] if shortage else list(range(request.fewest))

    def local_device(self) -> torch.device:
        return self.device()

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        self.device(device)
        model = re.search(r"^model name\s*: (.+)", read_text("/proc/cpuinfo"), re.MULTILINE)
        return DeviceProperties(
            name=model[1] if model else platform.processor() or platform.machine(),
            total_memory=host_memory().total,
            supports_float64=True,
            supports_bfloat16=True,
            supports_pinned_memory=False,
            integrated=False,
            supports_fused_optimizer=True,
        )

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        """Return the host's figures. torch keeps no account of its CPU tensors."""
        self.device(device)
        total, available = host_memory()
        return DeviceMemory(total=total, free=available)

    def synchronize(self, device: DeviceLike = None) -> None:
        if device is not None:
            self.device(device)

    def fastest_dtype(self) -> torch.dtype:
        return torch.bfloat16 if _has_native_bfloat16() else torch.float32

    def current_index(self) -> int:
        return 0

    def make_device(self, index: int) -> torch.device:
        return torch.device("cpu")


def _await_memory(request: Request) -> DevicesUnavailableError | None:
    """Wait until the host has `min_free`, or return why it has not."""
    give_up = time.monotonic() + request.timeout
    while True:
        total, free = host_memory()
        if total is None or free is None:
            reason, could_fit = "its free memory is unknown, so min_free cannot be checked", False
            break
        if free >= (needed := request.min_free.of(total) or 0):
            return None
        reason, could_fit = f"{format_bytes(free)} free, and {request.min_free} is needed", needed <= total
        if not could_fit or time.monotonic() >= give_up:
            break
        time.sleep(_POLL_SECONDS)
    error = DevicesUnavailableError if could_fit else ImpossibleRequestError
    remedy = "wait with timeout=" if could_fit else "leave it out"
    return error(f"The CPU is not usable: {reason}. Lower min_free, or {remedy}.", {0: reason})


@functools.cache
def _has_native_bfloat16() -> bool:
    """Only oneDNN uses the instructions. It also runs on plain AVX-512, where it emulates them."""
    if hasattr(torch.cpu, "get_capabilities"):
        features = {name for name, is_present in torch.cpu.get_capabilities().items() if is_present}
    else:
        features = set(read_text("/proc/cpuinfo").split())
    has_onednn = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(features & _BFLOAT16_INSTRUCTIONS and has_onednn)
