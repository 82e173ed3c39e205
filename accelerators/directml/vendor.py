"""DirectML's adapters for the search. Their mask has a notation of its own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ...utilities.system.children import Message
from ...utilities.vendors.base import ACCELERATOR_VARIABLE
from ...utilities.vendors.device import Device, Inventory
from ..common.backend import Backend
from ..placement.vendor import GenericVendor
from . import dxcore, package


class DirectMLVendor(GenericVendor):
    masks = (package.MASK,)

    def identify(self, backend: Backend) -> list[dict[str, Any]]:
        """An adapter's id is its place in the list without a mask."""
        adapters, count = dxcore.hardware_adapters(), backend.auto_device_count()
        places = _places_in_mask(adapters, count)
        if places is None:
            places, adapters = list(range(count)), adapters if len(adapters) == count else ()
        found: dict[int, dict[str, Any]] = {
            place: {"name": adapter.name, "integrated": adapter.integrated}
            for place, adapter in enumerate(adapters)
        }
        for ordinal, place in enumerate(places):
            found.setdefault(place, {})["ordinal"] = ordinal
        return [{"id": f"DIRECTML-{place}", "number": place, **found[place]} for place in sorted(found)]

    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        # torch-directml reads only the entries that a comma follows.
        mask = "".join(f"{device.number}," for device in devices) or "-1,"
        return {package.MASK: mask, ACCELERATOR_VARIABLE: self.name}

    def has_started(self) -> bool:
        return package.is_imported()

    def _trusts(self, introduction: Message, instance: Backend) -> bool:
        return True  # Counting here would import the package, which reads the mask for good.


def _places_in_mask(adapters: Sequence[dxcore.Adapter], count: int) -> list[int] | None:
    """Return each ordinal's place, or None if no mask is in force."""
    entries = os.environ.get(package.MASK, "").split(",")[:-1]
    named = dict.fromkeys(int(entry) for entry in entries if entry.strip().isdecimal())
    places = [place for place in named if not adapters or place < len(adapters)]
    if len(places) != count:
        return None
    if adapters and count > 1:
        # The package keeps the mask's order on Windows, and its build for WSL has reversed it.
        names = [dxcore.clean_name(package.load().module.device_name(index)) for index in range(count)]
        if names != [adapters[place].name for place in places]:
            places.reverse()
    return places
