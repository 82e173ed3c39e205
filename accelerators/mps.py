"""The GPU of a Mac, through Metal."""

from __future__ import annotations

import functools
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..utilities.exceptions import AcceleratorUnavailableError, warn, warn_once
from ..utilities.system.host import torch_build
from ..utilities.units import parse_version
from .accelerator import DeviceLike
from .common import cards
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch
from .native import NativeAccelerator
from .training.precision import Context, Precision

_BAD_FORK = "This process was forked after its parent had used MPS. Use the 'spawn' start method."


class MPSAccelerator(NativeAccelerator):
    """The GPU of a Mac. It has no float64, and cannot be used in a process that was forked after its use."""

    device_type = "mps"
    out_of_memory_phrases = ("Invalid buffer size",)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if platform.system() != "Darwin":
            return "MPS runs only on macOS. Choose another accelerator on this system."
        if "torch" not in sys.modules:  # It reads this as it loads. Without it, a missing kernel is an error.
            os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
        if not torch_build().version:
            return "torch is missing. Run: pip install torch"
        if torch.mps._is_in_bad_fork():
            return _BAD_FORK
        if torch.backends.mps.is_available():
            return None
        if _is_under_rosetta():
            return "This Python is built for Intel and runs under Rosetta. Install an arm64 Python."
        if not torch.backends.mps.is_built():
            return f"torch {torch_build().version} was built without MPS. Install an MPS build of torch."
        return f"torch finds no Metal GPU, or macOS {platform.mac_ver()[0]} is too old for it. Update macOS."

    @classmethod
    def auto_device_count(cls) -> int:
        return int(cls.is_available())

    @classmethod
    def suits_auto(cls) -> bool:
        # On an Intel Mac the GPU is often slower than the CPU.
        if not (super().suits_auto() and platform.machine() == "arm64" and cls.is_available()):
            return False
        if failure := _allocation_failure():
            warn(
                f"Passing over MPS, which cannot allocate one number here, as on hosted CI Macs ({failure}). "
                "Ask for 'cpu' by name to skip this test."
            )
        return not failure

    def device(self, index: DeviceLike = None) -> torch.device:
        if torch.mps._is_in_bad_fork():  # Metal would hang or crash without a word.
            raise AcceleratorUnavailableError(f"mps is unavailable. {_BAD_FORK}")
        return NativeAccelerator.device(self, index)  # Faster than super(), on a hot path.

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        self.device(device)
        name = getattr(torch.backends.mps, "get_name", lambda: None)()  # From torch 2.9.
        is_native = None if name is None else cards.trains_in("bfloat16", name)
        return DeviceProperties(
            name=name,
            total_memory=self._ask("recommended_max_memory"),
            supports_float64=False,
            supports_bfloat16=_has_bfloat16() and is_native,
            supports_pinned_memory=False,
            integrated=True if platform.machine() == "arm64" else None,
            # Before that, the kernel applies a step that torch's own scaler wants skipped.
            supports_fused_optimizer=_torch_is_at_least("2.13"),
        )

    def synchronize(self, device: DeviceLike = None) -> None:
        self.device(device)
        self._module.synchronize()

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        """Return figures within the working set that Metal advises."""
        total, reserved = self.properties(device).total_memory, torch.mps.driver_allocated_memory()
        return DeviceMemory(
            total=total,
            free=None if total is None else max(total - reserved, 0),
            allocated=torch.mps.current_allocated_memory(),
            reserved=reserved,
            peak=self._ask("max_memory_allocated", 0),
            estimated=total is not None,
        )

    def manual_seed(self, seed: int) -> None:
        self.device()  # Raises in a bad fork.
        super().manual_seed(seed)

    def fastest_dtype(self) -> torch.dtype:
        if _torch_is_at_least("2.5"):
            return super().fastest_dtype()
        warn_once(f"Running in float32: torch {torch_build().version} has no autocast on MPS. Upgrade torch.")
        return torch.float32

    def autocast_dtype(self, dtype: Precision = None) -> torch.dtype:
        chosen = super().autocast_dtype(dtype)
        needed = {torch.float16: "2.5", torch.bfloat16: "2.6"}.get(chosen)
        if needed and not _torch_is_at_least(needed):
            raise ValueError(f"mps cannot autocast to {chosen} before torch {needed}. Upgrade torch.")
        if chosen is torch.bfloat16 and not _has_bfloat16():
            raise ValueError("mps has no bfloat16 before macOS 14. Use torch.float16, or update macOS.")
        return chosen

    def autocast(self, dtype: Precision = None) -> Context:
        if _torch_is_at_least("2.5"):
            return super().autocast(dtype)
        self.autocast_dtype(dtype)
        return _no_casting()  # torch 2.4 refuses even a disabled autocast for this device.

    def in_use(self, index: int | None = None) -> bool:
        return "torch" in sys.modules and self.is_available()  # torch cannot tell us more.

    def current_index(self) -> int:
        return 0

    def set_current_index(self, index: int) -> None:
        """There is one device."""

    def stored_dtype(self, dtype: torch.dtype, device: DeviceLike = None) -> torch.dtype:
        if dtype is torch.bfloat16 and not _has_bfloat16():
            return torch.float32
        return super().stored_dtype(dtype, device)

    def runs_torch_scaler(self) -> bool:
        return _torch_is_at_least("2.13")  # It runs from 2.8, but wrongly with a fused optimizer.

    def compile_problem(self, backend: object = "inductor") -> str | None:
        if backend == "inductor" and not _torch_is_at_least("2.8"):
            return "Inductor generates code for Metal only from torch 2.8. Upgrade torch."
        return super().compile_problem(backend)


@contextmanager
def _no_casting() -> Iterator[None]:
    yield


def _torch_is_at_least(version: str) -> bool:
    return parse_version(torch_build().version) >= parse_version(version)


def _has_bfloat16() -> bool:
    return bool(torch.backends.mps.is_macos_or_newer(14, 0))


def _is_under_rosetta() -> bool:
    # The kernel's own description is not translated.
    return platform.machine() == "x86_64" and "ARM64" in platform.version()


@functools.cache
def _allocation_failure() -> str | None:
    try:
        torch.ones(1, device="mps").cpu()
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None
