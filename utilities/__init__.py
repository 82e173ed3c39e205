"""Find, list and reserve GPUs. Nothing here imports torch or starts the driver in the caller."""

from typing import TYPE_CHECKING

from .lazy import exporter

if TYPE_CHECKING:
    from .counting import is_cuda_available, num_cuda_devices
    from .exceptions import AcceleratorUnavailableError, DevicesUnavailableError
    from .fork_safety import fork_safe_cuda_checks
    from .listing import DeviceInfo, list_cuda_devices
    from .reservation import Reservation, reserve_cuda_devices
    from .usable import cuda_environ, find_usable_cuda_devices
else:
    __getattr__ = exporter(
        __name__,
        {
            "AcceleratorUnavailableError": ".exceptions",
            "DeviceInfo": ".listing",
            "DevicesUnavailableError": ".exceptions",
            "Reservation": ".reservation",
            "cuda_environ": ".usable",
            "find_usable_cuda_devices": ".usable",
            "fork_safe_cuda_checks": ".fork_safety",
            "is_cuda_available": ".counting",
            "list_cuda_devices": ".listing",
            "num_cuda_devices": ".counting",
            "reserve_cuda_devices": ".reservation",
        },
    )

__all__ = [
    "AcceleratorUnavailableError",
    "DeviceInfo",
    "DevicesUnavailableError",
    "Reservation",
    "cuda_environ",
    "find_usable_cuda_devices",
    "fork_safe_cuda_checks",
    "is_cuda_available",
    "list_cuda_devices",
    "num_cuda_devices",
    "reserve_cuda_devices",
]
