"""Find, list and reserve GPUs. Nothing here imports torch or starts the driver in the caller."""

from typing import TYPE_CHECKING

from .lazy import exporter

if TYPE_CHECKING:
    from .api import (
        cuda_environ,
        find_usable_cuda_devices,
        is_cuda_available,
        list_cuda_devices,
        num_cuda_devices,
        reserve_cuda_devices,
    )
    from .exceptions import AcceleratorUnavailableError, DevicesUnavailableError
    from .fork_safety import fork_safe_cuda_checks
    from .search.listing import DeviceInfo
    from .search.reservation import Reservation
else:
    __getattr__ = exporter(
        __name__,
        {
            "AcceleratorUnavailableError": ".exceptions",
            "DeviceInfo": ".search.listing",
            "DevicesUnavailableError": ".exceptions",
            "Reservation": ".search.reservation",
            "cuda_environ": ".api",
            "find_usable_cuda_devices": ".api",
            "fork_safe_cuda_checks": ".fork_safety",
            "is_cuda_available": ".api",
            "list_cuda_devices": ".api",
            "num_cuda_devices": ".api",
            "reserve_cuda_devices": ".api",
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
