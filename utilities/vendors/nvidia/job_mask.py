"""The variables that give a job exactly the chosen GPUs."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...system.host import torch_build
from ..device import Gpu
from .inventory import Inventory
from .masks import MASK, NO_DEVICE, ORDER, rocm_entries


def job_variables(inventory: Inventory, gpus: Sequence[Gpu]) -> dict[str, str]:
    """Prefer integers, since some frameworks call int() on the mask, unless they could mislead."""
    if torch_build().hip:
        entries = rocm_entries(len(inventory.gpus))
        mask = ",".join(entries[gpu.ordinal or 0] for gpu in gpus) or NO_DEVICE
        return {MASK: mask, "HIP_VISIBLE_DEVICES": mask}
    if gpus and inventory.has_plain_numbers:
        return {MASK: ",".join(str(gpu.nvml_index) for gpu in gpus), ORDER: "PCI_BUS_ID"}
    if len(gpus) == len(inventory.gpus) == 1 and gpus[0].nvml_index is None and not gpus[0].is_instance:
        return {MASK: os.environ.get(MASK, "0")}  # A Jetson's GPU need not answer to a UUID.
    return {MASK: ",".join(gpu.uuid for gpu in gpus) or NO_DEVICE}


def standalone_mask(inventory: Inventory, gpus: Sequence[Gpu]) -> str:
    """Return a mask that is right whatever `CUDA_DEVICE_ORDER` says."""
    variables = job_variables(inventory, gpus)
    if ORDER in variables and not inventory.has_one_model:
        return ",".join(gpu.uuid for gpu in gpus)
    return variables[MASK]
