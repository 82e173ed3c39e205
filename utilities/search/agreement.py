"""Give all ranks of one job on one node the same answers.

Ranks that a launcher started side by side meet in the ledger, under a key for the job and the call.
Lightning's rank 0 starts the others after it has asked, so they replay its answers from the environment.
"""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..claims.record import Record
from ..launchers import may_be_a_rank
from ..policy.request import Request
from ..system.host import IS_WINDOWS, network_identity
from ..units import plural
from .own_claims import ANSWERS_VARIABLE, of_this_thread, state

_MOST_ANSWERS = 32
_MOST_CALLS_BEHIND = 256

Answer = tuple[str, list[str]]  # The claim's token and its ids.


class _Parent(NamedTuple):
    """The process that searched before it started this one."""

    pid: int | None = None
    rank: str | None = None
    answers: Mapping[str, Answer] = {}  # By call.


def own_rank(request: Request) -> str | None:
    """Return this process's rank, or None if it is not one. A rank's own children are not."""
    parent, rank = _parent(), _launched_as(includes_mpi=True)
    if rank is None or (parent.rank == rank and parent.pid != os.getpid()):
        return None
    return _launched_as(includes_mpi=request.for_trainer)


def _launched_as(includes_mpi: bool) -> str | None:
    if not may_be_a_rank():
        return None
    from ..launchers.searching import searching_rank

    return searching_rank(includes_mpi=includes_mpi)


def fellow_ranks(pids: Collection[int]) -> set[int]:
    from ..launchers.searching import is_fellow_rank

    return set(filter(is_fellow_rank, pids))


def local_rank_in(rank: str) -> int:
    return int(rank.rpartition("/")[2][:9])


def job_key(request: Request, ids: Collection[str], command: Sequence[str]) -> str | None:
    """Return what this call has in common with the other ranks' same call, and with no other."""
    if own_rank(request) is None:
        return None
    import hashlib

    from ..launchers import searching

    if _takes_its_own(request, len(ids), searching.ranks_seeing(len(ids))):
        return None
    # Ranks may differ in their later arguments, but hardly in the program and its script.
    facts: list[Any] = [_call(request), sorted(ids), command[:2], *searching.job_facts()]
    facts += network_identity()  # Each container has its own port 29500.
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def claims_of_other_ranks(identity: Record, kind: str, records: Sequence[Record]) -> list[Record]:
    """Return the claims that other ranks of this job have made for this same call."""
    return [
        record
        for record in records
        if identity.job and identity.job in (record.job, *(record.answers or ()))
        if record.rank != identity.rank and record.kind == kind
    ]


def earlier_calls_answered_by(ids: Collection[str]) -> list[str]:
    """Return the keys of this thread's earlier leases of just these devices.

    A new lease that lists them can replace those, since a slower rank then finds its answer there.
    """
    leases = [claim.record for claim in of_this_thread() if claim.is_lease]
    same = [lease for lease in leases if set(lease.gpus) == set(ids)]
    keys = [key for record in same for key in (*(record.answers or ()), record.job) if key]
    return list(dict.fromkeys(keys))[-_MOST_CALLS_BEHIND:]


def replay(request: Request) -> Answer | None:
    """Return what rank 0 got for this call, if it made the call before it started this rank."""
    if own_rank(request) is None:
        return None
    from ..launchers.searching import may_be_rerun

    parent, call = _parent(), _call(request)
    # On Windows, a virtual environment's python starts a second process.
    if may_be_rerun() and (parent.pid == os.getppid() or IS_WINDOWS) and call not in state.value.answers:
        return parent.answers.get(call)
    return None


def remember(request: Request, token: str = "", ids: Sequence[str] = ()) -> None:
    """Leave an answer, an empty one too, for the ranks that this process may start."""
    answers, call = state.value.answers, _call(request)
    _parent()  # Its answers are read before they are overwritten.
    if ids:  # Only successes are counted, since ranks may retry a different number of times.
        state.value.granted_calls += 1
    if len(answers) < _MOST_ANSWERS:
        answers[call] = token, list(ids)
        fields = {"pid": os.getpid(), "rank": _launched_as(includes_mpi=True), "answers": answers}
        os.environ[ANSWERS_VARIABLE] = json.dumps(fields, separators=(",", ":"))


def _takes_its_own(request: Request, offered: int, ranks: int) -> bool:
    """Ranks that ask for fewer devices than there are ranks can only mean that many for each."""
    if not 0 < request.size < ranks:
        return False
    may_share = request.allow_busy or request.budget or request.among is not None
    if ranks * request.size > offered and not may_share:
        raise ValueError(
            f"{ranks} ranks on this node each ask for {plural(request.size, 'GPU')}, and would have to share "
            f"the {offered} that they see. Start fewer ranks, or accept that with allow_busy or a budget."
        )
    return True


def _parent() -> _Parent:
    if state.value.inherited_answers is None:
        state.value.inherited_answers = os.environ.get(ANSWERS_VARIABLE, "")
    try:
        found = json.loads(state.value.inherited_answers or "{}")
        return _Parent(found["pid"], found["rank"], {**found["answers"]})
    except (KeyError, TypeError, ValueError):
        return _Parent()


def _call(request: Request) -> str:
    """The options count too, since a slow rank's call that failed elsewhere must not get the next answer."""
    options = (request.kind, request.size, *request.memory_needs, request.allow_busy, *request.models)
    return " ".join(map(str, (state.value.granted_calls, *options)))
