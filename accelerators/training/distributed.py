"""How the ranks of a job meet: `Accelerator.world` and `Accelerator.distribute`."""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import socket
import sys
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ...utilities.launchers.ranks import Rank, current_rank
from ...utilities.launchers.rendezvous import rendezvous
from ..common.arguments import check_options
from ..common.backend import Backend
from . import precision
from .world import World

_GLOO_DEVICES = ("cpu", "cuda")

# By default group, which a program may destroy and start again, and by device type.
_worlds: WeakKeyDictionary[Any, dict[str, World]] = WeakKeyDictionary()


def join_world(backend: Backend, device: torch.device | None = None) -> World:
    if not _has_group() and (rank := _rank_in_larger_world()):
        _start_group(backend, rank, device)
    if not _has_group() or distributed.get_world_size() == 1:
        return World(0, 1, 0, backend.to)
    formed = _worlds.setdefault(distributed.group.WORLD, {})
    if backend.device_type not in formed:
        formed[backend.device_type] = _form_world(backend)
    return replace(formed[backend.device_type], _to_device=backend.to)


def distribute(backend: Backend, model: nn.Module, options: dict[str, Any]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"distribute takes a torch.nn.Module, not {model!r:.60}.")
    check_options("DDP", options, list(inspect.signature(DistributedDataParallel).parameters)[1:])
    device = _device_of(model, backend)
    if isinstance(model, DistributedDataParallel) or not (_has_group() or _rank_in_larger_world()):
        return model
    group = options.get("process_group")
    collectives = distributed.get_backend(group) if _has_group() else backend.distributed_backend
    if collectives == "gloo" and backend.device_type not in _GLOO_DEVICES:
        if _has_group() and distributed.get_world_size() == 1:
            return model
        raise RuntimeError(  # Each rank would train a model of its own.
            f"The ranks cannot train together. gloo cannot exchange {backend.name()} tensors, and the "
            "process group has no other backend. Start one process, or choose another accelerator."
        )
    backend.setup_device(device)
    if group is None:  # The ranks outside a smaller group may never come here.
        join_world(backend, device)
    return DistributedDataParallel(model, **options)


def agree_before_group(backend: Backend, fastest: torch.dtype, rank: Rank) -> torch.dtype:
    """Agree on a precision for a framework that will start the process group later, with its own options."""
    kind = backend.device_type
    if kind not in precision.agreed:
        store, own, size = _store_of(rank)
        store.set(f"anydevice/fastest/{kind}/{own}", str(fastest))
        names = (store.get(f"anydevice/fastest/{kind}/{each}").decode() for each in range(size))
        precision.agreed[kind] = precision.best_shared(set(map(precision.named_dtype, names)))
    return precision.agreed[kind]


@functools.cache  # Rank 0's store must outlive the others' reading. A process group can share its port.
def _store_of(rank: Rank) -> tuple[Any, int, int]:
    if _has_group():
        store = torch.distributed.distributed_c10d._get_default_store()
        return store, distributed.get_rank(), distributed.get_world_size()
    from torch.distributed.rendezvous import rendezvous as meet_at  # Not every build of torch has it.

    meeting = rendezvous(rank)
    host = f"[{meeting.address}]" if ":" in meeting.address else meeting.address
    url = f"tcp://{host}:{meeting.port}"
    store, _, _ = next(meet_at(url, meeting.rank, meeting.world_size))
    return store, meeting.rank, meeting.world_size


def _form_world(backend: Backend) -> World:
    world = World(distributed.get_rank(), distributed.get_world_size(), 0, backend.to, _gloo_group())
    precision.agreed.pop(backend.device_type, None)
    own = socket.gethostname(), backend.autocast_dtype(), precision.provisional[backend.device_type]
    hosts, fastest, given = zip(*world.gather(own), strict=True)
    shared = precision.agreed[backend.device_type] = precision.best_shared(fastest)
    for rank, dtypes in enumerate(given):
        if others := dtypes - {shared}:
            raise RuntimeError(
                f"The ranks' devices differ, so all must train in {shared}, but rank {rank} already has a "
                f"scaler or an autocast for {others.pop()}. Call world() before grad_scaler() and autocast()."
            )
    launched = current_rank()
    if launched and launched.local_rank is not None and launched.global_rank == world.rank:
        return replace(world, local_rank=launched.local_rank)
    return replace(world, local_rank=hosts[: world.rank].count(hosts[world.rank]))


def _gloo_group() -> Any:
    """gloo serves every device through the CPU, and unlike NCCL it notices at once that a rank has died."""
    if distributed.get_backend() == "gloo":
        return None
    # A new group inherits the default one's device, and must then name a backend for it.
    bound = getattr(distributed.group.WORLD, "bound_device_id", None)
    if bound is None or bound.type in _GLOO_DEVICES:
        return distributed.new_group(backend="gloo")
    return distributed.new_group(backend=f"cpu:gloo,{bound.type}:gloo")


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _rank_in_larger_world() -> Rank | None:
    rank = current_rank()
    return None if rank is None or rank.is_alone else rank


def _device_of(model: nn.Module, backend: Backend) -> torch.device:
    devices = [parameter.device for parameter in model.parameters()]
    if devices and not any(map(backend.owns, devices)):
        raise ValueError(
            f"The model is on {devices[0]}, not on a {backend.name()} device. "
            "Move it first: distribute(accelerator.to(model))."
        )
    return next(filter(backend.owns, devices), backend.device())


def _start_group(backend: Backend, rank: Rank, device: torch.device | None) -> None:
    if not distributed.is_available():
        raise RuntimeError(
            f"The ranks cannot train together, since torch {torch.__version__} was built without "
            "torch.distributed. Start one process, or install another build."
        )
    meeting, collectives = rendezvous(rank), backend.distributed_backend
    if collectives != "gloo":  # The others work on one device, which must be this rank's own from the start.
        device = device or _own_device(backend)
        backend.setup_device(device)
    # Through the environment, since only then does torch use torchrun's own store, and survive a restart.
    os.environ.update(MASTER_ADDR=meeting.address, MASTER_PORT=str(meeting.port))
    # Left to itself, NCCL may take the GPU at the rank's number. Few other backends can be given a device.
    bound = device if collectives == "nccl" else None
    distributed.init_process_group(
        collectives, rank=meeting.rank, world_size=meeting.world_size, device_id=bound
    )
    atexit.register(_end_group, os.getpid())


def _own_device(backend: Backend) -> torch.device:
    if backend.default_index is not None:
        return backend.device()
    return backend.local_device() if backend.in_use() else backend.select_device()


def _end_group(pid: int) -> None:
    # After an uncaught exception this could wait for the other ranks, while the launcher waits for us.
    if os.getpid() == pid and distributed.is_initialized() and not hasattr(sys, "last_value"):
        distributed.destroy_process_group()
