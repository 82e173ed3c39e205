"""One PyTorch training loop for every accelerator, and a race-free way to find a GPU.

Importing it loads no torch and touches no driver.
"""

from typing import TYPE_CHECKING

from .utilities.lazy import exporter

__version__ = "0.2.0"

__all__ = [
    "Accelerator",
    "AcceleratorRegistry",
    "AcceleratorUnavailableError",
    "CPUAccelerator",
    "CUDAAccelerator",
    "DeviceMemory",
    "DevicePoolExecutor",
    "DeviceProperties",
    "DevicesUnavailableError",
    "DirectMLAccelerator",
    "MPSAccelerator",
    "NativeAccelerator",
    "Problem",
    "XPUAccelerator",
    "__version__",
    "find_usable_cuda_devices",
    "get_accelerator",
    "is_cuda_available",
    "list_devices",
    "num_cuda_devices",
    "redirect_cuda",
    "release_devices",
    "reserve_devices",
]

if TYPE_CHECKING:
    from .accelerators import (
        Accelerator,
        AcceleratorRegistry,
        AcceleratorUnavailableError,
        CPUAccelerator,
        CUDAAccelerator,
        DeviceMemory,
        DeviceProperties,
        DevicesUnavailableError,
        DirectMLAccelerator,
        MPSAccelerator,
        NativeAccelerator,
        Problem,
        XPUAccelerator,
        find_usable_cuda_devices,
        get_accelerator,
        is_cuda_available,
        num_cuda_devices,
        redirect_cuda,
    )
    from .executor import DevicePoolExecutor
    from .utilities.api import list_devices, release_devices, reserve_devices
else:
    __getattr__ = exporter(
        __name__,
        {
            **dict.fromkeys(__all__, ".accelerators"),
            **dict.fromkeys(("list_devices", "release_devices", "reserve_devices"), ".utilities.api"),
            "DevicePoolExecutor": ".executor",
        },
    )
