"""The doctor's child: prove by a small computation that one backend works."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..accelerators.accelerator import Accelerator
from ..accelerators.descriptions import is_broken
from ..accelerators.lazy_torch import torch
from ..accelerators.registry import AcceleratorRegistry
from ..utilities.vendors.findings import ABSENT, FAULT, OK


def work(request: dict[str, Any]) -> Iterator[dict[str, str]]:
    status, message = _try(request["backend"], request.get("ordinals"))
    yield {"status": status, "message": message}


def _try(name: str, ordinals: Sequence[int] | None) -> tuple[str, str]:
    if name not in AcceleratorRegistry:
        return FAULT, AcceleratorRegistry._broken[name.strip().lower()]
    accelerator: Accelerator = AcceleratorRegistry.get(name)
    if reason := accelerator.unavailable_reason():
        return FAULT if is_broken(reason) else ABSENT, reason
    try:
        pattern = torch.arange(256, dtype=torch.float32)
    except Exception as error:
        return FAULT, f"torch cannot be imported ({type(error).__name__}: {error}). Reinstall it."
    proven = []
    for index in ordinals or range(accelerator.auto_device_count()):
        device = accelerator.device(index)
        if name == "cuda" and (lack := _missing_kernels(device)):
            return FAULT, lack
        with accelerator.use_device(device):
            there = pattern.to(device)
            doubled = there + there
            accelerator.synchronize(device)
            # CUDA reports a failed launch by itself. The others have to show the sum.
            if not (there.cpu().equal(pattern) and (name == "cuda" or doubled.cpu().equal(pattern * 2))):
                return FAULT, f"{device} gave wrong numbers back. Update its driver, or have it serviced."
        model = torch.cuda.get_device_name(device) if name == "cuda" else accelerator.properties(device).name
        proven.append(f"{device} ({model})" if model else str(device))
    return OK, f"torch computes on {', '.join(proven)}."


def _missing_kernels(device: torch.device) -> str | None:
    """Machine code serves the later GPUs of its own generation, and PTX all later ones."""
    built = torch.cuda.get_arch_list()
    capability = torch.cuda.get_device_capability(device)
    targets = [found for name in built if (found := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    for kind, major, minor in (target.groups() for target in targets):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return None
    if not targets:  # ROCm names its targets otherwise, and the launch will tell.
        return None
    return (
        f"torch {torch.__version__} has no kernels for {device} ({torch.cuda.get_device_name(device)}, "
        f"compute capability {capability[0]}.{capability[1]}), only for {' '.join(built)}. "
        "Install a build that covers it."
    )
