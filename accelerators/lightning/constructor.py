"""What the constructors of `Trainer` and `Fabric` hand on to Lightning's."""

from __future__ import annotations

from typing import Any

from ..registry import AcceleratorRegistry
from .arguments import choose_arguments

DEFAULTS = {"accelerator": "auto", "devices": "auto", "precision": None, "strategy": "auto", "plugins": None}


def resolve(package: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with the five that concern hardware chosen, unless they are Lightning's affair."""
    hardware = {name: given.get(name, default) for name, default in DEFAULTS.items()}
    if _is_lightnings(package, hardware["accelerator"], hardware["strategy"]):
        return given
    if given.get("num_nodes", 1) != 1 and hardware["strategy"] == "auto":
        hardware["strategy"] = "ddp"
    top = package.__name__.partition(".")[0]
    return given | choose_arguments({top: package.__name__}, **hardware)


def _is_lightnings(package: Any, accelerator: Any, strategy: Any) -> bool:
    """Say whether the hardware is of a kind that only Lightning knows, or a strategy already holds it."""
    theirs = package.accelerators
    holds = ("accelerator", "parallel_devices", "_root_device")
    if isinstance(accelerator, theirs.Accelerator) or any(getattr(strategy, name, None) for name in holds):
        return True
    if not isinstance(accelerator, str):
        return False
    if accelerator == "auto":
        return bool(theirs.XLAAccelerator.is_available())
    registry = getattr(theirs, "AcceleratorRegistry", None) or theirs.ACCELERATOR_REGISTRY
    return accelerator in registry and accelerator not in AcceleratorRegistry
