"""`anydevice find`."""

from __future__ import annotations

import json
from argparse import Namespace

from ..utilities.claims.record import LEASE
from .searching import request_from, search


def main(options: Namespace) -> int:
    inventory, devices, holding = search(request_from(LEASE, options, timeout=0), wait="`anydevice run`")
    mask = holding.vendor.standalone_mask(inventory, devices)
    found = {
        "mask": mask,
        "devices": [each.ordinal for each in devices],
        "uuids": [each.id for each in devices],
    }
    print(json.dumps(found) if options.json else mask)
    return 0
