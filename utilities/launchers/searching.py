"""Ranks as a search sees them: torchrun's, Lightning's and Slurm's get one answer; MPI's are rivals."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from .ranks import Launcher, mpi_starter, number, rank_if_valid
from .seats import seat_of

# Releases must agree on these and their order, or the ranks of one job would not find each other.
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "GROUP_RANK",
    "NODE_RANK",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
_SLURM_GRANTS = (
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
)


_includes_mpi = ContextVar("includes_mpi", default=False)


@contextmanager
def including_mpi() -> Iterator[None]:
    """Give MPI's ranks one answer too, in the searches inside."""
    token = _includes_mpi.set(True)
    try:
        yield
    finally:
        _includes_mpi.reset(token)


def searching_rank(environ: Mapping[str, str] = os.environ) -> str | None:
    """Return a name that ends in "/" and the local rank, or None for a process that searches alone."""
    rank = rank_if_valid(environ)
    if rank is None or rank.local_rank is None:
        return None
    # A script that copies MPI's local rank into LOCAL_RANK makes its processes ranks as well.
    is_plain = number(environ, "LOCAL_RANK") == rank.local_rank and "TORCHELASTIC_RUN_ID" not in environ
    if is_plain or rank.launcher is Launcher.TORCHRUN:
        return f"{environ.get('RANK', '')}/{environ['LOCAL_RANK']}"
    if rank.launcher is Launcher.SLURM and "SLURM_STEP_ID" in environ and (rank.world_size or 1) > 1:
        return f"slurm/{rank.local_rank}"
    if rank.launcher is Launcher.MPI and _includes_mpi.get():
        return f"mpi/{rank.local_rank}"
    return None


def job_facts() -> list[object]:
    """Return what the ranks of one job on this node have in common, and another job's have not."""
    facts: list[object] = [*map(os.environ.get, _JOB_VARIABLES)]
    # A new torchrun can have the same port as the orphans of a killed one, but not their log folder.
    facts.append(os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))))
    if _includes_mpi.get() and (rank := rank_if_valid()) and rank.launcher is Launcher.MPI:
        facts.append(mpi_starter())
    elif not ("MASTER_PORT" in os.environ or "SLURM_STEP_ID" in os.environ):
        facts.append(os.getppid())
    return facts


def may_be_rerun() -> bool:
    """Say whether rank 0 may have started this rank, as it does under Lightning."""
    return "LOCAL_RANK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


def ranks_seeing(visible: int) -> int:
    """Return how many ranks, at least, see the same devices as this process."""
    rank = rank_if_valid()
    seat = rank and seat_of(rank, visible)
    return max(seat.position + 1, seat.peers or 0) if seat else 1


def slurm_tasks_seeing(visible: int) -> int | None:
    """Return how many tasks see the same devices as this one, if it is a task and all of them can tell."""
    rank = rank_if_valid()
    seat = seat_of(rank, visible) if rank and rank.launcher is Launcher.SLURM else None
    return seat.peers if seat else None


def is_in_slurm_job_without_gpus() -> bool:
    return "SLURM_JOB_ID" in os.environ and not any(name in os.environ for name in _SLURM_GRANTS)
