"""Which device a rank of a distributed job should take."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from ..utilities.exceptions import warn
from ..utilities.launchers import current_rank
from ..utilities.launchers.searching import searching_rank
from ..utilities.launchers.seats import Seat, seat_of
from ..utilities.units import plural


def local_index(backend: str, visible: int, environ: Mapping[str, str] = os.environ) -> int | None:
    """Return this rank's index, or None if it has no other rank beside it. Raises if ranks would share."""
    seat = _checked_seat(backend, visible, environ)
    return None if seat is None else seat.position


def searched_index(
    backend: str, visible: int, find: Callable[[int], list[int]], *, must_search: bool = False
) -> int | None:
    """Do as `local_index`, but let ranks that have devices to spare `find` the usable ones.

    With `must_search` they search even where they need every device.
    """
    seat = _checked_seat(backend, visible, os.environ)
    if seat is None:
        return None
    if seat.peers is None or seat.may_share or (seat.peers == visible and not must_search):
        return seat.position
    if searching_rank() or seat.peers == 1:
        return find(seat.peers)[seat.position]
    # MPI's ranks are rivals in a search, and only on CUDA does a lease keep rivals apart.
    return find(1)[0] if backend == "cuda" else seat.position


def _checked_seat(backend: str, visible: int, environ: Mapping[str, str]) -> Seat | None:
    rank = current_rank(environ) if visible else None
    if rank is None or (rank.local_size == 1 and not rank.local_rank):
        return None
    seat = seat_of(rank, visible, environ)
    if seat is None:
        return None
    if seat.may_share:
        warn(
            f"Under this step's GPU binding, task {rank.local_rank} may share {backend}:{seat.position} with "
            "another. To give each task its own, ask Slurm for --gpus-per-task, without --gpu-bind."
        )
    elif (ranks := max(seat.position + 1, seat.peers or 0)) > visible:
        raise RuntimeError(
            f"{ranks} ranks on this node would share {plural(visible, f'{backend} device')} (this is local "
            f"rank {rank.local_rank}, by {rank.launcher.value}). Start at most {visible} per node, or make "
            "more devices visible. Where each rank sees only a device of its own, set LOCAL_RANK=0."
        )
    return seat
