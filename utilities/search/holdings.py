"""Keeping and ending this process's claims, and telling its children which they run under."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from ..claims.record import HANDED_OUT_SECONDS
from ..policy.caller import Caller
from ..system.processes import CLAIMS_VARIABLE
from .holding import Holding
from .state import ANSWERS_VARIABLE, state


def keep(holding: Holding, caller: Caller) -> None:
    """Remember a granted claim. It replaces the own leases whose devices it has taken again."""
    record, now = holding.entry.record, time.time()
    if holding.entry.file:
        # A data loader's worker must not keep a crashed script's lease alive.
        holding.entry.file.kept_by_forks = not holding.is_lease
    with state.value.lock:
        for older in list(state.value.holdings):
            if _replaces(holding, older, caller, now):
                forget(older)
            elif older.entry.record.has_expired(now) and not record.has_expired(now):
                older.ids -= holding.ids
        state.value.holdings.append(holding)
        state.value.tokens.add(holding.token)
        if not record.has_expired(now):
            advertise(add=holding.token)
    retire_expired(now)


def _replaces(newer: Holding, older: Holding, caller: Caller, now: float) -> bool:
    new, old = newer.entry.record, older.entry.record
    takes_it_again = (
        newer.is_lease and older.is_lease and older.token in caller.own and older.ids <= newer.ids
    )
    would_cut_it_short = new.has_expired(now) and not old.has_expired(now)
    is_joinable = older.entry.file is not None and older.entry.is_open
    slower_rank_needs_it = is_joinable and old.job is not None and old.job not in (new.answers or ())
    return takes_it_again and not would_cut_it_short and not slower_rank_needs_it


def retire_expired(now: float) -> None:
    """Take down the records of expired leases. Which thread was given a device is still remembered."""
    with state.value.lock:
        for holding in list(state.value.holdings):
            record = holding.entry.record
            grace = HANDED_OUT_SECONDS if record.job else 0  # For a slower rank to learn the answer.
            if record.has_expired(now - grace):
                advertise(remove=holding.token)
                holding.entry.withdraw()
                if not holding.ids:
                    forget(holding)


def release(holding: Holding) -> None:
    """End a claim, and first give back torch's cache there, or the next job would find it occupied."""
    try:
        if holding in state.value.holdings:
            holding.vendor.empty_cache(
                [ordinal for ordinal in holding.ordinals.values() if ordinal is not None]
            )
    finally:
        forget(holding)


def forget(holding: Holding) -> None:
    with state.value.lock:
        if holding in state.value.holdings:
            state.value.holdings.remove(holding)
            advertise(remove=holding.token)
    holding.entry.withdraw()


def adopt_from_ended_threads() -> None:
    """Some frameworks give each rerun or job a thread of its own. It is still one caller."""
    with state.value.lock:
        for holding in state.value.holdings:
            if holding.is_lease and not holding.thread.is_alive():
                holding.thread = threading.current_thread()


def latest_on(ids: Collection[str]) -> list[Holding]:
    """Return, for each of these devices, the newest own claim on it."""
    with state.value.lock:
        newest = {id_: holding for holding in state.value.holdings for id_ in holding.ids if id_ in ids}
    return list(dict.fromkeys(newest.values()))


def environment_for_job(holdings: Sequence[Holding], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `os.environ` for a job that runs under these claims, which other children then do not."""
    with state.value.lock:
        for holding in holdings:
            holding.earmarked = True
            advertise(remove=holding.token)
        environment = {**os.environ, **variables}
        tokens = [*inherited_tokens(), *(holding.token for holding in holdings)]
    environment.pop(ANSWERS_VARIABLE, None)
    environment.pop(CLAIMS_VARIABLE, None)
    return environment | ({CLAIMS_VARIABLE: ",".join(tokens)} if tokens else {})


def inherited_tokens() -> list[str]:
    with state.value.lock:
        return [token for token in _advertised() if token not in state.value.tokens]


def advertise(add: str | None = None, remove: str | None = None) -> None:
    """Edit the tokens that children inherit. The variable stays, as other threads may be copying it."""
    tokens = _advertised()
    if add or remove in tokens:
        os.environ[CLAIMS_VARIABLE] = ",".join(token for token in [*tokens, add] if token and token != remove)


def _advertised() -> list[str]:
    return list(filter(None, os.environ.get(CLAIMS_VARIABLE, "").split(",")))
