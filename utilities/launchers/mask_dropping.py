"""Commands that would throw away the mask that `anydevice run` gives them, and so use others' GPUs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import pairwise, takewhile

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


def why_mask_is_dropped(command: Sequence[str]) -> str | None:
    """Return a warning with the remedy, or None. A launcher inside a script or a quoted line is not seen."""
    program = os.path.basename(command[0])
    if program in _STARTS_ELSEWHERE:
        return (
            f"{program} has {_STARTS_ELSEWHERE[program]} start the job, which then gets neither these GPUs "
            f"nor their reservation. Put `anydevice run` inside the command that {program} is given."
        )
    words = list(takewhile(lambda word: not word.endswith(".py"), command))  # The rest is the script's.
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


def _options(words: Sequence[str]) -> dict[str, str]:
    """Read both "--name value" and "--name=value"."""
    parts = [part for word in words for part in word.split("=", 1)]
    return {name: value for name, value in pairwise([*parts, ""]) if name.startswith("-")}
