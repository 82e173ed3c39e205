"""`anydevice doctor`. torch is imported only in children, since it may be what is broken."""

from __future__ import annotations

import json
import os
import platform
import re
import stat
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from rich.text import Text

from .. import __version__
from ..accelerators.registry import AcceleratorRegistry
from ..utilities.claims.ledger import Ledger, LedgerError
from ..utilities.claims.record import LEASE, Record
from ..utilities.system.children import TORCH_IMPORT_SECONDS, Children, Question
from ..utilities.system.folders import why_private
from ..utilities.system.host import torch_build
from ..utilities.vendors.base import ABSENT, FAULT, NOTE, OK, Finding
from ..utilities.vendors.choice import IMPORT_VARIABLE
from . import trial
from .check_devices import examine, scan_hardware
from .screen import new_console

_COLOURS = {OK: "green", ABSENT: "dim", NOTE: "yellow", FAULT: "bold red"}
_REPORTED_VARIABLES = re.compile(
    r"ANYDEVICE_(ACCELERATOR|DIR|DRIVER_TIMEOUT|IMPORT)|\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER"
    r"|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK|ZE_FLAT_DEVICE_HIERARCHY"
)


def main(options: Namespace) -> int:
    names = AcceleratorRegistry.names_without_loading()
    if os.environ.get(IMPORT_VARIABLE, "").strip():
        names.append(IMPORT_VARIABLE)
    variables = {name: os.environ[name] for name in sorted(os.environ) if _REPORTED_VARIABLES.fullmatch(name)}
    ledger = _check_ledger()
    with ExitStack() as stack:
        if ledger.status == FAULT:  # The other checks make claims, and must still run.
            os.environ["ANYDEVICE_DIR"] = stack.enter_context(TemporaryDirectory())
        inventories = scan_hardware()
        if ledger.status == FAULT and not any(each.devices for each in inventories.values()):
            ledger = ledger._replace(status=NOTE)
        findings, ordinals = examine(inventories, stack)
        trials = {name: ordinals.get(name) for name in names if ordinals.get(name) != []}
        findings += [*_run_trials(trials), ledger]
    is_healthy = all(finding.status != FAULT for finding in findings)
    system = {
        "anydevice": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": torch_build().version,
    }
    if options.json:
        report = {"ok": is_healthy, **system, "environment": variables}
        print(json.dumps(report | {"findings": [each._asdict() for each in findings]}, indent=2))
    else:
        print(", ".join(f"{name} {value}" for name, value in system.items()))
        console = new_console()
        for check, status, message in findings:
            console.print(
                Text.assemble((f"{status:8}", _COLOURS[status]), f"{check:9} {message}"), soft_wrap=True
            )
    return 0 if is_healthy else 1


def _run_trials(trials: Mapping[str, Sequence[int] | None]) -> Iterator[Finding]:
    """Try each backend on these ordinals, or on all. Each has a child, so that a crash harms no other."""
    questions: list[Question] = [({"backend": name, "ordinals": trials[name]}, {}) for name in trials]
    with Children() as children:
        limit = children.seconds_left = children.seconds_left + TORCH_IMPORT_SECONDS
        answers = children.ask_each(trial.__name__, *questions, bare=False)
    for name, answer in zip(trials, answers, strict=True):
        if "hung" in answer:
            yield Finding(name, FAULT, f"The trial did not end in {limit:g} s. The device may need a reset.")
        elif "error" in answer:
            other = "Update the driver, or reinstall torch and the backend"
            remedy = "Reinstall torch" if name == "cpu" else other
            yield Finding(name, FAULT, f"The trial failed: {answer['error']}. {remedy}.")
        else:
            yield Finding(**answer)


def _check_ledger() -> Finding:
    """Say whether claims can be recorded, and whether others see them."""
    try:
        ledger = Ledger()
        ledger.post(Record(LEASE)).withdraw()
        ledger.read()
    except (LedgerError, ValueError) as error:
        return Finding("ledger", FAULT, str(error))
    directory = ledger.directory
    if note := why_private(directory):
        return Finding("ledger", NOTE, note)
    if not os.stat(directory).st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return Finding(
            "ledger", NOTE, f"Other users cannot write to {directory}. To share, give it mode 1777."
        )
    return Finding("ledger", OK, f"Claims are recorded in {directory}.")
