"""An environment for a rank's child that is no rank itself."""

from __future__ import annotations

from collections.abc import Mapping

from .ranks import is_sole_slurm_task
from .variables import MPI, SLURM, TORCH

_OF_RANKS = {"NODE_RANK", "GROUP_RANK", *(name for names in (TORCH, *MPI) for name in names)}
# Libraries that find themselves in a Slurm job expect these, so they are changed and not removed.
_SOLE_TASK = {
    SLURM.local_rank: "0",
    SLURM.global_rank: "0",
    SLURM.local_size: "1",
    SLURM.world_size: "1",
    "SLURM_NTASKS": "1",
}


def without_rank(environ: Mapping[str, str]) -> dict[str, str]:
    """Return a copy under which a process searches and trains alone."""
    alone = {
        name: value
        for name, value in environ.items()
        if name not in _OF_RANKS and not name.startswith("TORCHELASTIC_")
    }
    if not is_sole_slurm_task(environ):
        alone.update({name: value for name, value in _SOLE_TASK.items() if name in alone})
    return alone
