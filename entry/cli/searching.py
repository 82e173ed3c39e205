"""What `find` and `run` share: from flags to devices."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from ..utilities.api import on_first_vendor
from ..utilities.policy.request import ALL, Request, parse_request
from ..utilities.policy.words import Spelling
from ..utilities.search.holding import Grant
from ..utilities.search.waiting import acquire, granted
from ..utilities.units import parse_seconds, parse_size
from ..utilities.vendors.choice import candidates
from .status import status


def request_from(
    kind: str, options: Namespace, timeout: str | int | None, budget: str | None = None
) -> Request:
    # Checked here first, so that a message names the flag.
    if options.n < 1 and options.n != ALL:
        raise ValueError(f"-n {options.n} asks for no GPU. Give a count, or all.")
    for flag, size in (("--min-free", options.min_free), ("--budget", budget)):
        if size is not None:
            parse_size(size, flag)
    return parse_request(
        kind,
        options.n,
        min_free=options.min_free,
        allow_busy=options.allow_busy,
        timeout=parse_seconds(timeout, "--timeout"),
        budget=budget,
        model=options.model,
    )


def search(
    accelerator: str, request: Request, wait: str, command: Sequence[str] = (), name: str | None = None
) -> Grant:
    """`wait` is how this command is told to wait."""
    outcome = on_first_vendor(
        candidates(accelerator),
        request,
        lambda vendor: acquire(vendor, request, status, command, name),
        cpu_option="--accelerator cpu" if command else None,
    )
    return granted(outcome, Spelling(wait, "--allow-busy"))
