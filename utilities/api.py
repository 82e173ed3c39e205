"""Find, reserve, list and count devices. The `*_cuda_*` functions answer for the installed torch.

A launcher pays for every import on every job, so most of the search is imported only where it is used.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from .claims.record import LEASE, RESERVATION
from .device_parser import MAX_DEVICES, parse_indices
from .exceptions import DevicesUnavailableError
from .policy.models import lacks_model
from .policy.request import ALL, DEFAULT_HOLD, Request, TorchFit, parse_request
from .search.scanning import count_devices, known_inventory
from .system.children import started_ahead
from .vendors.base import Vendor
from .vendors.choice import AUTO, CPU, candidates, cpu_variables, cuda_vendor, parse_name_or_preset

if TYPE_CHECKING:
    from .search.holding import Grant
    from .search.listing import DeviceInfo
    from .search.reservation import Reservation

_Result = TypeVar("_Result")


def on_first_vendor(
    vendors: Iterable[Vendor], request: Request, search: Callable[[Vendor], _Result], cpu_option: str | None
) -> _Result:
    """Search on the first vendor that has devices, and the model. The search's own scan tells which.

    `cpu_option` is how this caller can ask for the CPU instead.
    """
    absences: dict[Vendor, str] = {}
    without_model: dict[Vendor, ValueError] = {}
    for vendor in vendors:
        if vendor in absences or vendor in without_model:
            continue
        try:
            return search(vendor)
        except ValueError as error:
            inventory = known_inventory(vendor)
            if inventory.problem and inventory.is_absent:
                absences[vendor] = inventory.problem.text
            elif lacks_model([device for device in inventory.devices if device.permitted], request.models):
                without_model[vendor] = error
            else:
                raise
    sentences = ["No GPU is visible.", *absences.values()]
    if cpu_option:
        sentences.append(f"To run on the CPU, give {cpu_option}.")
    raise next(iter(without_model.values()), ValueError(" ".join(sentences)))


def find_ordinals(vendor: Vendor, request: Request) -> list[int]:
    """Lease devices for this process, and return their ordinals, ascending."""
    if not request.size:
        return []
    try:
        grant = _search(vendor, request._replace(needs_ordinals=True))
    except DevicesUnavailableError:
        if request.size == ALL:
            return []
        raise
    return [device.ordinal for device in grant.devices if device.ordinal is not None]


def reserve(vendor: Vendor, request: Request, is_named: bool = False) -> Reservation:
    grant = _search(vendor, request)
    from .search.reservation import Reservation

    return Reservation(grant, is_named)


def _search(vendor: Vendor, request: Request) -> Grant:
    with started_ahead(vendor.scan_worker):  # Its interpreter starts while this one imports.
        from .search.waiting import acquire, granted

        return granted(acquire(vendor, request))


def reserve_devices(
    num_devices: int = 1,
    *,
    accelerator: str = AUTO,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    budget: int | str | None = None,
    timeout: float | None = 0,
    model: str | None = None,
) -> Reservation:
    """Reserve devices of any vendor for a job, as `reserve_cuda_devices` does.

    "auto" is ANYDEVICE_ACCELERATOR if that is set, else the first vendor that has devices, beginning with
    the installed torch's. "cpu" reserves nothing, and gives a job no GPU.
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
    name = parse_name_or_preset(accelerator)
    if name == CPU:
        from .search.reservation import NoDevices

        return NoDevices(cpu_variables())
    vendors = candidates(name, for_torch=True)
    return on_first_vendor(
        vendors, request, lambda vendor: reserve(vendor, request, is_named=name != AUTO), 'accelerator="cpu"'
    )


def list_devices(accelerator: str | None = None) -> list[DeviceInfo]:
    """Return the devices of one accelerator or of all, as `list_cuda_devices` does. The CPU is not listed."""
    from .search.overview import devices_in, survey_all, survey_named

    return devices_in(
        survey_all() if accelerator is None else survey_named(parse_name_or_preset(accelerator))
    )


def release_devices() -> None:
    """End this process's own leases and reservations, and empty torch's cache on their devices.

    A claim stays if it was inherited, or while a job runs in an environment that was made for it.
    """
    from .search import holdings, introspection

    for holding in introspection.without_jobs():
        holdings.release(holding)


def find_usable_cuda_devices(
    num_devices: int = -1,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    timeout: float | None = 0,
    hold: float | None = DEFAULT_HOLD,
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
    from .search.listing import describe_devices, survey

    return describe_devices(cuda_vendor(), survey(cuda_vendor()))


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
    from .search import holdings

    claims = holdings.latest_on({device.id for device in chosen})
    return holdings.environment_for_job(claims, vendor.job_environment(inventory, chosen))
