"""`anydevice find`."""

from __future__ import annotations

import json
from argparse import Namespace

from ..utilities.policy.request import LEASE
from ..utilities.vendors.nvidia.job_mask import standalone_mask
from .searching import request_from, search


def main(options: Namespace) -> int:
    inventory, gpus, _ = search(request_from(LEASE, options, timeout=0), wait="`anydevice run`")
    mask = standalone_mask(inventory, gpus)
    found = {"mask": mask, "devices": [gpu.ordinal for gpu in gpus], "uuids": [gpu.uuid for gpu in gpus]}
    print(json.dumps(found) if options.json else mask)
    return 0
