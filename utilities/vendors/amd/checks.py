"""The doctor's checks of HIP, the masks and the order of the GPUs."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...system.children import Children
from ...system.host import torch_build
from ...units import plural
from ..device import Inventory, ProblemKind
from ..findings import ABSENT, FAULT, NOTE, OK, Finding
from . import kfd
from .masks import (
    CUDA_MASK,
    HIP_MASK,
    NO_DEVICE,
    ROCR_MASK,
    hip_mask_name,
    is_meant_for_nvidia,
    read_hip_mask,
    read_rocr_mask,
)
from .runtime import ask_hip


def check(inventory: Inventory) -> Iterator[Finding]:
    problem = inventory.problem
    if problem is None:
        yield _check_hip()
        yield from _check_masks()
        yield from _check_order(inventory)
    elif problem.kind is ProblemKind.MASKED:
        yield Finding("mask", NOTE if is_meant_for_nvidia() else FAULT, problem.text)
    else:
        yield Finding("driver", FAULT if problem.is_fault else ABSENT, problem.text)


def _check_hip() -> Finding:
    with Children() as children:
        answer = ask_hip(children)
    if answer.get("absent") and not torch_build().hip:
        remedy = "Install ROCm or a ROCm build of torch, or set ROCM_PATH"
        return Finding("driver", NOTE, f"HIP was not found, so AMD's GPUs are read but not probed. {remedy}.")
    if not answer.get("devices"):
        cause = answer.get("error", "it finds no device")
        remedy = f"See what rocminfo says. {ROCR_MASK} can hide a GPU that is at fault"
        return Finding("driver", FAULT, f"HIP cannot start under the current masks ({cause}). {remedy}.")
    major, minor = answer["version"] // 10_000_000, answer["version"] // 100_000 % 100
    return Finding("driver", OK, f"HIP {major}.{minor} shows {plural(len(answer['devices']), 'AMD GPU')}.")


def _check_masks() -> Iterator[Finding]:
    if is_meant_for_nvidia():
        return
    unique_ids = [node.unique_id for node in kfd.usable_nodes(kfd.read_nodes())]
    for name, read in ((ROCR_MASK, read_rocr_mask), (hip_mask_name(), read_hip_mask)):
        indices, flaw = read(os.environ.get(name), unique_ids)
        if unique_ids and flaw and not flaw.startswith(repr(NO_DEVICE)):
            cause = f"{name}={os.environ[name]!r:.80}: {flaw}, so ROCm ignores it and what follows"
            yield Finding("mask", FAULT, f"{cause}. Give indices between commas, without blanks, as in 0,1.")
        unique_ids = [unique_ids[index] for index in indices]
    if HIP_MASK in os.environ and os.environ.get(CUDA_MASK, os.environ[HIP_MASK]) != os.environ[HIP_MASK]:
        cause = f"{CUDA_MASK} has no effect on AMD's GPUs while {HIP_MASK} is set, and the two differ"
        yield Finding("mask", NOTE, f"{cause}. Give both the same value, or unset {HIP_MASK}.")


def _check_order(inventory: Inventory) -> Iterator[Finding]:
    visible = [device for device in inventory.visible if device.number is not None]
    has_mask = ROCR_MASK in os.environ or hip_mask_name() in os.environ
    moved = [device for device in visible if device.number != device.ordinal]
    if moved and not has_mask:
        pairs = ", ".join(f"{device.label} is {device.number}" for device in moved[:8])
        remedy = "The masks take HIP's numbers"
        yield Finding(
            "order", NOTE, f"HIP numbers the GPUs otherwise than rocm-smi: {pairs} there. {remedy}."
        )
