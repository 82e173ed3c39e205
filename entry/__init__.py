"""One PyTorch training loop for every accelerator, and a race-free way to find a GPU.

Importing it loads no torch and touches no driver.
"""

import os
import sys
from typing import TYPE_CHECKING

from .utilities.lazy import EXPORTS, export

__version__ = "0.3.0"

if sys.platform == "darwin":  # An operation that MPS lacks then runs on the CPU. torch reads it as it loads.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

# Type checkers cannot read the table below. A test holds that the two agree.
if TYPE_CHECKING:
    from .accelerators import *  # noqa: F403
    from .api import list_devices as list_devices
    from .api import reserve_devices as reserve_devices
    from .executor import DevicePoolExecutor as DevicePoolExecutor

# `anydevice.accelerators` and `anydevice.utilities` export those of these that lie in or below them.
EXPORTS.update(
    {
        ".accelerators.accelerator": "Accelerator",
        ".accelerators.common.descriptions": "DeviceMemory DeviceProperties",
        ".accelerators.cpu": "CPUAccelerator",
        ".accelerators.cuda": "CUDAAccelerator",
        ".accelerators.directml": "DirectMLAccelerator",
        ".accelerators.lightning": "Fabric Trainer",
        ".accelerators.mps": "MPSAccelerator",
        ".accelerators.native": "NativeAccelerator",
        ".accelerators.redirect": "redirect_cuda",
        ".accelerators.registry": "AcceleratorRegistry get_accelerator",
        ".accelerators.training.world": "World",
        ".accelerators.xla": "XLAAccelerator",
        ".accelerators.xpu": "XPUAccelerator",
        ".api": "list_devices reserve_devices",
        ".executor": "DevicePoolExecutor",
        ".utilities.api": "cuda_environ find_usable_cuda_devices is_cuda_available list_cuda_devices "
        "num_cuda_devices release_devices reserve_cuda_devices",
        ".utilities.exceptions": "AcceleratorUnavailableError DevicesUnavailableError ImpossibleRequestError",
        ".utilities.fork_safety": "fork_safe_cuda_checks",
        ".utilities.search.listing": "DeviceInfo",
        ".utilities.search.reservation": "Reservation",
        ".utilities.vendors.problem": "Problem",
    }
)
export(__name__, optional=("Fabric", "Trainer"))
