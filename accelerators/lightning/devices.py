"""Turning `devices=` into the indices, or on the CPU the count, that Lightning is given."""

from __future__ import annotations

import os
import sys
from typing import Any

from ...utilities.device_parser import parse_selection
from ...utilities.exceptions import DevicesUnavailableError
from ...utilities.launchers.ranks import Launcher, Rank
from ...utilities.policy.request import ALL, Request
from ..accelerator import Accelerator
from ..cpu import CPUAccelerator
from ..placement.shares import Share, find, latest, share_of_rank, take_share, visible_indices, warn_if_shared
from .environments import is_one_of_many
from .strategies import can_distribute


def place_alone(
    backend: Accelerator, devices: Any, rank: Rank | None, request: Request, num_nodes: int | None
) -> int | list[int]:
    """Choose for a process that trains alone, or for the ranks that Lightning starts."""
    selection = _asked_for(backend, devices)
    if selection == ALL and rank and rank.launcher in (Launcher.TORCHRUN, Launcher.PLAIN):
        selection = rank.local_size or ALL  # With fewer devices than ranks, each rank would train alone.
    if isinstance(backend, CPUAccelerator):
        return backend.parse_devices(selection)
    if isinstance(selection, list):
        return list(backend.parse_devices(selection))
    is_auto = isinstance(devices, str) and devices.strip().lower() == "auto"
    is_notebook = hasattr(sys, "ps1") or sys.flags.interactive
    if selection == ALL and is_auto and (is_notebook or not can_distribute(backend)):
        selection = 1
    # A rank that Lightning started runs the script again, and the search repeats rank 0's answers.
    is_rerun = rank and rank.launcher is Launcher.PLAIN and not rank.local_size
    if selection == 1 and (share_of_rank(backend) or not is_rerun):
        return take_share(backend, request).own
    found = find(backend, request._replace(size=selection))
    position = (rank and rank.local_rank) or 0
    if selection == ALL and not position and _has_other_nodes(num_nodes):
        _check_all_are_usable(backend, len(found))
    if own := found[position : position + 1]:
        latest.value[backend.name()] = Share(own, found)
    return found


def place_in_world(backend: Accelerator, devices: Any, rank: Rank, request: Request) -> int | list[int]:
    """Choose for one of a launcher's ranks: the node's devices in rank order, or else only its own."""
    selection, ranks = _asked_for(backend, devices), rank.local_size
    if ranks is None:
        raise ValueError(
            f"{rank.launcher.value} does not tell how many ranks this node has. If a script sets "
            "LOCAL_RANK, leave that to the launcher."
        )
    if (len(selection) if isinstance(selection, list) else selection) not in (ALL, 1, ranks):
        raise ValueError(
            f"{rank.launcher.value} started {ranks} of the ranks on this node, and devices={devices!r:.60} "
            "does not give each one device. Leave devices out, or start one rank for each."
        )
    if isinstance(backend, CPUAccelerator):
        return ranks
    if isinstance(selection, list):
        indices = list(backend.parse_devices(selection))
        if len(indices) != ranks:
            warn_if_shared(backend, indices[0])
        return indices
    own, needed, _ = take_share(backend, request)
    return needed if len(needed) == ranks and [needed[rank.local_rank or 0]] == own else own


def joins_others(backend: Accelerator, devices: Any, strategy: Any, rank: Rank) -> bool:
    """Say whether a rank is to train with the others. One device may mean that it is not, or one for each."""
    if not (is_one_of_many(rank) or rank.local_size):
        return False
    selection = _asked_for(backend, devices)
    names_one = selection == 1 or (isinstance(selection, list) and len(selection) == 1)
    if strategy == "auto" and names_one and rank.local_size != 1 and rank.local_rank is not None:
        raise ValueError(
            f"With one device named, each of the ranks that {rank.launcher.value} started would train alone. "
            "Give strategy='ddp' for one job, or strategy='single_device' for separate ones."
        )
    is_for_one = not (isinstance(strategy, str) or hasattr(strategy, "parallel_devices"))
    return is_one_of_many(rank) and not is_for_one and strategy != "single_device"


def _has_other_nodes(num_nodes: int | None) -> bool:
    if num_nodes is None:  # `trainer_kwargs` is not told it, and goes by how one starts a node by hand.
        return "NODE_RANK" in os.environ and "LOCAL_RANK" not in os.environ
    return num_nodes != 1


def _check_all_are_usable(backend: Accelerator, usable: int) -> None:
    """Each node takes the world for its own devices times the nodes, and cannot ask the others."""
    if usable < (visible := len(visible_indices(backend))):
        raise DevicesUnavailableError(
            f"Only {usable} of this node's {visible} devices are usable, and each node of a job must take as "
            "many as the others. Give all the same count, such as devices=1."
        )


def _asked_for(backend: Accelerator, devices: Any) -> int | list[int]:
    """Return a count or indices. An accelerator that has named or selected devices stands for those."""
    selection, index = parse_selection(devices), backend.default_index
    if index is None or isinstance(backend, CPUAccelerator):
        return selection
    fixed, share = [index], latest.value.get(backend.name())
    if share and share.selected_by is backend:
        if share_of_rank(backend) and len(share.own) == 1:
            return selection  # `take_share` gives a rank that device again.
        fixed = share.own
    if selection not in (ALL, len(fixed), fixed):
        what = "names one device" if len(fixed) == 1 else f"is one of {len(fixed)} selected devices"
        raise ValueError(
            f"{backend.name()}:{index} {what}, and devices={devices!r:.60} others. "
            "Leave out the index or the devices."
        )
    return fixed
