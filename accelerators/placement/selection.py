"""`Accelerator.select_devices`: take devices, hide the others, and make the first the default."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from ...utilities.exceptions import warn_once
from ...utilities.policy.request import Request
from ...utilities.search.scanning import known_inventory
from ...utilities.vendors.narrowing import ids_from_before, narrow
from ..common.arguments import SearchOptions, request_for
from ..common.backend import Backend
from .shares import given_back_on_error, latest, share_of_rank, take_share, warn_if_shared

if TYPE_CHECKING:
    import torch

_lock = threading.Lock()
_selected_in_threads: set[str] = set()  # The backends of which a thread other than the main one has ordinals.


class Selection:
    """One accelerator's default index: the one that the user named, or the one that was selected."""

    def __init__(self, named: int | None = None) -> None:
        self.named = self.default = named
        self._by_thread: dict[threading.Thread, int | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_thread": {}}

    def make_default(self, index: int | None) -> None:
        """Threads that share an accelerator and chose different devices each keep to their current one."""
        with _lock:
            alive = {thread: theirs for thread, theirs in self._by_thread.items() if thread.is_alive()}
            self._by_thread = alive | {threading.current_thread(): index}
            self.default = index if len(set(self._by_thread.values())) == 1 else None


def select_devices(
    backend: Backend, selection: Selection, count: int, options: SearchOptions
) -> list[torch.device]:
    request = request_for(count, options, for_trainer=True)
    if not request.size:
        raise ValueError("select_devices needs at least one device. Give a count, or -1 for all usable ones.")
    with given_back_on_error():
        devices = [backend.device(index) for index in _indices(backend, selection.named, request, options)]
        backend.setup_device(devices[0])
    selection.make_default(devices[0].index)
    return devices


def _indices(backend: Backend, named: int | None, request: Request, options: SearchOptions) -> list[int]:
    if backend.device_type == "cpu":  # Any number of ranks may share it.
        return backend.find_usable_devices(request.fewest, **options)
    if named is None:
        return _take_and_narrow(backend, request)
    if request.fewest > 1:
        raise ValueError(
            f"{backend.name()}:{named} names one device, not {request.size}. Leave out the index."
        )
    warn_if_shared(backend, named)
    return [named]


def _take_and_narrow(backend: Backend, request: Request) -> list[int]:
    vendor, name = backend.vendor_for(request), backend.name()
    if threading.current_thread() is not threading.main_thread() and not share_of_rank(backend):
        with _lock:
            if ids_from_before(vendor):
                raise RuntimeError(
                    "The main thread has selected its devices and hidden the others, so none is left for "
                    "this thread. Select only in the threads, or deal out the main one's select_devices(n)."
                )
            _selected_in_threads.add(name)
    share = take_share(backend, request)._replace(selected_by=backend)
    if vendor.masks and len(share.needed) < backend.auto_device_count():
        with _lock:
            if name not in _selected_in_threads and not vendor.has_started():
                narrow(vendor, known_inventory(vendor), share.needed)
                known_inventory(vendor, usage=True)  # One scan for all that setting the device up will ask.
                renumbered = [share.needed.index(index) for index in share.own]
                share = share._replace(own=renumbered, needed=list(range(len(share.needed))))
            elif backend.device_type != "privateuseone":  # No framework takes such a device unasked.
                warn_once(
                    f"{name}:{share.own[0]} is selected, but the other devices can no longer be hidden. Code "
                    f"that takes {name}:0 or every device, as Hugging Face's does, will miss it. Select in "
                    f"the main thread, before anything starts {vendor.runtime}, as is_available() does."
                )
    latest.value[name] = share
    return share.own
