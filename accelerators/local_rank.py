"""Which device a rank of a distributed job should take."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..utilities.units import plural

# The variables for a rank's number on its node and for the number of ranks there.
_LAUNCHERS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_SLURM_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


def local_index(backend: str, visible: int, environ: Mapping[str, str]) -> int | None:
    """Return this rank's index, or None if the process is no rank. Raises if ranks would share."""
    # Many scripts write -1 for "not distributed".
    names = next((names for names in _LAUNCHERS if environ.get(names[0], "").strip() not in ("", "-1")), None)
    if names is None or not visible:
        return None
    rank_variable, size_variable = names
    if not environ[rank_variable].strip().isdecimal():
        raise ValueError(
            f"{rank_variable}={environ[rank_variable]!r} is not a rank. Unset it or give 0, 1, ..."
        )
    rank = int(environ[rank_variable])
    if rank_variable == "SLURM_LOCALID":
        if not rank and size_variable not in environ:
            return None  # A batch script has the variable, and is no task of a step.
        bindings = (environ.get(name, "").strip().lower() for name in _SLURM_BINDING)
        if visible == 1 and any(binding and not binding.endswith("none") for binding in bindings):
            return 0  # Slurm gave each task its own GPU, and SLURM_LOCALID keeps counting.
    # Slurm writes "4(x2)" for even nodes. Rank 0 proves nothing by the size: see --virtual-local-rank.
    size = re.fullmatch(r"(\d+)(\(x\d+\))?", environ.get(size_variable, "").strip())
    ranks = max(rank + 1, int(size[1]) if size and (rank or visible > 1) else 0)
    if ranks > visible:
        raise RuntimeError(
            f"{ranks} ranks on this node would share {plural(visible, f'{backend} device')} "
            f"({rank_variable}={rank}). Start at most {visible} per node, or make more devices visible."
        )
    return rank if rank or size is None or int(size[1]) > 1 else None
