"""Advice that a distributed job should print once, not once per rank."""

from __future__ import annotations

import logging

from lightning_utilities.core.rank_zero import rank_zero_only

from ..utilities.launchers import current_rank


def inform_on_rank_zero(message: str) -> None:
    # Lightning knows the ranks that it spawned, but takes all of MPI's for rank 0.
    if not getattr(rank_zero_only, "rank", 0) and _is_first_by_launcher():
        logging.getLogger("anydevice").warning(message)  # Logging drops anything milder until configured.


def _is_first_by_launcher() -> bool:
    try:
        rank = current_rank()
    except ValueError:  # Whoever needs the rank reports that.
        return True
    return not (rank and (rank.global_rank or rank.local_rank))
