"""Which vendors a listing covers."""

from __future__ import annotations

from ..policy.plan import Plan
from ..vendors.base import Vendor
from ..vendors.choice import CPU, candidates, installed_hardware, installed_others
from ..vendors.device import ProblemKind
from .listing import survey


def survey_all() -> dict[Vendor, Plan]:
    surveys = {vendor: survey(vendor) for vendor in installed_hardware()}
    # Each plug-in costs an import of torch, which a machine with NVIDIA's or AMD's GPUs is spared.
    has_cuda = any(plan.inventory.devices for vendor, plan in surveys.items() if vendor.accelerator == "cuda")
    return surveys | {vendor: survey(vendor) for vendor in installed_others(plugins=not has_cuda)}


def survey_named(name: str) -> dict[Vendor, Plan]:
    """Survey the vendor on which a search under this parsed name would run."""
    if name == CPU:
        return {}
    surveys: dict[Vendor, Plan] = {}
    for vendor in candidates(name):
        plan = surveys[vendor] = surveys.get(vendor) or survey(vendor)
        if plan.inventory.problem is None or plan.inventory.problem.kind is not ProblemKind.ABSENT:
            break
    return {vendor: plan}
