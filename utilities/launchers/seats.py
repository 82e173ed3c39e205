"""Which of the devices that a rank sees is its own, and how many other ranks see the same."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..system.processes import sibling_environments
from .ranks import Launcher, Rank, launch_name, number, rank_if_valid

_OWN_VARIABLE = "ANYDEVICE_OWN_DEVICES"


class Seat(NamedTuple):
    position: int  # Among the visible devices. It is past the last if there are too few.
    peers: int | None  # The ranks of this node that see the same devices, this one included.
    may_share: bool = False  # The user's Slurm binding asks for another task on that device.
    is_badly_bound: bool = False  # The binding puts two tasks on one device unasked, or might.


class _Binding(NamedTuple):
    kind: str  # per_task, single, closest, map or mask
    argument: str


def seat_of(rank: Rank, visible: int, environ: Mapping[str, str] = os.environ) -> Seat | None:
    """Return None if the launcher gave no local rank."""
    if rank.local_rank is None:
        return None
    is_own = _OWN_VARIABLE in environ and environ[_OWN_VARIABLE] == _label(rank, environ)
    binding = _binding(visible, environ) if rank.launcher is Launcher.SLURM else None
    # A task may spawn ranks over its own GPUs, and number them only by LOCAL_RANK.
    may_deal = is_own or (binding and (binding.kind == "per_task" or rank.local_size is None))
    if may_deal and number(environ, "LOCAL_RANK") == rank.local_rank and visible > max(rank.local_rank, 1):
        return Seat(rank.local_rank, None)
    if is_own:
        return Seat(0, 1)
    if binding and rank.local_size != 1:
        return _bound_seat(binding, rank.local_rank, rank.local_size, visible, environ)
    if visible == 1 and not rank.local_rank:
        # Under torchrun --virtual-local-rank, every rank looks like this. Otherwise rank 1 will object.
        return Seat(0, 1)
    return Seat(rank.local_rank, rank.local_size)


def as_own_devices() -> dict[str, str]:
    """Return what tells a rank's program that no other rank sees its devices. It is nothing for no rank."""
    rank = rank_if_valid()
    return {_OWN_VARIABLE: _label(rank, os.environ)} if rank and rank.local_size != 1 else {}


def _label(rank: Rank, environ: Mapping[str, str]) -> str:
    """The ranks of a launcher that this rank starts inherit the variable, and must not match."""
    return f"{rank.launcher.value} {launch_name(rank, environ)} {rank.global_rank} {rank.local_rank}"


def _binding(visible: int, environ: Mapping[str, str]) -> _Binding | None:
    if 1 < visible == number(environ, "SLURM_GPUS_ON_NODE") and "SLURMD_TRES_BIND" not in environ:
        return None  # The options of an outer allocation, which this step does not follow.
    # The first is what the node applied. The others repeat options, and not under every Slurm.
    for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND"):
        if environ.get(name, "").strip():
            return _parse_binding(environ[name])
    per_task = environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2].strip()  # As in "a100:2".
    return _Binding("per_task", per_task) if per_task.isdecimal() and visible <= int(per_task) else None


def _bound_seat(
    binding: _Binding, task: int, tasks: int | None, visible: int, environ: Mapping[str, str]
) -> Seat:
    on_node = number(environ, "SLURM_GPUS_ON_NODE")
    has_enough = not (tasks and on_node) or tasks * visible <= on_node
    if binding.kind == "per_task" and has_enough:
        return Seat(0, 1)
    if binding.kind == "closest" and 1 < visible == on_node:
        return Seat(task, tasks)
    if binding.kind in ("map", "mask"):
        count = tasks or task + 1
        listed = _listed_gpus(binding, count)
        gpus = (listed * count)[:count]  # Slurm repeats a short list, which is no wish to share.
        asks_to_share = len(listed) >= count
    else:  # These depend on the cores that each task was given.
        gpus = _gpus_of_running_tasks(tasks, environ)
        asks_to_share = binding.kind == "single" and binding.argument != "1"
    if gpus and len(gpus[task]) == visible:
        seat, do_any_share = _deal(gpus, task)
        if asks_to_share or not do_any_share:  # Else all tasks refuse, so that none waits for another.
            return seat
    elif binding == ("single", "1") and has_enough:
        return Seat(0, 1)
    elif binding.kind == "single" and asks_to_share:
        return Seat(0, None, may_share=True)
    return Seat(task, tasks, is_badly_bound=True)


def _gpus_of_running_tasks(tasks: int | None, environ: Mapping[str, str]) -> list[list[int]]:
    """Return the GPUs of each task on this node, or nothing if one has ended or is out of sight."""
    step = ("SLURM_JOB_ID", "SLURM_STEP_ID")
    found = {
        number(theirs, "SLURM_LOCALID"): theirs.get("SLURM_STEP_GPUS", "").split(",")
        for theirs in sibling_environments(number(environ, "SLURM_TASK_PID") or 0)
        if all(theirs.get(name) == environ.get(name) for name in step)
    }
    gpus = [[int(gpu) for gpu in found.get(task, ()) if gpu.isdecimal()] for task in range(tasks or 0)]
    return gpus if all(gpus) else []


def _deal(gpus: list[list[int]], task: int) -> tuple[Seat, bool]:
    """Give as many tasks as can be a GPU of their own, and the rest a least used one. Say if any share."""
    takers: dict[int, int] = {}

    def take(each: int, tried: set[int]) -> bool:
        """Take a free GPU, or one whose taker can move on to another."""
        for gpu in sorted(set(gpus[each]) - tried, key=lambda gpu: (gpu in takers, gpu)):
            tried.add(gpu)
            if gpu not in takers or take(takers[gpu], tried):
                takers[gpu] = each
                return True
        return False

    least_choice_first = sorted(range(len(gpus)), key=lambda each: len(gpus[each]))
    left = [each for each in least_choice_first if gpus[each] and not take(each, set())]
    chosen, users = {each: gpu for gpu, each in takers.items()}, Counter(takers.keys())
    for each in left:
        chosen[each] = min(gpus[each], key=users.__getitem__)
        users[chosen[each]] += 1
    own = gpus[task]
    overlaps = any(theirs != own and set(theirs) & set(own) for theirs in gpus)
    seat = Seat(own.index(chosen[task]), None if overlaps else gpus.count(own), users[chosen[task]] > 1)
    return seat, bool(left)


def _parse_binding(text: str) -> _Binding | None:
    """Read "gres/gpu:verbose,map:0,1+gres/nic:closest", or a part of it. "none" gives None."""
    pattern = r"(?:^|\+)(?:(?:gres[/:])?gpu:)?(?:verbose,)?(per_task|single|closest|map|mask):?([^+]*)"
    found = re.search(pattern, text.strip().lower().replace("_gpu:", ":"))  # "map_gpu" before Slurm 23.11.
    return _Binding(found[1], found[2]) if found else None


def _listed_gpus(binding: _Binding, tasks: int) -> list[list[int]]:
    """Return the GPUs of each entry of a map or mask, or nothing if it cannot be read."""
    listed: list[list[int]] = []
    try:
        for entry in binding.argument.split(","):
            value, _, repeats = entry.partition("*")
            number = int(value, 16 if binding.kind == "mask" or value.startswith("0x") else 10)
            bits = [bit for bit in range(number.bit_length()) if number >> bit & 1]
            listed += [bits if binding.kind == "mask" else [number]] * min(int(repeats or 1), tasks)
    except ValueError:
        return []
    return listed
