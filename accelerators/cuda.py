"""NVIDIA GPUs, and AMD's under a ROCm build of torch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..utilities.api import find_usable_cuda_devices, is_cuda_available, num_cuda_devices
from ..utilities.exceptions import AcceleratorUnavailableError
from ..utilities.search.scanning import known_inventory, scan
from ..utilities.system.host import host_memory, torch_build
from ..utilities.vendors.base import Scan
from ..utilities.vendors.choice import cuda_vendor
from ..utilities.vendors.device import Condition
from ..utilities.vendors.problem import Problem
from .accelerator import DeviceLike
from .common import cards
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch
from .native import NativeAccelerator

__all__ = ["CUDAAccelerator", "find_usable_cuda_devices", "is_cuda_available", "num_cuda_devices"]

_AMPERE = 8  # The first generation with bfloat16 and TF32.
_VOLTA = 7  # The first that Triton compiles for.


class CUDAAccelerator(NativeAccelerator):
    """NVIDIA's GPUs, and AMD's under a ROCm build of torch. Counting and describing them starts no driver."""

    device_type = "cuda"
    distributed_backend = "gloo" if sys.platform == "win32" else "nccl"
    masks = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    out_of_memory_phrases = ("_STATUS_ALLOC_FAILED", "ALLOCATION_FAILED")  # From cuBLAS, cuDNN and hipBLAS.

    _has_advised_on_precision = False

    @classmethod
    def unavailable_reason(cls) -> str | None:
        inventory = known_inventory(cuda_vendor())
        if not (count := len(inventory.visible)):
            return inventory.problem
        build = torch_build()
        if not (build.cuda or build.hip):
            installed = (
                f"torch {build.version} was built without CUDA" if build.version else "torch is missing"
            )
            return Problem(f"There is a GPU, but {installed}. Install a CUDA build of torch.", broken=True)
        problems = _torch_problems()
        if len(problems) < count:
            return None
        return Problem(" ".join(f"{each}." for each in dict.fromkeys(problems.values())), broken=True)

    @classmethod
    def auto_device_count(cls) -> int:
        return num_cuda_devices()

    def setup_device(self, device: torch.device) -> None:
        self.check_runs(self.device(device).index)
        self._advise_on_precision(device)  # First, because starting CUDA means a new scan.
        super().setup_device(device)

    def teardown(self) -> None:
        if self.in_use():
            torch._C._cuda_clearCublasWorkspaces()  # First, because the workspaces go back to the cache.
        super().teardown()

    @contextmanager
    def use_device(self, device: DeviceLike) -> Iterator[torch.device]:
        target = self.device(device)
        # Unlike set_device, this does not create a context on the device that it returns to.
        with torch.cuda.device(target):
            yield target

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        """Describe a GPU. Before CUDA has started, this does not start it."""
        index = self.device(device).index
        gpu = known_inventory(cuda_vendor(), usage=True).visible[index]
        # A GPU that hung lately has not been read.
        if gpu.is_(Condition.PASSED_OVER) and gpu.reading.capacity is None:
            gpu = scan(cuda_vendor(), Scan(), retried=None).visible[index]
        if torch_build().hip:
            has_bfloat16: bool | None = cards.trains_in("bfloat16", gpu.architecture or _gfx(gpu.capability))
        else:
            has_bfloat16 = gpu.capability and gpu.capability[0] >= _AMPERE
        return DeviceProperties(
            name=gpu.name,
            total_memory=gpu.reading.capacity,
            supports_float64=True,
            supports_bfloat16=has_bfloat16,
            supports_pinned_memory=True,
            integrated=gpu.reading.unified,
            capability=gpu.capability,
            supports_fused_optimizer=True,
        )

    def fastest_dtype(self) -> torch.dtype:
        is_fit = cards.trains_in("float16", self.properties().name)
        return super().fastest_dtype() if is_fit else torch.float32

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        # Some versions of mem_get_info leave a context on the current device as well.
        with self.use_device(device) as target:
            figures = super().memory(target)
        available = host_memory().available if self.properties(target).integrated else None
        if available is None or figures.total is None:
            return figures
        # CUDA counts the page cache as used, though the kernel would give it up.
        return replace(figures, free=min(available, figures.total), estimated=True)

    def in_use(self, index: int | None = None) -> bool:
        is_initialized = "torch" in sys.modules and torch.cuda.is_initialized()
        return is_initialized and (index is None or torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined,unused-ignore]

    def current_device(self) -> torch.device:
        return self.device(_torchs_index())

    def current_index(self) -> int:
        """torch starts on device 0 even if it cannot run there. The default is then the first that works."""
        index, known = _torchs_index(), self._known()
        if "replacements" not in known:
            problems = _torch_problems()
            runnable = [each for each in range(num_cuda_devices()) if each not in problems]
            known["replacements"] = dict.fromkeys(problems, runnable[0]) if runnable else {}
        return int(known["replacements"].get(index, index))

    def compile_problem(self, backend: object = "inductor") -> str | None:
        if backend == "inductor" and not torch_build().hip:
            gpu = self.properties()
            if gpu.capability and gpu.capability[0] < _VOLTA:
                return f"The {gpu.name} is too old for Triton. Use one of compute capability {_VOLTA}.0+."
        return super().compile_problem(backend)

    def check_runs(self, index: int) -> None:
        super().check_runs(index)
        if problem := _torch_problems().get(index):
            raise AcceleratorUnavailableError(f"cuda:{index} is unavailable. {problem}.")

    def _advise_on_precision(self, device: torch.device) -> None:
        if CUDAAccelerator._has_advised_on_precision or torch_build().hip:
            return
        properties = self.properties(device)
        if not properties.supports_bfloat16 or not _matmul_is_at_default_precision():
            return
        from .common.rank_zero import inform_on_rank_zero

        CUDAAccelerator._has_advised_on_precision = True
        inform_on_rank_zero(
            f"{device} ({properties.name}) has Tensor Cores, which float32 matrix products do not use by "
            "default. torch.set_float32_matmul_precision('high') trades some precision for speed."
        )


def _torch_problems() -> dict[int, str]:
    """Say, by index, why the installed torch cannot run on some of the visible GPUs."""
    vendor = cuda_vendor()
    visible = vendor.with_torch_problems(known_inventory(vendor)).visible
    return {index: gpu.torch_problem for index, gpu in enumerate(visible) if gpu.torch_problem}


def _gfx(capability: tuple[int, int] | None) -> str | None:
    """On Windows, only the family of an AMD card's instruction set is known."""
    return capability and "gfx{}{}0".format(*capability)


def _torchs_index() -> int:
    return torch._C._cuda_getDevice() if torch.cuda.is_initialized() else 0


def _matmul_is_at_default_precision() -> bool:
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # The user has set it through torch's newer, per-backend switches.
        return False
