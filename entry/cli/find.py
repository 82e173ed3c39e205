"""`anydevice find`."""

from __future__ import annotations

import json
from argparse import Namespace

from ..utilities.claims.record import LEASE
from ..utilities.vendors.choice import CPU, parse_name
from .searching import request_from, search


def main(options: Namespace) -> int:
    accelerator, request = parse_name(options.accelerator, "--accelerator"), request_from(LEASE, options, 0)
    if accelerator == CPU:
        raise ValueError("The CPU has no mask to find. Use: anydevice run --accelerator cpu -- COMMAND")
    inventory, devices, holding = search(accelerator, request, wait="`anydevice run`")
    mask = holding.vendor.standalone_mask(inventory, devices)
    found = {
        "mask": mask,
        "devices": [each.ordinal for each in devices],
        "uuids": [each.id for each in devices],
    }
    print(json.dumps(found) if options.json else mask)
    return 0
