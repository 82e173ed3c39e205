"""The GPU of a Mac, through Metal."""

from __future__ import annotations

import functools
import platform
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..utilities.exceptions import AcceleratorUnavailableError, warn
from ..utilities.system.host import torch_build
from .accelerator import Device
from .descriptions import DeviceMemory, DeviceProperties
from .lazy_torch import torch
from .native import NativeAccelerator

_BAD_FORK = "This process was forked after its parent had used MPS. Use the 'spawn' start method."


class MPSAccelerator(NativeAccelerator):
    device_type = "mps"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if platform.system() != "Darwin":
            return "MPS runs only on macOS. Choose another accelerator on this system."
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
    def _suits_auto(cls) -> bool:
        # On an Intel Mac the GPU is often slower than the CPU.
        if platform.machine() != "arm64" or not cls.is_available():
            return False
        if failure := _allocation_failure():
            warn(
                f"Passing over MPS, which cannot allocate one number here, as on hosted CI Macs ({failure}). "
                "Ask for 'cpu' by name to skip this test."
            )
        return not failure

    def device(self, index: Device = None) -> torch.device:
        if self._module._is_in_bad_fork():  # Metal would hang or crash without a word.
            raise AcceleratorUnavailableError(f"mps is unavailable. {_BAD_FORK}")
        return NativeAccelerator.device(self, index)  # Faster than super(), on a hot path.

    def properties(self, device: Device = None) -> DeviceProperties:
        self.device(device)
        get_name = getattr(torch.backends.mps, "get_name", None)
        return DeviceProperties(
            name=get_name() if get_name else None,
            total_memory=self._optional("recommended_max_memory"),
            supports_float64=False,
            supports_bfloat16=_has_bfloat16(),
            supports_pinned_memory=False,
            integrated=True if platform.machine() == "arm64" else None,
        )

    def synchronize(self, device: Device = None) -> None:
        if device is not None or self._module._is_in_bad_fork():
            self.device(device)
        self._module.synchronize()

    def memory(self, device: Device = None) -> DeviceMemory:
        """Return figures within the working set that Metal advises. torch keeps no peak."""
        total, reserved = self.properties(device).total_memory, torch.mps.driver_allocated_memory()
        return DeviceMemory(
            total=total,
            free=None if total is None else max(total - reserved, 0),
            allocated=torch.mps.current_allocated_memory(),
            reserved=reserved,
            estimated=total is not None,
        )

    def autocast(self, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
        dtype = self._autocast_dtype(dtype)
        if dtype is not torch.float32:
            return torch.autocast("mps", dtype=dtype)
        # torch 2.4 refuses even a disabled autocast for this device.
        return super().autocast(dtype) if _torch_is_at_least("2.5") else nullcontext()

    def _seed_devices(self, seed: int) -> None:
        self.device()
        torch.mps.manual_seed(seed)

    def _in_use(self) -> bool:
        return "torch" in sys.modules and self.is_available()  # torch cannot tell us more.

    def _current_index(self) -> int:
        return 0

    def _set_current_index(self, index: int) -> None:
        """There is one device."""

    def _default_autocast_dtype(self, device: torch.device) -> torch.dtype:
        if not _torch_is_at_least("2.5"):
            warn(f"Running in float32: torch {torch_build().version} has no autocast on MPS. Upgrade torch.")
            return torch.float32
        return torch.bfloat16 if _torch_is_at_least("2.6") and _has_bfloat16() else torch.float16

    def _prepare_autocast(self, dtype: torch.dtype) -> None:
        needed = {torch.float16: "2.5", torch.bfloat16: "2.6"}.get(dtype)
        if needed and not _torch_is_at_least(needed):
            raise ValueError(f"mps cannot autocast to {dtype} before torch {needed}. Upgrade torch.")
        if dtype is torch.bfloat16 and not _has_bfloat16():
            raise ValueError("mps has no bfloat16 before macOS 14. Use torch.float16, or update macOS.")

    def _runs_torch_scaler(self) -> bool:
        return _torch_is_at_least("2.8")


def _torch_is_at_least(version: str) -> bool:
    return _release(torch_build().version or "0.0") >= _release(version)


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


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
