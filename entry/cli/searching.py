"""What `find` and `run` share: from flags to GPUs."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from ..utilities.policy.plan import Plan
from ..utilities.policy.request import Request, parse_request
from ..utilities.search.attempt import Grant
from ..utilities.search.waiting import Progress, acquire
from ..utilities.units import parse_seconds, parse_size


def request_from(
    kind: str, options: Namespace, timeout: str | int | None, budget: str | None = None
) -> Request:
    # Checked here first, so that a message names the flag.
    if options.n < 1 and options.n != -1:
        raise ValueError(f"-n {options.n} asks for no GPU. Give a count, or -1 for all that are usable.")
    for flag, size in (("--min-free", options.min_free), ("--budget", budget)):
        if size is not None:
            parse_size(size, flag)
    seconds = parse_seconds(timeout, "--timeout")
    return parse_request(kind, options.n, options.min_free, options.allow_busy, seconds, budget=budget)


def search(
    request: Request, wait: str, command: Sequence[str] = (), progress: Progress | None = None
) -> Grant:
    outcome = acquire(request, command, progress)
    if isinstance(outcome, Plan):
        raise outcome.error(wait, accept="--allow-busy")
    return outcome
