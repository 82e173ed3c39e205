"""Ranks as a search sees them: torchrun's, Lightning's and Slurm's get one answer; MPI's are rivals."""

from __future__ import annotations

import os
from collections.abc import Mapping

from .ranks import Launcher, current_rank, number


def searching_rank(environ: Mapping[str, str] = os.environ) -> str | None:
    """Return a name that ends in "/" and the local rank, or None for a process that searches alone."""
    try:
        rank = current_rank(environ)
    except ValueError:
        return None
    if rank is None or rank.local_rank is None:
        return None
    # A script that copies MPI's local rank into LOCAL_RANK makes its processes ranks as well.
    is_plain = number(environ, "LOCAL_RANK") == rank.local_rank and "TORCHELASTIC_RUN_ID" not in environ
    if is_plain or rank.launcher is Launcher.TORCHRUN:
        return f"{environ.get('RANK', '')}/{environ['LOCAL_RANK']}"
    if rank.launcher is Launcher.SLURM and "SLURM_STEP_ID" in environ and (rank.world_size or 1) > 1:
        return f"slurm/{rank.local_rank}"
    return None
