"""The doctor's checks of the driver, the mask and each GPU."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..accelerators.cuda import CUDAAccelerator
from ..utilities.policy.request import Request
from ..utilities.search import holdings
from ..utilities.search.attempt import Grant
from ..utilities.search.counting import fresh_inventory
from ..utilities.search.listing import describe_devices
from ..utilities.search.waiting import acquire
from ..utilities.system import locks
from ..utilities.system.children import ask
from ..utilities.system.host import torch_build
from ..utilities.units import plural
from ..utilities.vendors.nvidia.inventory import Inventory
from ..utilities.vendors.nvidia.masks import MASK, NO_DEVICE, ORDER, read_mask
from .findings import ABSENT, FAULT, NOTE, OK, Finding


class Examination(NamedTuple):
    findings: list[Finding]
    has_gpus: bool
    ordinals: list[int]  # One GPU of each model, on which torch may be tried.


@contextmanager
def examine_nvidia() -> Iterator[Examination]:
    """The GPUs to try stay claimed inside the block, so that the trial disturbs no job."""
    inventory = fresh_inventory(hidden_too=True)
    grant = None
    try:
        if inventory.visible:
            inventory, grant = _probe(inventory)
        findings = [
            *_check_driver(inventory),
            *_check_mask(inventory),
            *_check_order(inventory),
            *_check_gpus(inventory),
        ]
        gpus = grant.gpus if grant else []
        obstacle = _obstacle(inventory, findings, has_free_gpu=bool(gpus))
        models = {} if obstacle else {gpu.name: gpu.ordinal or 0 for gpu in reversed(gpus)}
        yield Examination(findings + obstacle, bool(inventory.gpus), sorted(models.values()))
    finally:
        if grant:
            holdings.release(grant.holding)


def _probe(inventory: Inventory) -> tuple[Inventory, Grant | None]:
    """Probe every free GPU or, if there is none, one busy one. Return what that showed."""
    for request in (
        Request(size=-1, needs_ordinals=True),
        Request(size=1, allow_busy=True, needs_ordinals=True),
    ):
        outcome = acquire(request._replace(allow_busy=request.allow_busy or len(inventory.visible) == 1))
        inventory = inventory.updated([gpu for gpu in outcome.inventory.gpus if gpu.fault])
        if isinstance(outcome, Grant):
            # While a claim is pending, other callers outlast it instead of failing.
            outcome.holding.entry.set_flag(locks.GRANTED, False)
            return inventory, outcome
    return inventory, None


def _check_driver(inventory: Inventory) -> Iterator[Finding]:
    problem, build = inventory.problem, torch_build()
    if problem:
        if not problem.startswith(MASK):
            yield Finding("driver", FAULT if inventory.faulty else ABSENT, problem)
        return
    if build.hip:
        return
    # A probe is masked to one GPU, so only this shows a neighbour that breaks cuInit.
    answer = ask("cuda_worker", {})
    if not answer.get("devices"):
        cause = answer.get("error", "it finds no device")
        remedy = f"Reset the GPU at fault, or hide it with {MASK}"
        if answer.get("absent"):
            remedy = "Install the driver's compute libraries"
        yield Finding("driver", FAULT, f"CUDA cannot start under the current mask ({cause}). {remedy}.")
        return
    major, minor = answer["version"] // 1000, answer["version"] % 1000 // 10
    if build.cuda and int(build.cuda.split(".")[0]) > major:
        cause = (
            f"torch {build.version} needs CUDA {build.cuda}, and the driver supports up to {major}.{minor}"
        )
        yield Finding(
            "driver", FAULT, f"{cause}. Update the driver, or install a torch built for CUDA {major}."
        )
    else:
        yield Finding(
            "driver",
            OK,
            f"It supports CUDA {major}.{minor} and shows {plural(len(answer['devices']), 'GPU')}.",
        )


def _check_mask(inventory: Inventory) -> Iterator[Finding]:
    mask = os.environ.get(MASK)
    if inventory.problem and inventory.problem.startswith(MASK):
        yield Finding("mask", FAULT, inventory.problem)
    if mask is None or inventory.problem or torch_build().hip:
        return
    tokens = mask.removesuffix(",").split(",")
    odd = [token for token in tokens if not re.fullmatch(r"\s*[+-]?\d+\s*|(GPU|MIG)-\S+", token)]
    named, flaw = read_mask(mask, [gpu for gpu in inventory.gpus if gpu.uuid])
    if flaw and tokens[len(named)].strip() != NO_DEVICE:
        cause = f"{flaw}, so CUDA ignores it and what follows"
    elif odd:
        cause = f"CUDA reads only the first number of {odd[0]!r:.60}"
    else:
        return
    yield Finding(
        "mask", FAULT, f"{MASK}={mask!r:.80}: {cause}. Give indices or UUIDs between commas, as in 0,1."
    )


def _check_order(inventory: Inventory) -> Iterator[Finding]:
    visible, mask = [gpu for gpu in inventory.visible if gpu.nvml_index is not None], os.environ.get(MASK)
    if not visible or visible[0].is_instance or (mask or "").startswith("GPU-"):
        return
    expected = [gpu.nvml_index for gpu in read_mask(mask, inventory.gpus).gpus]
    if [gpu.nvml_index for gpu in visible] != expected[: len(visible)]:
        pairs = ", ".join(f"{gpu.label} is {gpu.nvml_index}" for gpu in visible)
        remedy = (
            f"Set {ORDER}=PCI_BUS_ID to make them agree"
            if inventory.has_plain_numbers
            else "Use UUIDs in masks"
        )
        yield Finding(
            "order", NOTE, f"CUDA numbers the GPUs otherwise than nvidia-smi: {pairs} there. {remedy}."
        )


def _check_gpus(inventory: Inventory) -> Iterator[Finding]:
    for gpu, device in zip(inventory.gpus, describe_devices(inventory, []), strict=True):
        name = gpu.label if gpu.nvml_index is None else f"GPU {gpu.nvml_index} in nvidia-smi"
        if device.status == "unhealthy":
            yield Finding("gpu", FAULT, f"{name}: {device.reason}.")
        elif gpu.repair:
            yield Finding("gpu", NOTE, f"{name}: {gpu.repair}; reset it when it is idle.")
        elif gpu.partitioned and not any(other.parent == gpu.uuid for other in inventory.gpus):
            yield Finding(
                "gpu", NOTE, f"{name}: it is in MIG mode without instances; create some, or turn MIG off."
            )


def _obstacle(inventory: Inventory, findings: list[Finding], has_free_gpu: bool) -> list[Finding]:
    """Return why torch cannot be tried on CUDA, if there is a reason."""
    if inventory.visible and (reason := CUDAAccelerator.unavailable_reason()):
        return [Finding("cuda", FAULT, reason)]
    if not inventory.visible or any(finding[:2] == ("driver", FAULT) for finding in findings):
        return [Finding("cuda", ABSENT, "torch can use no GPU, for the reason above.")]
    if not has_free_gpu:
        return [
            Finding(
                "cuda", NOTE, "torch was not tried, as no GPU can be had. Run this again when one is free."
            )
        ]
    return []
