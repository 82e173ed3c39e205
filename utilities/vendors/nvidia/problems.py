"""Why no GPU is visible, in words. Where a flag comes with them, it says that this is a fault."""

from __future__ import annotations

import os

from ...system.children import Message
from .masks import MASK, NO_DEVICE, ROCM_MASKS


def is_mistyped(mask: str) -> bool:
    return mask.strip() not in ("", NO_DEVICE, "NoDevFiles")


def mask_problem(mask: str, flaw: str | None) -> str:
    cause = f": {flaw}" if flaw and is_mistyped(mask) else ""
    return f"{MASK}={mask!r:.80} hides every GPU{cause}. Unset it, or give indices or UUIDs, as in 0,1."


def broken_driver(cause: str) -> str:
    if "mismatch" in cause.lower():
        remedy = "Its libraries and its kernel module differ in version: reboot, or reload the module."
    elif "not loaded" in cause.lower():
        remedy = "Load the kernel module (modprobe nvidia), or reinstall the driver."
    else:
        remedy = "See what nvidia-smi and dmesg say; a GPU may need a reset."
    return f"The NVIDIA driver is installed but does not work ({cause}). {remedy}"


def driver_problem(nvml: Message, cuda: Message) -> tuple[str, bool]:
    mask = os.environ.get(MASK)
    if "error" in nvml and not (nvml.get("absent") or nvml.get("raised")):
        return broken_driver(nvml["error"]), True
    if cuda.get("absent"):
        return "No NVIDIA driver is installed. Install it, or start the container with its GPUs.", False
    if "error" in cuda:
        return broken_driver(cuda["error"]), True
    if mask is not None and "error" in nvml:
        return mask_problem(mask, None), is_mistyped(mask)
    return "The NVIDIA driver works but finds no GPU. Check that this machine or job was given one.", False


def rocm_problem(answer: Message) -> tuple[str, bool]:
    masks = ", ".join(f"{name}={os.environ[name]!r:.60}" for name in ROCM_MASKS if name in os.environ)
    if "devices" not in answer:
        return f"ROCm does not work ({answer['error']}). See what rocminfo says.", True
    if masks:
        return (
            f"ROCm shows no GPU under {masks}. ROCR's mask applies first; the others index what is left.",
            False,
        )
    return "This torch is a ROCm build, and it finds no AMD GPU. See what rocminfo says.", False
