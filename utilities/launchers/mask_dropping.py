"""Commands that would throw away or misuse the mask that `anydevice run` gives them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from ..system.host import torch_build

_DEEPSPEED = {"deepspeed", "ds", "deepspeed.launcher.runner"}
_DEEPSPEED_OPTIONS = (
    "--num_gpus",
    "--num_accelerators",
    "--include",
    "-i",
    "--exclude",
    "-e",
    "--hostfile",
    "-H",
)
_ACCELERATE = {"accelerate", "accelerate-launch", "accelerate.commands.launch"}
_STARTS_ELSEWHERE = {"srun": "Slurm", "sbatch": "Slurm", "tmux": "its server"}
_VIRTUAL_RANKS = {"--virtual-local-rank", "--virtual_local_rank"}
_CUDA_MASK, _HIP_MASK = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def why_mask_is_dropped(command: Sequence[str]) -> str | None:
    """Return a warning with the remedy, or None. A launcher inside a script or a quoted line is not seen."""
    program = os.path.basename(command[0])
    if program in _STARTS_ELSEWHERE:
        return (
            f"{program} has {_STARTS_ELSEWHERE[program]} start the job, which then gets neither these GPUs "
            f"nor their reservation. Put `anydevice run` inside the command that {program} is given."
        )
    words = _before_script(command)
    programs, options = set(map(os.path.basename, words)), _options(words)
    if programs & _ACCELERATE and options.get("--gpu_ids", options.get("--gpu-ids", "all")) != "all":
        return (
            "accelerate's --gpu_ids replaces the mask, so the job may use others' GPUs. Give --gpu_ids all."
        )
    dropping = [option for option in _DEEPSPEED_OPTIONS if option in options]
    if options.get("--num_nodes", "1") != "1":
        dropping.append("--num_nodes")
    if programs & _DEEPSPEED and dropping:
        return (
            f"With {dropping[0]}, deepspeed ignores the mask, so the job may use others' GPUs. "
            f"Leave {dropping[0]} out, and it starts a rank on each reserved GPU."
        )
    return None


def why_ranks_would_share(command: Sequence[str], mask: str) -> str | None:
    """Return a warning with the remedy, or None. `mask` is the variable that gives the job its GPUs."""
    words = _before_script(command)
    if _VIRTUAL_RANKS.isdisjoint(words) or mask in _masks_narrowed_by_torchrun():
        return None
    cause = f"torchrun's --virtual-local-rank may not narrow {mask}, and then all ranks use the first GPU."
    if mask != _HIP_MASK:
        return f"{cause} Leave that option out."
    is_unset = any(word.endswith(mask) for word in words)
    return None if is_unset else f"{cause} Start it with: env -u {mask} torchrun ..."


def _masks_narrowed_by_torchrun() -> set[str]:
    """torch 2.13 narrows only CUDA's, and 2.16 HIP's too."""
    version = tuple(map(int, re.findall(r"\d+", torch_build().version or "")[:2]))
    return {_CUDA_MASK, _HIP_MASK} if version >= (2, 16) else {_CUDA_MASK}


def _before_script(command: Sequence[str]) -> list[str]:
    return list(takewhile(lambda word: not word.endswith(".py"), command))


def _options(words: Sequence[str]) -> dict[str, str]:
    """Read both "--name value" and "--name=value"."""
    parts = [part for word in words for part in word.split("=", 1)]
    return {name: value for name, value in pairwise([*parts, ""]) if name.startswith("-")}
