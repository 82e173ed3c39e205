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
    from .accelerators.accelerator import Accelerator as Accelerator
    from .accelerators.common.descriptions import DeviceMemory as DeviceMemory
    from .accelerators.common.descriptions import DeviceProperties as DeviceProperties
    from .accelerators.cpu import CPUAccelerator as CPUAccelerator
    from .accelerators.cuda import CUDAAccelerator as CUDAAccelerator
    from .accelerators.directml import DirectMLAccelerator as DirectMLAccelerator
    from .accelerators.lightning import Fabric as Fabric
    from .accelerators.lightning import Trainer as Trainer
    from .accelerators.mps import MPSAccelerator as MPSAccelerator
    from .accelerators.native import NativeAccelerator as NativeAccelerator
    from .accelerators.redirect import redirect_cuda as redirect_cuda
    from .accelerators.registry import AcceleratorRegistry as AcceleratorRegistry
    from .accelerators.registry import get_accelerator as get_accelerator
    from .accelerators.training.world import World as World
    from .accelerators.xla import XLAAccelerator as XLAAccelerator
    from .accelerators.xpu import XPUAccelerator as XPUAccelerator
    from .api import list_devices as list_devices
    from .api import reserve_devices as reserve_devices
    from .executor import DevicePoolExecutor as DevicePoolExecutor
    from .utilities import AcceleratorUnavailableError as AcceleratorUnavailableError
    from .utilities import DeviceInfo as DeviceInfo
    from .utilities import DevicesUnavailableError as DevicesUnavailableError
    from .utilities import ImpossibleRequestError as ImpossibleRequestError
    from .utilities import Problem as Problem
    from .utilities import Reservation as Reservation
    from .utilities import cuda_environ as cuda_environ
    from .utilities import find_usable_cuda_devices as find_usable_cuda_devices
    from .utilities import fork_safe_cuda_checks as fork_safe_cuda_checks
    from .utilities import is_cuda_available as is_cuda_available
    from .utilities import list_cuda_devices as list_cuda_devices
    from .utilities import num_cuda_devices as num_cuda_devices
    from .utilities import release_devices as release_devices
    from .utilities import reserve_cuda_devices as reserve_cuda_devices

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
