"""Why no GPU is visible, or fewer than there are."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...system.children import Message
from ..device import Device, Problem, ProblemKind
from .masks import MASK, NO_DEVICE, MaskReading

MIG_HIDES_DEVICES = "MIG is the cause: a process that sees one MIG instance may see no other device."


def none_shown(devices: Sequence[Device], reading: MaskReading, cuda: Message) -> Problem:
    """Explain why CUDA shows none of the GPUs that NVML knows."""
    mask = os.environ.get(MASK)
    if mask is not None and not reading.devices and not cuda.get("hung"):
        return _masked(mask, reading.flaw)
    if "error" in cuda:
        return _broken_driver(cuda)
    causes = "; ".join(f"{device.label}: {_why_not_shown(device)}" for device in devices)
    under = "" if mask is None else f" under {MASK}={mask!r:.80}"
    text = f"CUDA shows none of the GPUs{under} ({causes}). `anydevice doctor` says more."
    return Problem(ProblemKind.BROKEN, text)


def _why_not_shown(device: Device) -> str:
    return device.fault or ("in MIG mode without instances" if device.divided else "not listed")


def without_nvml(nvml: Message, cuda: Message) -> Problem:
    """Explain why neither NVML nor CUDA shows a GPU."""
    mask = os.environ.get(MASK)
    if "error" in nvml and not (nvml.get("absent") or nvml.get("raised")):
        return _broken_driver(nvml)
    if cuda.get("absent"):
        text = "No NVIDIA driver is installed. Install it, or start the container with its GPUs."
        return Problem(ProblemKind.ABSENT, text)
    if "error" in cuda:
        return _broken_driver(cuda)
    if mask is not None and "error" in nvml:
        return _masked(mask, None)
    text = "The NVIDIA driver works but finds no GPU. Check that this machine or job was given one."
    return Problem(ProblemKind.ABSENT, text)


def outdated_pynvml(cause: str) -> str:
    return (
        f"NVML could not be read ({cause}), so load and processes are unknown. "
        "Uninstall any old pynvml or nvidia-ml-py3, and reinstall nvidia-ml-py."
    )


def _masked(mask: str, flaw: str | None) -> Problem:
    mistyped = mask.strip() not in ("", NO_DEVICE, "NoDevFiles")
    cause = f": {flaw}" if flaw and mistyped else ""
    text = f"{MASK}={mask!r:.80} hides every GPU{cause}. Unset it, or give indices or UUIDs, as in 0,1."
    return Problem(ProblemKind.MASKED, text, mistyped=mistyped)


def _broken_driver(answer: Message) -> Problem:
    remedy = "See what nvidia-smi and dmesg say; a GPU may need a reset."
    if answer.get("mismatch"):
        remedy = "Its libraries and its kernel module differ in version: reboot, or reload the module."
    elif answer.get("not_loaded"):
        remedy = "Load the kernel module (modprobe nvidia), or reinstall the driver."
    text = f"The NVIDIA driver is installed but does not work ({answer['error']}). {remedy}"
    return Problem(ProblemKind.BROKEN, text)
