"""Find, reserve, list and count devices. The `*_cuda_*` functions answer for the installed torch.

A launcher pays for every import on every job, so the search is imported only once a worker is starting up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from .exceptions import DevicesUnavailableError
from .system.children import started_ahead
from .vendors import cuda_scan_worker

if TYPE_CHECKING:
    from .policy.request import Request
    from .search.listing import DeviceInfo
    from .search.own_claims import Claim
    from .search.reservation import Reservation
    from .vendors.base import Vendor

_Result = TypeVar("_Result")


def search(vendor: Vendor, request: Request, answer: Callable[[Claim], _Result]) -> _Result:
    """Claim devices, and return the caller's `answer`. An error or Ctrl-C undoes the claim."""
    with contextlib.ExitStack() as head_start:
        # The workers start up while this process imports the rest.
        head_start.enter_context(started_ahead(vendor.scan_worker))
        head_start.enter_context(started_ahead(vendor.probe_worker, request.spare_probes))
        from .search.acquiring import acquire, claim_or_raise
        from .search.own_claims import undone_on_error

        with undone_on_error(), head_start.pop_all():
            return answer(claim_or_raise(acquire(vendor, request)))


def find_ordinals(vendor: Vendor, request: Request) -> list[int]:
    """Lease devices for this process, and return their ordinals, ascending."""
    if not request.size:
        return []
    try:
        return search(vendor, request._replace(needs_ordinals=True), _ordinals)
    except DevicesUnavailableError:
        if request.size < 0:  # All that are usable may be none.
            return []
        raise


def _ordinals(claim: Claim) -> list[int]:
    return [device.ordinal for device in claim.devices if device.ordinal is not None]


def release_devices() -> None:
    """End this process's own claims, and empty torch's cache on the devices that it has had.

    A claim stays if it was inherited, or while a job that was started under it runs. Tensors that are still
    alive keep their memory, so call this again once they are gone.
    """
    from .search import own_claims

    earlier = set(own_claims.state.value.released.values())
    for claim in own_claims.without_jobs():
        claim.release()
    for claim in earlier:
        claim.empty_cache()


def find_usable_cuda_devices(
    num_devices: int = -1,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    timeout: float | None = 0,
    hold: float | None = 600,
    model: str | None = None,
) -> list[int]:
    """Lease GPUs that are healthy, free and proven to work, and return their CUDA ordinals, ascending.

    The driver is only touched in child processes, so fork stays safe and the mask can still change.

    Args:
        num_devices: How many, or -1 for all that are usable, which may be none.
        min_free: Memory that each must have free: bytes, "20G", "20GB" or "90%".
        allow_busy: Accept an occupied GPU when there is no better one, but never a reserved one.
        timeout: How long to wait in the queue: seconds, "30m", or None for no limit.
        hold: The time in which to start. After it, the lease lasts while anything computes on the GPU.
            None keeps it until the process ends, and 0 only looks.
        model: Whole words of the GPUs' name, in any case, or several names with commas: "a100 80gb, L40S".

    Raises:
        ValueError: No GPU is visible, fewer than were asked for, or none of that model.
        DevicesUnavailableError: Too few are usable. It says why for each GPU.
        RuntimeError: Claims cannot be recorded.
    """
    with started_ahead(cuda_scan_worker()):
        from .claims.record import LEASE
        from .policy.request import parse_request
        from .vendors.choice import cuda_vendor

        request = parse_request(LEASE, num_devices, min_free, allow_busy, timeout, model, hold=hold)
        return find_ordinals(cuda_vendor(), request)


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
    arguments and the errors are those of `find_usable_cuda_devices`.
    """
    from .claims.record import RESERVATION
    from .policy.request import parse_request
    from .search.reservation import Reservation
    from .vendors.choice import cuda_vendor

    request = parse_request(RESERVATION, num_devices, min_free, allow_busy, timeout, model, budget=budget)
    return search(cuda_vendor(), request, Reservation)


def list_cuda_devices() -> list[DeviceInfo]:
    """Return every GPU in the order of the vendor's tool, the sick and the hidden ones too.

    Nothing is claimed. Where the driver tells how a GPU is used, nothing is probed either, so one that
    fails only when it is used looks usable.
    """
    from .search.listing import describe_devices, survey
    from .vendors.choice import cuda_vendor

    return describe_devices(cuda_vendor(), survey(cuda_vendor()))


def num_cuda_devices() -> int:
    """Return how many devices CUDA would show under the current mask. Fork stays safe."""
    from .search.scanning import count_devices
    from .vendors.choice import cuda_vendor

    return count_devices(cuda_vendor())


def is_cuda_available() -> bool:
    """Say whether CUDA would show a device under the current mask. Fork stays safe."""
    return num_cuda_devices() > 0


def cuda_environ(devices: Iterable[int]) -> dict[str, str]:
    """Return a copy of `os.environ` whose mask gives a job the GPUs with these ordinals, in this order."""
    from .device_parser import MAX_DEVICES, parse_indices
    from .search import own_claims, scanning
    from .vendors.choice import cuda_vendor

    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"cuda_environ takes a list of ordinals, such as [0, 1], not {devices!r:.60}.")
    vendor = cuda_vendor()
    inventory, listed = scanning.known_inventory(vendor), list(islice(devices, MAX_DEVICES + 1))
    if listed and inventory.problem:
        raise ValueError(f"No GPU is visible. {inventory.problem}")
    visible = inventory.visible
    chosen = [visible[ordinal] for ordinal in parse_indices(listed, len(visible), "cuda")] if listed else []
    claims = own_claims.latest_on({device.id for device in chosen})
    return own_claims.environment_for_job(claims, own_claims.masks_for_job(vendor, inventory, chosen))
