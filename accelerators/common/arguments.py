"""Reading the arguments that many methods share: a device, and the search's options."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypedDict

from ...utilities.claims.record import LEASE
from ...utilities.device_parser import whole_number
from ...utilities.policy.request import DEFAULT_HOLD, Request, parse_request
from ...utilities.vendors.choice import read_name
from .lazy_torch import torch


class SearchOptions(TypedDict, total=False):
    min_free: int | str | None
    allow_busy: bool
    timeout: float | None
    hold: float | None
    model: str | None


def request_for(num_devices: int, options: SearchOptions, for_trainer: bool = False) -> Request:
    """A trainer keeps its devices until it ends, and a launcher's job has a while in which to start."""
    check_options("The search", options, SearchOptions.__annotations__)
    with_defaults: SearchOptions = {"hold": None if for_trainer else DEFAULT_HOLD, **options}
    request = parse_request(LEASE, num_devices, **with_defaults)
    return request._replace(needs_torch=True, for_trainer=for_trainer)


def check_options(receiver: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a misspelt option on every machine, and not only where it is passed on."""
    for option in given:
        if option not in known:
            raise TypeError(f"{receiver} has no option {option!r}. It has {', '.join(known)}.")


def split_device(device: object) -> tuple[str, int | None]:
    """Return the kind of a device, however it is spelt, and the index if there is one."""
    if isinstance(device, str):
        name = read_name(device)
        if len(name.indices) > 1:
            raise ValueError(f"{device!r:.60} names several devices. Give one.")
        # Under a CUDA build of torch, no backend answers to "rocm".
        return name.kind if name.suits_torch else str(name.vendor), next(iter(name.indices), None)
    if isinstance(device, torch.device):
        return device.type, device.index
    if (index := whole_number(device)) is not None:
        raise TypeError(f"The index {index} names no kind of device. Add one, as in 'cuda:{index}'.")
    raise TypeError(f"A device is a torch.device, its string or an index, not {device!r:.60}.")
