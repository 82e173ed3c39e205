"""A TPU, or any other device of XLA's, through torch_xla."""

from __future__ import annotations

import glob
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

from ..utilities.system.host import read_text
from ..utilities.vendors.problem import Problem
from .accelerator import Accelerator, DeviceLike
from .common.descriptions import DeviceMemory, DeviceProperties
from .common.lazy_torch import torch
from .training.precision import Context

_RUNTIME = "PJRT_DEVICE"
_PCI_DEVICES = "/sys/bus/pci/devices"
# Google's id, and those by which torch_xla knows its TPUs. Its network cards have others.
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")

_Value = TypeVar("_Value")


class XLAAccelerator(Accelerator):
    """A TPU, or the device that `PJRT_DEVICE` names, for one process.

    XLA is lazy: it records operations, and runs them at `finish_step`. Its runtime takes all the chips of a
    host for the process that starts it, so they count as one device.
    """

    device_type = "xla"
    out_of_memory_phrases = ("RESOURCE_EXHAUSTED",)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if not _runtime():
            return f"There is no TPU. To run XLA on another device, set {_RUNTIME}, as in {_RUNTIME}=CPU."
        if not find_spec("torch_xla"):
            missing = "torch_xla is not installed. Run: pip install 'torch_xla[tpu]'"
            return Problem(missing, broken=_uses_tpu())
        return None

    @classmethod
    def auto_device_count(cls) -> int:
        return int(cls.is_available())

    @classmethod
    def suits_auto(cls) -> bool:
        return super().suits_auto() and _uses_tpu()

    def make_device(self, index: int) -> torch.device:
        device = super().make_device(index)
        os.environ[_RUNTIME] = _runtime()  # Without its TPU library, torch_xla would go on with the CPU.
        # This starts the runtime. Autograd has no thread for a device that comes after the first backward().
        import_module("torch_xla").device()
        return device

    def in_use(self, index: int | None = None) -> bool:
        return "torch_xla" in sys.modules

    def finish_step(self) -> None:
        if self.in_use():
            # A step would also start a new stream of random numbers, so that saving would change a run.
            state = self.get_rng_state()
            import_module("torch_xla").sync()
            self.set_rng_state(state)

    def synchronize(self, device: DeviceLike = None) -> None:
        xla_model = self._xla_model(device)
        self.finish_step()
        xla_model.wait_device_ops()

    def properties(self, device: DeviceLike = None) -> DeviceProperties:
        return DeviceProperties(
            name=self._xla_model(device).xla_device_kind(self.device(device)),
            total_memory=self.memory(device).total,
            supports_bfloat16=True,
            supports_fused_optimizer=False,
        )

    def memory(self, device: DeviceLike = None) -> DeviceMemory:
        xla_model = self._xla_model(device)
        try:
            figures = xla_model.get_memory_info(self.device(device))
        except RuntimeError:  # The CPU's runtime keeps none.
            return DeviceMemory()
        total, used = figures["bytes_limit"], figures["bytes_used"]
        return DeviceMemory(total=total, free=total - used, allocated=used)

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)
        self._xla_model().set_rng_state(int(seed) % 2**64)

    def get_rng_state(self, device: DeviceLike = None) -> torch.Tensor:
        seed = self._xla_model(device).get_rng_state()
        return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")

    def set_rng_state(self, state: torch.Tensor, device: DeviceLike = None) -> None:
        self._xla_model(device).set_rng_state(int.from_bytes(bytes(state.tolist()), "little"))

    def inference_mode(self) -> Context:
        return torch.no_grad()  # Under the real thing, a slice fails on a version counter.

    def compile(self, model: _Value, **options: Any) -> _Value:
        return super().compile(model, **{"backend": "openxla", **options})

    def compile_problem(self, backend: object = "inductor") -> str | None:
        self.device()  # Importing torch_xla registers its compiler.
        if backend == "inductor":
            return "Inductor generates no code for XLA. Leave out backend=, or give 'openxla'."
        return super().compile_problem(backend)

    def _xla_model(self, device: DeviceLike = None) -> Any:
        self.device(device)
        return import_module("torch_xla.core.xla_model")


def _runtime() -> str:
    return os.environ.get(_RUNTIME, "").strip().upper() or ("TPU" if _has_tpu() else "")


def _uses_tpu() -> bool:
    return _runtime() == "TPU" and _has_tpu()


def _has_tpu() -> bool:
    """Ask the PCI bus, since importing torch_xla takes seconds and may ask the cloud's metadata server."""
    return any(
        read_text(f"{folder}/vendor").strip() == _GOOGLE and read_text(f"{folder}/device").strip() in _TPUS
        for folder in glob.glob(f"{_PCI_DEVICES}/*")
    )
