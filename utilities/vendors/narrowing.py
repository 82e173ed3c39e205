"""Hiding from this process the devices that it was not given, as `anydevice run` does for a job."""

import os
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from .base import ACCELERATOR_VARIABLE, Vendor
from .device import Inventory


class _Narrowing(NamedTuple):
    ids_from_before: Set[str]
    variables: dict[str, str]
    replaced: dict[str, str]  # The earlier values of those that were set.

    def is_in_force(self) -> bool:
        return all(os.environ.get(name) == value for name, value in self.variables.items())


_narrowings: dict[str, _Narrowing] = {}  # By vendor. A forked child has the same mask, and keeps this.


def narrow(vendor: Vendor, inventory: Inventory, ordinals: Sequence[int]) -> None:
    """Make the devices with these ascending ordinals the only ones. The driver must not have started."""
    variables = vendor.job_environment(inventory, [inventory.visible[ordinal] for ordinal in ordinals])
    variables.pop(ACCELERATOR_VARIABLE, None)
    replaced = {name: value for name, value in without_narrowing(os.environ).items() if name in variables}
    before = ids_from_before(vendor) or {device.id for device in inventory.devices if device.permitted}
    os.environ.update(variables)
    _narrowings[vendor.name] = _Narrowing(before, variables, replaced)


def ids_from_before(vendor: Vendor) -> Set[str]:
    """Return the ids that the mask permitted before `narrow`. There are none if its mask is not in force."""
    narrowing = _narrowings.get(vendor.name)
    return narrowing.ids_from_before if narrowing and narrowing.is_in_force() else frozenset()


def without_narrowing(given: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of an environment as it would be without `narrow`."""
    environment = dict(given)
    for narrowing in filter(_Narrowing.is_in_force, _narrowings.values()):
        for name in narrowing.variables:
            environment.pop(name, None)
        environment |= narrowing.replaced
    return environment
