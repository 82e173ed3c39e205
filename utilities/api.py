"""Find, reserve, list and count devices. The `*_cuda_*` functions answer for the installed torch."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from .claims.record import LEASE, RESERVATION
from .device_parser import MAX_DEVICES, parse_indices
from .exceptions import DevicesUnavailableError
from .policy.request import ALL, Request, TorchFit, parse_request
from .search import holdings
from .search.introspection import jobs_under
from .search.reservation import Reservation
from .search.scanning import count_devices, known_inventory
from .search.state import state
from .search.waiting import acquire, granted
from .vendors.base import Vendor
from .vendors.choice import cuda_vendor

if TYPE_CHECKING:
    from .search.listing import DeviceInfo


def find_ordinals(vendor: Vendor, request: Request) -> list[int]:
    """Lease devices for this process, and return their ordinals, ascending."""
    if not request.size:
        return []
    try:
        grant = granted(acquire(vendor, request._replace(needs_ordinals=True)))
    except DevicesUnavailableError:
        if request.size == ALL:
            return []
        raise
    return [device.ordinal for device in grant.devices if device.ordinal is not None]


def reserve(vendor: Vendor, request: Request) -> Reservation:
    return Reservation(granted(acquire(vendor, request)))


def list_of(vendor: Vendor) -> list[DeviceInfo]:
    from .search.listing import describe_devices, survey  # A search need not pay for dataclasses.

    return describe_devices(vendor, survey(vendor))


def release_devices() -> None:
    """End this process's own leases and reservations, and empty torch's cache on their devices.

    A claim that it has inherited, or that a job of its own runs under, stays.
    """
    with state.value.lock:
        own = list(state.value.holdings)
        with_jobs = jobs_under([holding for holding in own if holding.earmarked])
    for holding in own:
        if holding.token not in with_jobs:
            holdings.release(holding)


def find_usable_cuda_devices(
    num_devices: int = -1,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    timeout: float | None = 0,
    hold: float | None = 600,
    model: str | None = None,
) -> list[int]:
    """Return the CUDA ordinals, ascending, of GPUs that are healthy, free and proven to work.

    The driver is only touched in child processes, so fork stays safe and the mask can still change.

    Args:
        num_devices: How many, or -1 for all that are usable, which may be none.
        min_free: Memory that each must have free: bytes, "20G", "20GB" or "90%".
        allow_busy: Accept an occupied GPU when there is no better one.
        timeout: Seconds to wait in the queue. None waits without limit.
        hold: Seconds for which other callers leave the GPUs alone, so that the job can start.
        model: Words of the GPUs' name, in any case, or several names with commas.

    Raises:
        ValueError: No GPU is visible, or fewer than were asked for.
        DevicesUnavailableError: Too few are usable. It says why for each GPU.
    """
    request = parse_request(
        LEASE, num_devices, min_free=min_free, allow_busy=allow_busy, timeout=timeout, hold=hold, model=model
    )
    # A launcher that has not imported torch may be about to start any program.
    torch_fit = TorchFit.PREFERRED if "torch" in sys.modules else TorchFit.IGNORED
    return find_ordinals(cuda_vendor(), request._replace(torch_fit=torch_fit))


def reserve_cuda_devices(
    num_devices: int = 1,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    budget: int | str | None = None,
    timeout: float | None = 0,
    model: str | None = None,
) -> Reservation:
    """Reserve GPUs for a job. Every call takes fresh ones, all or nothing.

    With a `budget` of memory, each GPU is shared with other jobs that have budgets. The other
    arguments and the errors are those of `find_usable_cuda_devices`. It also raises `RuntimeError`
    where claims cannot be recorded.
    """
    request = parse_request(
        RESERVATION,
        num_devices,
        min_free=min_free,
        allow_busy=allow_busy,
        timeout=timeout,
        budget=budget,
        model=model,
    )
    return reserve(cuda_vendor(), request)


def list_cuda_devices() -> list[DeviceInfo]:
    """Return every GPU in the order of the vendor's tool, the sick and the hidden ones too.

    Nothing is claimed. Where the driver tells how a GPU is used, nothing is probed either, so one that
    fails only when it is used looks usable.
    """
    return list_of(cuda_vendor())


def num_cuda_devices() -> int:
    """Return how many devices CUDA would show under the current mask. Fork stays safe."""
    return count_devices(cuda_vendor())


def is_cuda_available() -> bool:
    """Say whether CUDA would show a device under the current mask. Fork stays safe."""
    return num_cuda_devices() > 0


def cuda_environ(devices: Iterable[int]) -> dict[str, str]:
    """Return a copy of `os.environ` whose mask gives a job the GPUs with these ordinals, in this order."""
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"cuda_environ takes a list of ordinals, such as [0, 1], not {devices!r:.60}.")
    vendor = cuda_vendor()
    inventory, listed = known_inventory(vendor), list(islice(devices, MAX_DEVICES + 1))
    if listed and inventory.problem:
        raise ValueError(f"No GPU is visible. {inventory.problem.text}")
    visible = inventory.visible
    chosen = [visible[ordinal] for ordinal in parse_indices(listed, len(visible), "cuda")] if listed else []
    claims = holdings.latest_on({device.id for device in chosen})
    return holdings.environment_for_job(claims, vendor.job_environment(inventory, chosen))
