"""Choosing the accelerator, devices, strategy and plug-ins together."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from ...utilities.device_parser import parse_selection
from ..accelerator import Accelerator
from ..cpu import CPUAccelerator
from ..cuda import CUDAAccelerator
from ..lazy_torch import torch
from ..mps import MPSAccelerator
from ..registry import get_accelerator
from .packages import FABRIC, TRAINER, find_package
from .precision import autocast_dtype, check_precision, mixed_precision, parse_precision


def trainer_kwargs(
    name: str | torch.device = "auto",
    devices: Any = "auto",
    precision: str | int | None = None,
    *,
    strategy: Any = "auto",
    plugins: Any = None,
) -> dict[str, Any]:
    """Return `accelerator`, `devices`, `strategy`, `precision` and `plugins` for a `Trainer`.

    `name` is as for `get_accelerator`. A count of devices means that many usable ones.
    Raises `ValueError` for a combination that cannot work.
    """
    return _arguments(TRAINER, name, devices, precision, strategy, plugins)


def fabric_kwargs(
    name: str | torch.device = "auto",
    devices: Any = "auto",
    precision: str | int | None = None,
    *,
    strategy: Any = "auto",
    plugins: Any = None,
) -> dict[str, Any]:
    """Return for a `Fabric` what `trainer_kwargs` returns for a `Trainer`."""
    return _arguments(FABRIC, name, devices, precision, strategy, plugins)


def _arguments(
    packages: dict[str, str], name: Any, devices: Any, precision: Any, strategy: Any, plugins: Any
) -> dict[str, Any]:
    backend = get_accelerator(name)
    precision = parse_precision(precision, backend)
    strategy = strategy.strip().lower() if isinstance(strategy, str) else strategy
    plugins = [] if plugins is None else list(plugins) if isinstance(plugins, Iterable) else [plugins]
    is_cpu = isinstance(backend, CPUAccelerator)
    chosen: Any = _count_processes(devices) if is_cpu else _choose_devices(backend, devices)
    arguments = {
        "accelerator": backend.device_type,  # By name: given its own CPU class, Lightning autocasts on CUDA.
        "devices": chosen,
        "strategy": strategy,
        "precision": precision,  # Always, so that a second one, which Lightning would misapply, is an error.
        "plugins": plugins,
    }
    if is_cpu or isinstance(backend, CUDAAccelerator):
        return arguments

    package: Any = find_package(packages, [strategy, *plugins])
    precision = _settle_precision(package, arguments, backend)
    if not isinstance(backend, MPSAccelerator):
        from .adapters import AcceleratorAdapter, HostCheckpoints, derive

        adapter = derive(AcceleratorAdapter, package.accelerators.Accelerator, type(backend))
        arguments["accelerator"] = adapter(backend, autocast_dtype(precision))
        arguments["strategy"] = _adapt_strategy(package, strategy, backend, chosen)
        savers = [*plugins, getattr(strategy, "_checkpoint_io", None)]
        if not any(isinstance(each, package.plugins.CheckpointIO) for each in savers):
            plugins.append(derive(HostCheckpoints, package.plugins.TorchCheckpointIO)())
    return arguments


def _count_processes(devices: Any) -> int:
    ranks = _local_ranks() if parse_selection(devices) == -1 else 0
    return ranks or CPUAccelerator.parse_devices(devices)


def _choose_devices(backend: Accelerator, devices: Any) -> list[int]:
    selection, fixed = parse_selection(devices), backend._default_index
    if fixed is not None:
        if selection not in (-1, 1, [fixed]):
            raise ValueError(
                f"{backend.name()}:{fixed} names one device, and devices={devices!r:.60} others. "
                "Leave out the index or the devices."
            )
        return [fixed]
    if isinstance(selection, list):
        return list(backend.parse_devices(selection))
    if selection != -1:
        return backend.find_usable_devices(selection)
    if ranks := _local_ranks():  # With fewer devices than ranks, each rank would train alone.
        return backend.find_usable_devices(ranks)
    wants_all = not (isinstance(devices, str) and devices.strip().lower() == "auto")
    if not wants_all and (_is_notebook() or not _can_distribute(backend)):
        return backend.find_usable_devices(1)
    count = len(backend.find_usable_devices(-1))
    # Only a count takes a lease, and says why if nothing is usable.
    return backend.find_usable_devices(max(count, 1))


def _local_ranks() -> int:
    """Return how many ranks torchrun has started on this node, or 0."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return int(ranks) if ranks.isdecimal() else 0


def _is_notebook() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def _can_distribute(backend: Accelerator, process_group: str | None = None) -> bool:
    return backend.device_type in ("cpu", "cuda") or (process_group or backend.distributed_backend) != "gloo"


def _settle_precision(package: Any, arguments: dict[str, Any], backend: Accelerator) -> str | None:
    """Move a mixed precision into a plug-in, and return the precision that will apply."""
    precision: str | None = arguments["precision"]
    own = next((each for each in arguments["plugins"] if isinstance(each, package.plugins.Precision)), None)
    if own is not None:
        if precision is not None:
            raise ValueError(f"Give precision={precision!r} or the plug-in {type(own).__name__}, not both.")
        if isinstance(own, package.plugins.MixedPrecision) and own.device != backend.device_type:
            raise ValueError(
                f"This MixedPrecision casts on {own.device}, so {backend.name()} would run in float32. "
                f"Give precision={own.precision!r} instead."
            )
        precision = own.precision
    check_precision(precision, backend, arguments["devices"])
    if own is None and precision and autocast_dtype(precision):
        arguments["plugins"].append(mixed_precision(package, precision, backend, arguments["devices"]))
        arguments["precision"] = None
    return precision


def _adapt_strategy(package: Any, strategy: Any, backend: Accelerator, indices: list[int]) -> Any:
    from .adapters import Distributed, SingleDevice, derive

    strategies = package.strategies
    if strategy in ("auto", "single_device") and len(indices) == 1:
        return derive(SingleDevice, strategies.SingleDeviceStrategy)(backend.device(indices[0]))
    ddp, ddp_class = strategy, strategies.DDPStrategy
    if isinstance(strategy, str):
        registry = getattr(strategies, "StrategyRegistry", None) or strategies.STRATEGY_REGISTRY
        name = "ddp" if strategy == "auto" else strategy
        if name in registry and registry[name]["strategy"] is ddp_class:
            ddp = registry.get(name)
    if type(ddp) is not ddp_class or ddp._start_method == "fork":
        shown = repr(strategy) if isinstance(strategy, str) else type(strategy).__name__
        raise ValueError(
            f"strategy={shown} cannot run on {backend.name()} with devices={indices}. "
            "Choose 'auto', 'ddp', 'ddp_spawn' or a plain DDPStrategy that does not fork."
        )
    if not _can_distribute(backend, ddp.process_group_backend):
        raise ValueError(
            f"DDP cannot run on {backend.name()} here: torch.distributed has no backend for its tensors. "
            "Use one device, with strategy='auto'."
        )
    adapted = derive(Distributed, strategies.DDPStrategy)()
    vars(adapted).update(vars(ddp))
    adapted._process_group_backend = ddp.process_group_backend or backend.distributed_backend
    return adapted
