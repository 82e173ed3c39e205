"""Which devices are this process's, alone or as one of the ranks on a node."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...utilities.api import find_ordinals
from ...utilities.exceptions import warn, warn_once
from ...utilities.launchers.ranks import Rank, current_rank
from ...utilities.launchers.schedulers import ray_withholds_gpus
from ...utilities.launchers.seats import Seat, seat_of
from ...utilities.policy.request import ALL, Request
from ...utilities.search.scanning import known_inventory
from ...utilities.system.forks import PerProcess
from ...utilities.units import plural
from ...utilities.vendors.choice import given_indices
from ...utilities.vendors.narrowing import ids_from_before
from ..common.backend import Backend


class Share(NamedTuple):
    own: list[int]
    needed: list[int]  # Those that must stay visible. Code in a rank expects its device at the local rank.
    selected_by: Backend | None = None  # The accelerator whose `select_devices` took it.


latest: PerProcess[dict[str, Share]] = PerProcess(dict)  # By the backend's name.


@contextmanager
def given_back_on_error() -> Iterator[None]:
    """Give back what is taken inside the block if that raises, as it does on Ctrl-C."""
    from ...utilities.search import own_claims

    before = dict(latest.value)
    try:
        with own_claims.undone_on_error():
            yield
    except BaseException:
        latest.value = before
        raise


def visible_indices(backend: Backend) -> list[int]:
    """A job on a backend that has no mask sees every device, and is told which are its own."""
    return list((not backend.masks and given_indices(backend.name())) or range(backend.auto_device_count()))


def take_share(backend: Backend, request: Request) -> Share:
    """Claim `request.size` devices for this process. Ranks that see the same ones search together."""
    # A rank keeps what it has, since the others may not be there to search with it again.
    if kept := share_of_rank(backend):
        if request.size > len(kept.own):
            raise ValueError(
                f"This rank has taken {plural(len(kept.own), 'device')} for as long as it lives. "
                f"Ask for all {request.size} in the first call."
            )
        return kept if request.size == ALL else kept._replace(own=kept.own[: request.size])
    if seat := _checked_seat(backend):
        share = _share_at(seat, backend, request)
    else:
        found = find(backend, request)
        share = Share(found, found)
    latest.value[backend.name()] = share
    return share


def share_of_rank(backend: Backend) -> Share | None:
    """Return what this process has taken, if it is a rank."""
    return latest.value.get(backend.name()) if _rank_beside_local_others() else None


def find(backend: Backend, request: Request, fewest: int = 1) -> list[int]:
    """Search as for one job. Even a search for all raises, with the reasons, if it finds under `fewest`."""
    if ray_withholds_gpus():
        raise ValueError(
            "Ray manages this node's GPUs and gave this task none, so it may give any of them to another. "
            "Ask Ray for them with num_gpus, or use the CPU's accelerator."
        )
    vendor = backend.vendor_for(request)
    if ids_from_before(vendor) and request.size > (visible := backend.auto_device_count()):
        raise ValueError(
            f"{request.size} devices were requested, but an earlier call has hidden all but {visible} from "
            f"this process. Make that call select_devices({request.size})."
        )
    if request.size == ALL and len(visible_indices(backend)) == fewest:  # There is no choice.
        request = request._replace(size=fewest)
    found = find_ordinals(vendor, request)
    return found if len(found) >= fewest else find_ordinals(vendor, request._replace(size=fewest, timeout=0))


def local_index(backend: Backend) -> int | None:
    """Return this rank's index without a search, or None if it has no other rank beside it."""
    if kept := share_of_rank(backend):
        return kept.own[0]
    seat = _checked_seat(backend)
    return None if seat is None else visible_indices(backend)[seat.position]


def warn_if_shared(backend: Backend, index: int) -> None:
    """Warn if the index that a rank was given may be the other ranks' too."""
    rank, kept = _rank_beside_local_others(), share_of_rank(backend)
    seat = seat_of(rank, backend.auto_device_count()) if rank and not (kept and index in kept.own) else None
    # get_accelerator(f"cuda:{local_rank}") is right. If all give one index, all but one of them warn.
    if seat and seat.peers != 1 and (seat.peers or seat.position) and index != seat.position:
        warn_once(
            f"Local rank {seat.position} was told to use {backend.name()}:{index}. If all on this node were, "
            "they share that device. Leave the index out, and each gets its own."
        )


def _share_at(seat: Seat, backend: Backend, request: Request) -> Share:
    if seat.peers and not seat.may_share:
        size = ALL if request.size == ALL else request.size * seat.peers
        found = find(backend, request._replace(size=size), seat.peers)
        each = len(found) // seat.peers
        own = found[seat.position * each : (seat.position + 1) * each]
        return Share(own, found if each == 1 else own)
    # The ranks cannot search together, for want of their number.
    visible = visible_indices(backend)
    if request.size == 1:
        if not seat.may_share:
            device = known_inventory(backend.vendor_for(request)).visible[seat.position]
            find(backend, request._replace(among={device.id}))
        return Share([visible[seat.position]], visible)
    if request.size not in (ALL, len(visible)):
        raise ValueError(
            f"The launcher does not tell how many ranks see these devices, so they cannot take "
            f"{request.size} each. Set LOCAL_WORLD_SIZE, or give each rank a mask of its own."
        )
    found = find(backend, request)  # Lightning runs a script again in each rank, and this is its first line.
    return Share(found, found)


def _rank_beside_local_others() -> Rank | None:
    rank = current_rank()
    is_alone = rank is None or rank.local_rank is None or (rank.local_size == 1 and not rank.local_rank)
    return None if is_alone else rank


def _checked_seat(backend: Backend) -> Seat | None:
    """Raises if ranks would share a device that the user has not asked Slurm to share."""
    rank, name = _rank_beside_local_others(), backend.name()
    visible = len(visible_indices(backend)) if rank else 0
    seat = seat_of(rank, visible) if rank and visible else None
    if rank is None or seat is None:
        return None
    remedy = "To give each task its own, ask Slurm for --gpus-per-task, without --gpu-bind."
    if seat.is_badly_bound:
        raise RuntimeError(
            f"Under this step's GPU binding, two tasks on this node may get one GPU. {remedy} "
            "To share, name each task's GPU, as with --gpu-bind map_gpu:0,0,1,1."
        )
    if seat.may_share:
        warn(
            f"Under this step's GPU binding, task {rank.local_rank} may share {name}:{seat.position} with "
            f"another. {remedy}"
        )
    elif (ranks := max(seat.position + 1, seat.peers or 0)) > visible:
        raise RuntimeError(
            f"{ranks} ranks on this node would share {plural(visible, f'{name} device')} (this is local "
            f"rank {rank.local_rank}, by {rank.launcher.value}). Start at most {visible} per node, or make "
            "more devices visible. Where each rank sees only a device of its own, set LOCAL_RANK=0."
        )
    return seat
