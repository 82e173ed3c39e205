"""`anydevice doctor`. torch is imported only in children, since it may be what is broken."""

from __future__ import annotations

import json
import os
import platform
from argparse import Namespace
from collections.abc import Mapping
from importlib.metadata import entry_points, version

from ..accelerators.registry import ENTRY_POINT_GROUP, AcceleratorRegistry
from ..utilities.system.children import TORCH_IMPORT_SECONDS, Child, Children, Message
from ..utilities.system.host import torch_build
from ..utilities.vendors.findings import ABSENT, FAULT, OK, Finding
from .check_devices import examine_hardware
from .check_ledger import check_ledger

_REPORTED_VARIABLES = (
    "ANYDEVICE_ACCELERATOR",
    "ANYDEVICE_DIR",
    "ANYDEVICE_DRIVER_TIMEOUT",
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "DML_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ONEAPI_DEVICE_SELECTOR",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "ZE_FLAT_DEVICE_HIERARCHY",
)


def main(options: Namespace) -> int:
    plugins = [plugin.name for plugin in entry_points(group=ENTRY_POINT_GROUP)]
    trials: dict[str, Message] = {name: {} for name in (*AcceleratorRegistry._entries, *plugins)}
    with examine_hardware() as hardware:
        for accelerator, ordinals in hardware.ordinals.items():
            trials[accelerator] = {"ordinals": ordinals}
            if not ordinals:
                del trials[accelerator]
        findings = [*hardware.findings, *_run_trials(trials), check_ledger(matters=hardware.has_devices)]
    is_healthy = all(finding.status != FAULT for finding in findings)
    system = {
        "anydevice": version("anydevice"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": torch_build().version,
    }
    if options.json:
        variables = {name: os.environ[name] for name in _REPORTED_VARIABLES if name in os.environ}
        results = [finding._asdict() for finding in findings]
        print(
            json.dumps({"ok": is_healthy, **system, "environment": variables, "findings": results}, indent=2)
        )
    else:
        print(", ".join(f"{name} {value}" for name, value in system.items()))
        _print(findings)
    return 0 if is_healthy else 1


def _run_trials(trials: Mapping[str, Message]) -> list[Finding]:
    """Give each backend its own child, so that a crash or a hang harms no other's result."""
    results: dict[str, Finding] = {}
    with Children() as children:
        limit = children.seconds_left = children.seconds_left + TORCH_IMPORT_SECONDS
        names: dict[Child, str] = {
            children.start(f"{__package__}.trial").send({"backend": name, **request}): name
            for name, request in trials.items()
        }
        while len(results) < len(trials) and (answer := children.receive()):
            name, message = names[answer[0]], answer[1]
            if "error" in message:
                remedy = (
                    "Reinstall torch"
                    if name == "cpu"
                    else "Update the driver, or reinstall torch and the backend"
                )
                results.setdefault(
                    name, Finding(name, FAULT, f"The trial failed: {message['error']}. {remedy}.")
                )
            else:
                results.setdefault(name, Finding(name, message["status"], message["message"]))
    hung = f"The trial did not end within {limit:g} s. The device may need a reset."
    return [results.get(name, Finding(name, FAULT, hung)) for name in trials]


def _print(findings: list[Finding]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    colours = {OK: "green", FAULT: "bold red", ABSENT: "dim"}
    table = Table.grid(padding=(0, 2))
    for _ in Finding._fields:
        table.add_column(overflow="fold")
    for check, status, message in findings:
        if console.is_terminal:
            table.add_row(Text(status, colours.get(status, "yellow")), Text(check), Text(message))
        else:
            print(f"{status:8}{check:10}{message}")
    if console.is_terminal:
        console.print(table)
