"""The CPU, where a count of devices is a count of processes."""

from __future__ import annotations

import functools
import platform
import re
from typing import TYPE_CHECKING, Any

from ..utilities.device_parser import MAX_DEVICES, parse_count, parse_selection
from ..utilities.system.host import host_memory, read_text
from . import torch_internals
from .accelerator import Accelerator, Device
from .amp.dtypes import Precision, named_dtype
from .descriptions import DeviceMemory, DeviceProperties
from .lazy_torch import torch
from .once import warn_once
from .search import find_by_free_memory

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import SearchOptions

_BFLOAT16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.


class CPUAccelerator(Accelerator):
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
        processes = min(max(parse_count(num_devices), 1), MAX_DEVICES)
        return find_by_free_memory(self, list(range(processes)), num_devices, **options)

    def local_device(self) -> torch.device:
        return self.device()

    def properties(self, device: Device = None) -> DeviceProperties:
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

    def memory(self, device: Device = None) -> DeviceMemory:
        """Return the host's figures. torch keeps no account of its CPU tensors."""
        self.device(device)
        total, available = host_memory()
        return DeviceMemory(total=total, free=available)

    def synchronize(self, device: Device = None) -> None:
        if device is not None:
            self.device(device)

    def autocast_dtype(self, dtype: Precision = None) -> torch.dtype:
        if named := named_dtype(dtype):
            return super().autocast_dtype(named)
        if _has_native_bfloat16():
            return torch.bfloat16
        if dtype is not None:
            return torch.float32
        warn_once(
            "This CPU only emulates bfloat16, so float32 is faster. Pass 'fastest' to autocast and "
            "grad_scaler to use it here, or torch.bfloat16 to keep bfloat16."
        )
        return torch.bfloat16

    def current_index(self) -> int:
        return 0

    def make_device(self, index: int) -> torch.device:
        return torch.device("cpu")

    def compile_problem(self, backend: object = "inductor") -> str | None:
        from .compiling import problem_with_cpp

        return super().compile_problem(backend) or (problem_with_cpp() if backend == "inductor" else None)


@functools.cache
def _has_native_bfloat16() -> bool:
    """Only oneDNN uses the instructions. It also runs on plain AVX-512, where it emulates them."""
    if hasattr(torch.cpu, "get_capabilities"):
        features = {name for name, is_present in torch.cpu.get_capabilities().items() if is_present}
    else:
        features = set(read_text("/proc/cpuinfo").split())
    return bool(features & _BFLOAT16_INSTRUCTIONS) and torch_internals.onednn_computes_bfloat16()
