"""Lightning's `precision=`, checked against the devices and aimed at the right kind."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ...utilities.launchers.ranks import Rank
from ..accelerator import Accelerator
from ..common.lazy_torch import torch
from ..training.precision import best_shared, named_dtype

FASTEST = "mixed"

_NAMES = {
    "None": FASTEST,
    "torch.float16": "16-mixed",
    "torch.bfloat16": "bf16-mixed",
    "torch.float32": "32-true",
    "torch.float64": "64-true",
}
_PORTABLE = (*_NAMES.values(), "16-true", "bf16-true")
_CUDA_ONLY = ("transformer-engine", "transformer-engine-float16")


def parse_precision(precision: object, backend: Accelerator) -> str | None:
    if precision is None:
        return None
    name = str(precision).strip().lower()
    with suppress(ValueError):
        name = _NAMES[str(named_dtype(name))]
    known = _PORTABLE + _CUDA_ONLY if backend.device_type == "cuda" else _PORTABLE
    if name not in known:
        raise ValueError(f"{backend.name()} has no precision {precision!r:.60}. Choose among {known}.")
    return name


def fastest_precision(
    backend: Accelerator, indices: list[int], world_rank: Rank | None, num_nodes: int
) -> str:
    """Return Lightning's name for the fastest precision that all devices have, on every node of the job."""
    if world_rank is None and (num_nodes > 1 or os.environ.get("NODE_RANK", "").strip() not in ("", "0")):
        raise ValueError(
            f"Nodes that are started by hand cannot agree on precision={FASTEST!r} before they train. "
            "Name one, such as 'bf16-mixed', or start the ranks with torchrun, srun or mpirun."
        )
    # Making each GPU current instead would start CUDA, and forbid a fork.
    fastest = best_shared([backend.with_index(index).autocast_dtype() for index in indices])
    if world_rank is not None:
        from ..training.distributed import agree_before_group

        fastest = agree_before_group(backend, fastest, world_rank)
    return _NAMES[str(fastest)]


def checked_autocast_dtype(
    package: Any, precision: str | None, plugins: list[Any], backend: Accelerator, indices: list[int]
) -> torch.dtype | None:
    """Raise where torch would warn and go on in float32, or fail in the first step."""
    if own := next((each for each in plugins if isinstance(each, package.plugins.Precision)), None):
        if precision is not None:
            raise ValueError(f"Give precision={precision!r} or the plug-in {type(own).__name__}, not both.")
        if isinstance(own, package.plugins.MixedPrecision) and own.device != backend.device_type:
            raise ValueError(
                f"This MixedPrecision casts on {own.device}, so {backend.name()} would run in float32. "
                f"Give precision={own.precision!r} instead."
            )
        precision = own.precision
    for index in indices if precision == "64-true" else ():
        if backend.properties(index).supports_float64 is False:
            raise ValueError(f"{backend.name()}:{index} has no float64. Choose precision='32-true'.")
    dtype = named_dtype(precision) if precision in ("16-mixed", "bf16-mixed") else None
    if dtype or precision == "bf16-true":
        backend.autocast(dtype or torch.bfloat16)  # This also prepares it.
    return dtype


def mixed_precision(package: Any, precision: str, backend: Accelerator, indices: list[int]) -> Any:
    """Return Lightning's plug-in, which by itself would autocast on CUDA."""
    scaler = None
    if precision == "16-mixed":  # One scaler must suit all the devices.
        weakest = min(map(backend.with_index, indices), key=lambda each: each.runs_torch_scaler())
        scaler = weakest.grad_scaler(torch.float16)
    return package.plugins.MixedPrecision(precision, backend.device_type, scaler)
