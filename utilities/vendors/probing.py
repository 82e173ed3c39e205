"""What a probe showed."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from ..system.children import Child, Children, Message, no_answer
from .device import Device


class Result(Enum):
    PASSED = "passed"
    FULL = "full"
    FAILED = "failed"


class Outcome(NamedTuple):
    result: Result
    text: str | None = None  # The cause and the remedy.
    free: int | None = None  # As the probe saw it, its own context counted as used.
    hung: bool = False
    starting: bool = False

    def applied_to(self, device: Device) -> Device:
        if self.result is Result.FAILED:
            return device._replace(fault=self.text, hung=self.hung, starting=self.starting)
        if self.result is Result.FULL:
            return device._replace(full=self.text)
        if device.measured or device.unified or device.total is None or self.free is None:
            return device._replace(proven=True, measured=True)
        # The vendor has no other way to read this device.
        return device._replace(proven=True, measured=True, free=self.free, used=device.total - self.free)


def collect_outcomes(children: Children, probes: Mapping[str, Child]) -> dict[str, Outcome]:
    """Wait for one child for each id. It answers with `free`, or with `error` and perhaps `full`."""
    answers = children.first_answers(probes.values())
    return {device_id: outcome_of(answers.get(child)) for device_id, child in probes.items()}


def outcome_of(answer: Message | None) -> Outcome:
    if answer is None:
        return Outcome(Result.FAILED, f"hung: its probe gave {no_answer()}; it may need a reset", hung=True)
    if answer.get("full"):
        return Outcome(Result.FULL, f"it is full, or another process has it to itself ({answer['error']})")
    if "error" in answer:
        return Outcome(Result.FAILED, f"its probe failed ({answer['error']}); it may need a reset")
    return Outcome(Result.PASSED, free=answer.get("free"))
