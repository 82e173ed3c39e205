"""The CPU, where a count of devices is a count of processes."""

from __future__ import annotations

import platform
import re
from typing import Any

from ..utilities.device_parser import MAX_DEVICES, parse_count, parse_selection
from ..utilities.system.host import host_memory, read_text
from .accelerator import Accelerator, Device
from .descriptions import DeviceMemory, DeviceProperties
from .lazy_torch import torch
from .search import find_by_free_memory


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

    def find_usable_devices(self, num_devices: int = -1, **options: Any) -> list[int]:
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
        )

    def memory(self, device: Device = None) -> DeviceMemory:
        """Return the host's figures. torch keeps no account of its CPU tensors."""
        self.device(device)
        total, available = host_memory()
        return DeviceMemory(total=total, free=available)

    def synchronize(self, device: Device = None) -> None:
        if device is not None:
            self.device(device)

    def _current_index(self) -> int:
        return 0

    def _new_device(self, index: int) -> torch.device:
        return torch.device("cpu")
