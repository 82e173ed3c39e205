"""Find GPUs for this process or for the job that it is about to start."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from .device_parser import MAX_DEVICES, parse_indices
from .exceptions import DevicesUnavailableError
from .policy.request import LEASE, parse_request
from .search import holdings
from .search.counting import visible_inventory
from .search.waiting import acquire_or_raise
from .vendors.nvidia.job_mask import job_variables


def find_usable_cuda_devices(
    num_devices: int = -1,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    timeout: float | None = 0,
    hold: float | None = 600,
) -> list[int]:
    """Return the CUDA ordinals, ascending, of GPUs that are healthy, free and proven to work.

    The driver is only touched in child processes, so fork stays safe and the mask can still change.

    Args:
        num_devices: How many, or -1 for all that are usable, which may be none.
        min_free: Memory that each must have free: bytes, "20G", "20GB" or "90%".
        allow_busy: Accept an occupied GPU when there is no better one.
        timeout: Seconds to wait in the queue. None waits without limit.
        hold: Seconds for which other callers leave the GPUs alone, so that the job can start.

    Raises:
        ValueError: No GPU is visible, or fewer than were asked for.
        DevicesUnavailableError: Too few are usable. It says why for each GPU.
    """
    request = parse_request(LEASE, num_devices, min_free, allow_busy, timeout, hold=hold)
    if not request.size:
        return []
    try:
        grant = acquire_or_raise(request._replace(needs_ordinals=True))
    except DevicesUnavailableError:
        if request.size == -1:
            return []
        raise
    return [gpu.ordinal for gpu in grant.gpus if gpu.ordinal is not None]


def cuda_environ(devices: Iterable[int]) -> dict[str, str]:
    """Return a copy of `os.environ` whose mask gives a job the GPUs with these ordinals, in this order."""
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"cuda_environ takes a list of ordinals, such as [0, 1], not {devices!r:.60}.")
    inventory, listed = visible_inventory(), list(islice(devices, MAX_DEVICES + 1))
    if listed and inventory.problem:
        raise ValueError(f"No GPU is visible. {inventory.problem}")
    visible = inventory.visible
    gpus = [visible[ordinal] for ordinal in parse_indices(listed, len(visible), "cuda")] if listed else []
    return holdings.environment_for_job(
        holdings.latest_on({gpu.uuid for gpu in gpus}), job_variables(inventory, gpus)
    )
