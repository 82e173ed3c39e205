"""`anydevice find`, and the way from flags to devices, which `run` takes too."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Sequence

from ..utilities.claims.record import LEASE
from ..utilities.policy.request import ALL, Request, parse_request
from ..utilities.policy.words import OptionNames
from ..utilities.search.acquiring import acquire, claim_or_raise
from ..utilities.search.own_claims import Claim
from ..utilities.search.sleeping import Observer
from ..utilities.system.terminal import status
from ..utilities.units import parse_seconds, parse_size
from ..utilities.vendors.base import Vendor
from ..vendors import search_by_name


def main(options: Namespace) -> int:
    claim, _ = claim_by_name(options.accelerator, request_from(LEASE, options)._replace(lingers=True))
    if claim is None:
        raise ValueError("The CPU has no mask to find. Use: anydevice run --accelerator cpu -- COMMAND")
    mask, devices = claim.vendor.standalone_mask(claim.inventory, claim.devices), claim.devices
    claim.linger()
    ordinals, uuids = [each.ordinal for each in devices], [each.id for each in devices]
    print(json.dumps({"mask": mask, "devices": ordinals, "uuids": uuids}) if options.json else mask)
    return 0


def request_from(kind: str, options: Namespace) -> Request:
    # Checked here first, so that a message names the flag.
    if options.n < 1 and options.n != ALL:
        raise ValueError(f"-n {options.n} asks for no GPU. Give a count, or all.")
    for flag, size in (("--min-free", options.min_free), ("--budget", options.budget)):
        if size is not None:
            parse_size(size, flag)
    return parse_request(
        kind,
        options.n,
        min_free=options.min_free,
        allow_busy=options.allow_busy,
        timeout=parse_seconds(options.timeout, "--timeout"),
        budget=options.budget,
        model=options.model,
    )


def claim_by_name(
    accelerator: str, request: Request, command: Sequence[str] = (), name: str | None = None
) -> tuple[Claim | None, dict[str, str]]:
    """Return the claim, which is None for the CPU, and a job's variables. Only `run` has a command."""
    flags = OptionNames("--timeout" if command else "`anydevice run`", "--allow-busy")

    def claim(vendor: Vendor, request: Request) -> Claim:
        return claim_or_raise(acquire(vendor, request, _ShowPlace(), command, name), flags)

    return search_by_name(accelerator, request, claim, cpu_option="--accelerator cpu" if command else None)


class _ShowPlace(Observer):
    def on_place(self, place: int, waiting_for: str) -> None:
        status.show(f"number {place} in the queue, waiting for {waiting_for}")
