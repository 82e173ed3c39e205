"""Choosing the accelerator, devices, strategy and plug-ins together."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...utilities.device_parser import parse_selection
from ...utilities.launchers.ranks import current_rank
from ..accelerator import Accelerator
from ..common.arguments import SearchOptions, request_for
from ..common.lazy_torch import torch
from ..cpu import CPUAccelerator
from ..cuda import CUDAAccelerator
from ..mps import MPSAccelerator
from ..placement.shares import given_back_on_error
from ..registry import get_accelerator
from .devices import joins_others, place_alone, place_in_world
from .environments import environment_for, is_given
from .packages import FABRIC, TRAINER, find_package
from .precision import FASTEST, checked_autocast_dtype, fastest_precision, mixed_precision, parse_precision
from .strategies import adapt_strategy, on_own_device

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULTS = {"accelerator": "auto", "devices": "auto", "precision": None, "strategy": "auto", "plugins": None}

_flags: dict[str, str] = {}  # Of `fabric run`.


def trainer_kwargs(
    name: str | torch.device | Accelerator = "auto",
    devices: Any = "auto",
    precision: str | int | None = None,
    *,
    strategy: Any = "auto",
    plugins: Any = None,
    **options: Unpack[SearchOptions],
) -> dict[str, Any]:
    """Return `accelerator`, `devices`, `strategy`, `precision` and `plugins` for Lightning's own `Trainer`.

    The arguments are as for anydevice's `Trainer`, and `name` is its `accelerator`. A result serves one
    trainer. Call again for the next, which gets the same devices.

    Raises:
        ValueError: The combination cannot work.
        DevicesUnavailableError: Too few devices are usable.
    """
    return choose_arguments(TRAINER, options, name, devices, precision, strategy, plugins)


def fabric_kwargs(
    name: str | torch.device | Accelerator = "auto",
    devices: Any = "auto",
    precision: str | int | None = None,
    *,
    strategy: Any = "auto",
    plugins: Any = None,
    **options: Unpack[SearchOptions],
) -> dict[str, Any]:
    """Return for a `Fabric` what `trainer_kwargs` returns for a `Trainer`, heeding `fabric run`."""
    given = with_flags(accelerator=name, devices=devices, precision=precision, strategy=strategy)
    return choose_arguments(FABRIC, options, plugins=plugins, **given)


def with_flags(**given: Any) -> dict[str, Any]:
    """Return the arguments with the flags of `fabric run` in their place, which it passes as variables.

    Those are removed. Fabric would put them back over what was chosen from them, such as "2" over [1, 3].
    """
    for name, value in given.items():
        if (variable := f"LT_{name.upper()}") in os.environ:
            _flags[name] = os.environ.pop(variable)
        flag, in_code = _flags.get(name), str(value).strip().lower()
        if flag is None or in_code == flag.lower():
            continue
        if in_code != str(DEFAULTS[name]).lower() and "LT_CLI_USED" in os.environ:
            raise ValueError(
                f"The script gives {name}={value!r:.60}, and `fabric run` --{name} {flag}. "
                "Leave it out of the script, or make the two agree."
            )
        given[name] = flag
    return given


def choose_arguments(
    packages: dict[str, str],
    options: SearchOptions,
    accelerator: Any,
    devices: Any,
    precision: Any,
    strategy: Any,
    plugins: Any,
    num_nodes: int | None = None,
) -> dict[str, Any]:
    """Return the five arguments. `num_nodes` is None if the caller was not told it."""
    from .adapters import adapt_accelerator, checkpoint_plugins, teach_batch_size_finder

    request = request_for(1, options, for_trainer=True)
    backend = accelerator if isinstance(accelerator, Accelerator) else get_accelerator(accelerator)
    if isinstance(backend, CPUAccelerator):
        backend.find_usable_devices(1, **options)  # Nothing is claimed, but `min_free` is awaited.
    precision = parse_precision(precision, backend)
    strategy = strategy.strip().lower() if isinstance(strategy, str) else strategy
    plugins = [] if plugins is None else list(plugins) if isinstance(plugins, Iterable) else [plugins]
    if strategy == "single_device" and parse_selection(devices) == -1:
        devices = 1
    package, rank = find_package(packages, [strategy, *plugins]), current_rank()
    teach_batch_size_finder(package, backend)
    # Giving a LightningEnvironment is Lightning's way to say "ignore the launcher".
    launched = None if is_given(package, "LightningEnvironment", strategy, plugins) else rank
    world_rank = launched if launched and joins_others(backend, devices, strategy, launched) else None
    accelerator = backend.device_type  # By name: given its CPU class, Lightning autocasts on CUDA.

    with given_back_on_error():
        if world_rank:
            devices = place_in_world(backend, devices, world_rank, request)
        else:
            devices = place_alone(backend, devices, rank, request, num_nodes)
        count, indices = (devices, [0]) if isinstance(devices, int) else (len(devices), devices)
        if count == 1 and strategy in ("auto", "single_device"):
            # Lightning's own "single_device" means the CPU, whatever the accelerator.
            strategy = "ddp" if world_rank else "auto"
        if precision == FASTEST:
            precision = fastest_precision(backend, indices, world_rank, num_nodes or 1)
        if not is_given(package, "ClusterEnvironment", strategy, plugins):
            plugins += filter(None, [environment_for(package, rank, world_rank is not None, count)])
        if not isinstance(backend, CPUAccelerator | CUDAAccelerator):
            dtype = checked_autocast_dtype(package, precision, plugins, backend, indices)
            if dtype and precision:
                plugins.append(mixed_precision(package, precision, backend, indices))
                precision = None
            if not isinstance(backend, MPSAccelerator):  # Lightning does not know the device.
                accelerator = adapt_accelerator(package, backend, dtype)
                plugins += checkpoint_plugins(package, strategy, plugins)
                strategy = adapt_strategy(package, strategy, backend, indices)
        if world_rank and world_rank.local_size and count != world_rank.local_size:
            strategy = on_own_device(package, strategy, backend.device(indices[0]), world_rank.local_size)
    # A precision of None too, so that a second one, which Lightning would misapply, is an error.
    return dict(zip(DEFAULTS, (accelerator, devices, precision, strategy, plugins), strict=True))
