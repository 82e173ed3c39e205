"""Give all ranks of one job on one node the same answers.

Ranks that a launcher started side by side meet in the ledger, under a key for the job and the call.
Lightning's rank 0 starts the others after it has asked, so they replay its answers from the environment.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..policy.request import Request

ANSWERS_VARIABLE = "ANYDEVICE_ANSWERS"

_MOST_ANSWERS = 32
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "GROUP_RANK",
    "NODE_RANK",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


class Answer(NamedTuple):
    call: str
    token: str
    uuids: list[str]


class _History:
    def __init__(self) -> None:
        self.pid, self.calls = os.getpid(), 0
        self.answers: dict[str, Answer] = {}
        try:
            found = json.loads(os.environ[ANSWERS_VARIABLE])
            self.elder_pid, self.elder_rank = found["pid"], found["rank"]
            self.elder_answers = {answer.call: answer for answer in map(Answer._make, found["answers"])}
        except (KeyError, TypeError, ValueError):
            self.elder_pid, self.elder_rank, self.elder_answers = None, None, {}


_histories: dict[int, _History] = {}


def _history() -> _History:
    return _histories.get(os.getpid()) or _histories.setdefault(os.getpid(), _History())


def own_rank() -> str | None:
    """Return this process's rank, or None if it is not one. A rank's own children are not."""
    rank = _rank_in_environment()
    history = _history()
    return None if rank == history.elder_rank and history.elder_pid != history.pid else rank


def seat_of(rank: str) -> int:
    return int(rank.rpartition("/")[2][:9])


def job_key(request: Request, uuids: Sequence[str], command: Sequence[str]) -> str | None:
    """Return what this call has in common with the other ranks' same call, and with no other."""
    if own_rank() is None:
        return None
    import hashlib

    # Ranks may differ in their later arguments, but hardly in the program and its script.
    facts: list[Any] = [_call(request), sorted(uuids), command[:2], *map(os.environ.get, _JOB_VARIABLES)]
    # A new torchrun can have the same port as the orphans of a killed one, but not their log folder.
    facts.append(os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))))
    if not ("MASTER_PORT" in os.environ or "SLURM_STEP_ID" in os.environ):
        facts.append(os.getppid())
    if os.path.exists("/proc/self/ns/net"):  # Each container has its own port 29500.
        facts += os.stat("/proc/self/ns/net").st_ino, os.geteuid()
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def replay(request: Request) -> Answer | None:
    """Return what rank 0 got for this call, if it made the call before it started this rank."""
    history = _history()
    is_rerun = "LOCAL_RANK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ and own_rank()
    # On Windows, a virtual environment's python starts a second process.
    if is_rerun and (history.elder_pid == os.getppid() or sys.platform == "win32"):
        return history.elder_answers.pop(_call(request), None)
    return None


def remember(request: Request, token: str, uuids: Sequence[str]) -> None:
    """Leave an answer, an empty one too, for the ranks that this process may start.

    Only successes are counted, since ranks may retry a different number of times.
    """
    history = _history()
    answer = Answer(_call(request), token, list(uuids))
    history.calls += bool(uuids)
    if len(history.answers) < _MOST_ANSWERS:
        history.answers[answer.call] = answer
        fields = {"pid": history.pid, "rank": _rank_in_environment(), "answers": [*history.answers.values()]}
        os.environ[ANSWERS_VARIABLE] = json.dumps(fields, separators=(",", ":"))


def _call(request: Request) -> str:
    return f"{_history().calls} {request.kind} {request.size}"


def _rank_in_environment() -> str | None:
    variables = os.environ
    if "LOCAL_RANK" in variables and variables["LOCAL_RANK"].strip().isdecimal():
        return f"{variables.get('RANK', '')}/{variables['LOCAL_RANK']}"
    in_step = variables.get("SLURM_STEP_NUM_TASKS", variables.get("SLURM_NTASKS", "1")) != "1"
    if in_step and "SLURM_STEP_ID" in variables and variables.get("SLURM_LOCALID", "").isdecimal():
        return f"slurm/{variables['SLURM_LOCALID']}"
    return None
