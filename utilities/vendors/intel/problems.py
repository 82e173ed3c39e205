"""Why no GPU is visible, and what the user should know about those that are."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ...system.children import Message
from ...system.host import SYSTEM_LOG
from ..device import Device, Problem, ProblemKind
from . import masks
from .masks import HIERARCHY, MASK, NO_DEVICE, SELECTOR
from .readings import hides_use, place_of

INTEGRATED_IS_LEFT_OUT = f"torch leaves out an integrated GPU beside a card; {MASK} can show it alone."
HIDDEN_USE_REMEDY = "Give the user CAP_PERFMON or update the driver, until `xpu-smi stats` shows used memory."


def none_shown(core: Message, devices: Sequence[Device]) -> Problem:
    """Explain why torch would have none of the devices, if there are any."""
    if core.get("absent"):
        remedy = "Install Intel's GPU driver and Level Zero (libze-intel-gpu1 and libze1)."
        return Problem(ProblemKind.ABSENT, f"No Intel driver is installed. {remedy}")
    if (odd := masks.odd_entry()) is not None and devices and not core.get("hung"):
        return mistyped(f"Level Zero cannot read {odd!r:.60}")
    if "error" in core:
        return broken(core)
    if not devices:
        remedy = "Install libze-intel-gpu1, and check that the user may open /dev/dri/renderD*."
        return Problem(ProblemKind.ABSENT, f"Level Zero finds no Intel GPU. {remedy}")
    if core["devices"]:
        order = f"{SELECTOR} counts only the devices that {MASK} leaves"
        text = f"torch has no GPU under {masks.masks_in_force()}: {order}. `sycl-ls` shows what is left."
        return Problem(ProblemKind.MASKED, text, mistyped=masks.selected_indices() != set())
    if masks.mask_entries() == [NO_DEVICE]:
        return Problem(ProblemKind.MASKED, f"{MASK}={NO_DEVICE} hides every GPU. Unset it, or give indices.")
    if masks.mask_entries():
        return mistyped(f"it names none of the GPUs, and card.tile needs {HIERARCHY}=COMPOSITE")
    return broken({"error": "Sysman knows GPUs that Level Zero does not offer"})


def mistyped(cause: str) -> Problem:
    text = f"{MASK}={os.environ[MASK]!r:.80} gives no GPU: {cause}. Unset it, or give indices, as in 0,1."
    return Problem(ProblemKind.MASKED, text, mistyped=True)


def broken(answer: Message) -> Problem:
    remedy = f"See what `xpu-smi discovery` and {SYSTEM_LOG} say; a GPU may need a reset."
    text = f"Intel's driver is installed but does not work ({answer['error']}). {remedy}"
    return Problem(ProblemKind.BROKEN, text, hung=bool(answer.get("hung")))


def unmatched(cause: str) -> Problem:
    under = f" under {in_force}" if (in_force := masks.masks_in_force()) else ""
    remedy = f"Choose GPUs with {MASK} alone, before torch starts, or use an XPU build of torch 2.9 or later."
    return Problem(
        ProblemKind.BROKEN, f"torch's numbers for the Intel GPUs are unknown{under}: {cause}. {remedy}"
    )


def warnings(visible: Sequence[Device]) -> Iterator[str]:
    if any(place_of(device).tiles > 1 and place_of(device).tile is None for device in visible):
        yield (
            f"Under {HIERARCHY}=COMPOSITE whole cards are claimed, which does not keep off a job that claims "
            "their tiles. Give that variable one value for all jobs on this machine."
        )
    if len({place_of(device).driver for device in visible} - {None}) > 1:
        yield (
            f"These GPUs belong to two drivers, and an index in {MASK} shows one of each. "
            "Use torch 2.7 or later, which keeps to one driver."
        )
    if len(visible) > 1 and (blind := [device.label for device in visible if hides_use(device)]):
        yield (
            f"The driver does not say how much memory is in use on {', '.join(blind)}, so a job that was "
            f"started without anydevice may go unseen. {HIDDEN_USE_REMEDY}"
        )
