"""Advice that a distributed job should print once, not once per rank."""

from __future__ import annotations

import logging
import os

from lightning_utilities.core.rank_zero import rank_zero_only

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def inform_on_rank_zero(message: str) -> None:
    # Lightning sets this rank for itself. Without Lightning, nobody has.
    if not hasattr(rank_zero_only, "rank"):
        rank = next(filter(str.isdecimal, (os.environ.get(name, "") for name in _RANK_VARIABLES)), "0")
        rank_zero_only.rank = int(rank)  # type: ignore[attr-defined]
    # A warning, because logging drops anything milder until it is configured.
    rank_zero_only(logging.getLogger("anydevice").warning)(message)
