"""Whose devices an executor's tasks get."""

from __future__ import annotations

from ..utilities.exceptions import warn
from ..utilities.search.scanning import known_inventory
from ..utilities.system.host import torch_build
from ..utilities.vendors.base import Vendor
from ..utilities.vendors.choice import AUTO, CPU, candidates, torch_is_for_cpu, torch_lacks


def vendor_for(name: str) -> Vendor | None:
    """Return the vendor that a parsed name means, or None for the CPU.

    A vendor that is broken, or that was named and has no device, is returned, and a search on it raises why.
    """
    if name == CPU:
        return None
    foreign = []
    for vendor in candidates(name, for_torch=True):
        if name == AUTO and torch_lacks(vendor):
            foreign.append(vendor)  # Later, since torch may reach the same cards through DirectML.
        elif (problem := known_inventory(vendor).problem) is None or problem.is_fault:
            return vendor
    return _among_foreign(foreign) if name == AUTO else vendor


def _among_foreign(vendors: list[Vendor]) -> Vendor | None:
    vendor = next((each for each in vendors if not known_inventory(each).problem), None)
    if vendor is None:
        return None
    cause = f"torch {torch_build().version} cannot run on {vendor.name}'s GPUs"
    remedy = f"Install a {vendor.runtime} build of torch, or name the accelerator"
    if torch_is_for_cpu():
        warn(f"{cause}, so tasks run on the CPU. {remedy}: {vendor.name.lower()!r} reserves them anyway.")
        return None
    warn(f"{cause}, though each task reserves them. {remedy}: 'cpu' reserves none.")
    return vendor
