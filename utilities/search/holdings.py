"""This process's own claims: which it may take again, and which its children run under."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from ..claims.ledger import Entry
from ..claims.record import HANDED_OUT_SECONDS
from ..policy.request import LEASE
from ..policy.verdicts import Viewpoint
from ..system.children import worker_pids
from ..system.processes import CLAIMS_VARIABLE, ProcessStatus, own_children, tokens_since
from .ranks import ANSWERS_VARIABLE, own_rank


class Holding:
    def __init__(self, entry: Entry, contexts: Collection[str], started: bool) -> None:
        self.entry = entry
        self.token, self.uuids = entry.record.token, set(entry.record.gpus)
        self.is_lease = entry.record.kind == LEASE
        self.thread = threading.current_thread()  # Other threads are rivals, like other processes.
        self.earmarked = False  # A job's environment has been made for it.
        self._started, self._untouched = started, self.uuids.difference(contexts)
        self._earlier_children = own_children() if self.is_lease else set()
        self._children: set[ProcessStatus] = set()
        self._has_had_a_job = False

    def is_started(self, contexts: Collection[str]) -> bool:
        """Say whether this process began to compute on the GPUs after it was given them."""
        return self._started or not self._untouched.isdisjoint(contexts)

    def has_a_job(self, children: set[ProcessStatus], carried: Mapping[int, set[str]]) -> bool:
        """A job carries the token. Failing that, it is a child started before the next search."""
        if not self._has_had_a_job:
            self._children = children - self._earlier_children
        others = {holding.token for holding in _state.holdings if holding.earmarked} - {self.token}
        lives = any(self.token in tokens for tokens in carried.values()) or any(
            others.isdisjoint(carried.get(child.pid, ())) for child in self._children & children
        )
        if lives and not self._has_had_a_job:
            self._has_had_a_job = True
            _advertise(remove=self.token)  # Later children are other jobs.
        return lives


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holdings: list[Holding] = []
        self.tokens: set[str] = set()  # Of every claim that this process has ever had.


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


def inherited_tokens() -> list[str]:
    with _state.lock:
        return [token for token in _advertised() if token not in _state.tokens]


def viewpoint(contexts: Mapping[str, int]) -> Viewpoint:
    """Work out which of this thread's claims it may take again."""
    now, is_rank = time.time(), own_rank() is not None
    own: set[str] = set()
    again: set[str] = set()
    settled: set[str] = set()
    with _state.lock:
        _drop_expired(now, contexts)
        mine = _of_this_thread()
        busy = _with_jobs([holding for holding in mine if holding.is_lease])
        for holding in mine:
            started = holding.is_started(contexts)
            # The children of a trainer or a rank are its loaders and its ranks, not jobs.
            if holding in busy and (holding.earmarked or not (started or is_rank)):
                continue
            if started or holding.is_lease:
                own.add(holding.token)
            if started and (is_rank or holding.entry.record.blocks(now)):
                settled |= holding.uuids
            if started:
                again |= holding.uuids & {*contexts, *settled}
        return Viewpoint(now, os.getpid(), set(inherited_tokens()), own, contexts, again, settled)


def adopt_from_ended_threads() -> None:
    """Some frameworks give each rerun or job a thread of its own. It is still one caller."""
    with _state.lock:
        for holding in _state.holdings:
            if holding.is_lease and not holding.thread.is_alive():
                holding.thread = threading.current_thread()


def has_any() -> bool:
    return bool(_of_this_thread())


def held_gpus() -> set[str]:
    """Return the GPUs that stay reserved for as long as this thread waits."""
    return {uuid for holding in _of_this_thread() if not holding.is_lease for uuid in holding.uuids}


def keep(entry: Entry, view: Viewpoint) -> Holding:
    """Remember a granted claim. It replaces the own leases whose GPUs it has taken again."""
    holding = Holding(entry, view.contexts, started=not view.again.isdisjoint(entry.record.gpus))
    entry.kept_by_forks = not holding.is_lease
    expired = entry.record.has_expired(time.time())
    with _state.lock:
        # A slower rank may still have to join the older lease.
        if holding.is_lease and not entry.record.job:
            for older in list(_state.holdings):
                covered = older.is_lease and older.token in view.own and older.uuids <= holding.uuids
                if covered and (not expired or older.entry.record.has_expired(time.time())):
                    release(older)
            if expired:
                entry.withdraw()
        _state.holdings.append(holding)
        _state.tokens.add(holding.token)
        if not expired:
            _advertise(add=holding.token)
    return holding


def release(holding: Holding) -> None:
    with _state.lock:
        if holding in _state.holdings:
            _state.holdings.remove(holding)
            _advertise(remove=holding.token)
    holding.entry.withdraw()


def latest_on(uuids: Collection[str]) -> list[Holding]:
    """Return, for each of these GPUs, the newest own claim on it."""
    with _state.lock:
        newest = {uuid: holding for holding in _state.holdings for uuid in holding.uuids if uuid in uuids}
    return list(dict.fromkeys(newest.values()))


def environment_for_job(holdings: Sequence[Holding], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `os.environ` for a job that runs under these claims, which other children then do not."""
    with _state.lock:
        for holding in holdings:
            holding.earmarked = True
            _advertise(remove=holding.token)
        environment = {**os.environ, **variables}
        tokens = [*inherited_tokens(), *(holding.token for holding in holdings)]
    environment.pop(ANSWERS_VARIABLE, None)
    environment.pop(CLAIMS_VARIABLE, None)
    return environment | ({CLAIMS_VARIABLE: ",".join(tokens)} if tokens else {})


def _of_this_thread() -> list[Holding]:
    with _state.lock:
        return [holding for holding in _state.holdings if holding.thread is threading.current_thread()]


def _with_jobs(leases: list[Holding]) -> list[Holding]:
    live = [holding for holding in leases if holding.entry.record.blocks(time.time())]
    if not live:
        return []
    children = {child for child in own_children() if child.pid not in worker_pids}
    younger = tokens_since(min(holding.entry.record.created for holding in live))
    carried = {pid: tokens for pid, tokens in younger.items() if pid not in worker_pids}
    return [holding for holding in live if holding.has_a_job(children, carried)]


def _drop_expired(now: float, contexts: Collection[str]) -> None:
    for holding in list(_state.holdings):
        record = holding.entry.record
        if record.has_expired(now - HANDED_OUT_SECONDS * bool(record.job)) and not holding.is_started(
            contexts
        ):
            release(holding)


def _advertised() -> list[str]:
    return list(filter(None, os.environ.get(CLAIMS_VARIABLE, "").split(",")))


def _advertise(add: str | None = None, remove: str | None = None) -> None:
    """Edit the tokens that children inherit. The variable stays, as other threads may be copying it."""
    tokens = _advertised()
    if add or remove in tokens:
        os.environ[CLAIMS_VARIABLE] = ",".join(token for token in [*tokens, add] if token and token != remove)
