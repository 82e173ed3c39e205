"""Why ROCm shows no GPU, and what to do about it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...system.children import Message
from ...system.host import IS_WINDOWS, is_wsl, torch_build
from ..device import Problem, ProblemKind
from .kfd import Node, denied_files
from .masks import NO_DEVICE, ROCR_MASK, hip_mask_name, is_meant_for_nvidia

UNKNOWN_TO_ROCM = "Not every GPU is one that this ROCm knows. See what rocminfo says."


def no_access(nodes: Sequence[Node]) -> Problem:
    if denied := denied_files(nodes):
        remedy = f"Join the group that owns it (ls -l {denied[0]}; usually render) and log in again."
        return Problem(ProblemKind.BROKEN, f"This user may not open {denied[0]}, which ROCm needs. {remedy}")
    return Problem(
        ProblemKind.ABSENT,
        "The host has an AMD GPU, but its device files are not here. "
        "Start the container with --device /dev/kfd --device /dev/dri.",
    )


def masked(flaw: str | None = None) -> Problem | None:
    """Blame the masks, if there are any."""
    masks = {name: os.environ[name] for name in (ROCR_MASK, hip_mask_name()) if name in os.environ}
    if not masks:
        return None
    under = " and ".join(f"{name}={value!r:.80}" for name, value in masks.items())
    is_deliberate = any(value.strip() in ("", NO_DEVICE) for value in masks.values())
    cause = f": {flaw}" if flaw and not is_deliberate else ""
    remedy = "Unset it, or give indices between commas and without blanks, as in 0,1."
    if len(masks) > 1:
        remedy = "ROCR's mask applies first, and the other counts from 0 among what is left. Set only one."
    text = f"ROCm shows no GPU under {under}{cause}. {remedy}"
    return Problem(ProblemKind.MASKED, text, mistyped=not (is_deliberate or is_meant_for_nvidia()))


def hip_shows_none(answer: Message, has_nodes: bool) -> Problem:
    is_expected = has_nodes or torch_build().hip
    if answer.get("absent") and not is_expected:
        return Problem(
            ProblemKind.ABSENT, "No AMD GPU was found: the kernel lists none, and there is no HIP."
        )
    if "error" in answer:
        text = f"ROCm does not work ({answer['error']}). See what rocminfo says."
        return Problem(ProblemKind.BROKEN, text, hung=bool(answer.get("hung")))
    # Elsewhere the kernel would have listed a GPU, so a mask that was meant for NVIDIA's is not to blame.
    if (has_nodes or IS_WINDOWS or is_wsl()) and (problem := masked()):
        return problem
    if has_nodes:
        return Problem(ProblemKind.ABSENT, f"HIP finds no GPU. {UNKNOWN_TO_ROCM}")
    return Problem(
        ProblemKind.ABSENT, "HIP finds no AMD GPU. See whether amdgpu is loaded, and what rocminfo says."
    )
