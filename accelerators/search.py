"""`find_usable_devices`: on CUDA, and for backends that can tell no more than a device's free memory."""

from __future__ import annotations

import time
from typing import Protocol

from ..utilities.api import find_ordinals
from ..utilities.claims.record import LEASE
from ..utilities.device_parser import parse_count
from ..utilities.exceptions import DevicesUnavailableError, ImpossibleRequestError
from ..utilities.policy.models import is_of_model, parse_models
from ..utilities.policy.request import TorchFit, parse_request
from ..utilities.units import Size, format_bytes, parse_seconds, parse_size, plural
from ..utilities.vendors.choice import cuda_vendor
from ..utilities.vendors.device import Device
from .descriptions import DeviceMemory, DeviceProperties
from .options import SearchOptions, check_options

_POLL_SECONDS = 0.25


class _Backend(Protocol):
    def name(self) -> str: ...
    def unavailable_reason(self) -> str | None: ...
    def memory(self, device: int) -> DeviceMemory: ...
    def properties(self, device: int) -> DeviceProperties: ...


def find_on_cuda(num_devices: int, options: SearchOptions, *, keeps_own: bool = False) -> list[int]:
    """Lease GPUs that the installed torch can run on. `keeps_own` prefers this thread's last answer."""
    check_options("The search", options, SearchOptions.__annotations__)
    with_defaults: SearchOptions = {"hold": 600, **options}
    request = parse_request(LEASE, num_devices, **with_defaults)
    return find_ordinals(cuda_vendor(), request._replace(keeps_own=keeps_own, torch_fit=TorchFit.REQUIRED))


def find_by_free_memory(
    backend: _Backend,
    candidates: list[int],
    num_devices: int,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    timeout: float | None = 0,
    hold: float | None = 600,
    model: str | None = None,
) -> list[int]:
    """Return the first candidates that have `min_free`, ascending. `allow_busy` and `hold` do nothing."""
    count, visible = parse_count(num_devices), len(candidates)
    needed = None if min_free is None else parse_size(min_free, "min_free")
    give_up = time.monotonic() + parse_seconds(timeout, "timeout")
    parse_seconds(hold, "hold")
    models = parse_models(model)
    if count == 0:
        return []
    if not visible:
        raise ValueError(f"No {backend.name()} device is visible. {backend.unavailable_reason()}")
    if models:
        candidates = _of_models(backend, candidates, models, abs(count))
    if count > visible:
        raise ValueError(
            f"{count} {backend.name()} devices were requested and {visible} visible. Ask for fewer."
        )
    if needed is None or needed == Size():
        return sorted(candidates if count == -1 else candidates[:count])
    while True:
        memory = [backend.memory(index) for index in range(visible)]
        shortfalls = [_shortfall(figures, needed) for figures in memory]
        usable = [index for index in candidates if shortfalls[index] is None]
        if len(usable) >= abs(count):
            return sorted(usable if count == -1 else usable[:count])
        possible = sum(_could_fit(memory[index], needed) for index in candidates) >= abs(count)
        if not possible or time.monotonic() >= give_up:
            break
        time.sleep(_POLL_SECONDS)
    if count == -1:
        return []
    reasons: dict[int | str, str] = {index: text or "usable" for index, text in enumerate(shortfalls)}
    lines = [
        f"{plural(count, 'device')} requested and {len(usable)} usable.",
        *(f"  {backend.name()}:{index}  {text}" for index, text in reasons.items()),
        "Lower min_free, or wait with timeout=." if possible else "Lower min_free, or leave it out.",
    ]
    raise (DevicesUnavailableError if possible else ImpossibleRequestError)("\n".join(lines), reasons)


def _of_models(backend: _Backend, candidates: list[int], models: tuple[str, ...], fewest: int) -> list[int]:
    names = {index: backend.properties(index).name for index in candidates}
    found = [index for index, name in names.items() if is_of_model(Device(str(index), name=name), models)]
    if len(found) < fewest:
        raise ValueError(
            f"Too few {backend.name()} devices are a {' or '.join(map(repr, models))}. "
            f"Choose among: {', '.join(map(str, names.values()))}."
        )
    return found


def _shortfall(memory: DeviceMemory, needed: Size) -> str | None:
    wanted = needed.of(memory.total)
    if memory.free is None or wanted is None:
        return "its free memory is unknown, so min_free cannot be checked"
    return None if memory.free >= wanted else f"{format_bytes(memory.free)} free, and {needed} is needed"


def _could_fit(memory: DeviceMemory, needed: Size) -> bool:
    return memory.free is not None and (needed.of(memory.total) or 0) <= (memory.total or 0)
