"""This process's claims: keeping them, ending them, and telling its children which they run under."""

import os
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

from ..claims.ledger import Ledger, OpenRecord
from ..claims.record import LEASE, LINGER_SECONDS, START_SECONDS, Record
from ..log import debug
from ..system.children import worker_pids
from ..system.forks import PerProcess
from ..system.processes import (
    CLAIMS_VARIABLE,
    ProcessStatus,
    is_housekeeping,
    own_children,
    program_of,
    tokens_since,
)
from ..vendors.base import Vendor, hiding_environment
from ..vendors.choice import installed_hardware, preset_for_job
from ..vendors.device import Device, Inventory
from ..vendors.narrowing import ids_from_before
from ..vendors.torch_state import started_torch
from .scanning import known_inventory

ANSWERS_VARIABLE = "ANYDEVICE_ANSWERS"  # See `agreement`.


class Claim:
    """A lease or a reservation that this process was granted, and what it has done with that since."""

    def __init__(
        self, posted: OpenRecord, vendor: Vendor, inventory: Inventory, devices: list[Device], in_use: bool
    ) -> None:
        self.posted, self.vendor, self.inventory, self.devices = posted, vendor, inventory, devices
        self.token, self.is_lease = posted.record.token, posted.record.kind == LEASE
        self.ids = {device.id for device in devices}  # Less those that a later search has given out again.
        self.thread = threading.current_thread()  # Other threads are rivals, like other processes.
        self.is_for_a_job = False  # A job's environment has been made for it.
        self.has_had_a_job = False
        self._was_in_use, self._untouched = in_use, self.ids.difference(inventory.contexts)
        self._earlier_children = own_children() if self.is_lease else set()
        self._later_children: set[ProcessStatus] = set()

    @property
    def record(self) -> Record:
        return self.posted.record

    def job_variables(self) -> dict[str, str]:
        return masks_for_job(self.vendor, self.inventory, self.devices)

    def is_in_use(self, contexts: Collection[str]) -> bool:
        """Say whether this process began to compute on the devices after it was given them."""
        return self._was_in_use or not self._untouched.isdisjoint(contexts)

    def find_job(self, children: Set[ProcessStatus], carried: Mapping[int, Set[str]]) -> int | None:
        """Return the pid of a job that runs under this claim.

        A job carries the token, as `carried` tells. One whose environment was built by hand may not, so for
        a lease a child that was started before the next search counts too, unless it was given another lease.
        """
        if self.is_lease and not self.has_had_a_job:
            self._later_children = set(children - self._earlier_children)
        for_jobs = {claim.token for claim in state.value.claims if claim.is_for_a_job}
        carriers = [pid for pid, tokens in carried.items() if self.token in tokens]
        later = [child.pid for child in self._later_children & children]
        presumed = [pid for pid in later if for_jobs.isdisjoint(carried.get(pid, ()))]
        return min(carriers or presumed, default=None)

    def linger(self) -> None:
        """Have the lease bind for a while after this process ends, in which the job can start."""
        now, older = time.time(), self.posted
        self.posted = Ledger().post(self.record._replace(created=now, lingers_until=now + LINGER_SECONDS))
        self.posted.grant()
        older.withdraw()

    def release(self) -> None:
        """End it, and first give back torch's cache there, or the next job would find it occupied."""
        try:
            if self in state.value.claims:
                debug("releasing %s", self.token)
                state.value.released.update(dict.fromkeys(self.ids, self))
                self.empty_cache()
        finally:
            _forget(self)

    def empty_cache(self) -> None:
        # Narrowing the mask renumbers the devices.
        inventory = known_inventory(self.vendor) if ids_from_before(self.vendor) else self.inventory
        ordinals = [index for index, each in enumerate(inventory.visible) if each.id in self.ids]
        self.vendor.empty_cache(ordinals)


class _State:
    """All that a process remembers between searches. A forked child starts afresh, as a new process does."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.claims: list[Claim] = []
        self.released: dict[str, Claim] = {}  # By device id. Tensors may have outlived these.
        self.tokens: set[str] = set()  # Of every claim that this process has ever had.
        self.granted_calls = 0
        self.answers: dict[str, tuple[str, list[str]]] = {}  # By call: the token and the ids.
        self.inherited_answers: str | None = None


state = PerProcess(_State)


def keep(claim: Claim, reusable: Set[str]) -> None:
    """Remember a granted claim. It replaces those of the `reusable` leases whose devices it takes again."""
    now = time.time()
    if claim.posted.file:
        # A data loader's worker must not keep a crashed script's lease alive.
        claim.posted.file.kept_by_forks = not claim.is_lease
    with state.value.lock:
        for older in list(state.value.claims):
            if older.token in reusable and _replaces(claim, older):
                _forget(older)
            elif older.record.has_expired(now) and not claim.record.only_looked:
                older.ids -= claim.ids
        state.value.claims.append(claim)
        state.value.tokens.add(claim.token)
        if not claim.record.only_looked:
            _advertise(add=claim.token)
    drop_spent(now)


def _replaces(newer: Claim, older: Claim) -> bool:
    new, old = newer.record, older.record
    takes_it_again = newer.is_lease and older.is_lease and older.ids <= newer.ids
    is_endless = not (old.hold_until or old.expires)
    would_cut_it_short = (new.only_looked and not old.only_looked) or (is_endless and new.hold_until)
    is_joinable = older.posted.file is not None and older.posted.file.is_open
    slower_rank_needs_it = is_joinable and old.job is not None and old.job not in (new.answers or ())
    return takes_it_again and not would_cut_it_short and not slower_rank_needs_it


def drop_spent(now: float) -> None:
    """Take down the leases that only looked, and those whose devices have all been given out again."""
    with state.value.lock:
        for claim in list(state.value.claims):
            grace = START_SECONDS if claim.record.job else 0  # For a slower rank to learn the answer.
            if (claim.record.only_looked or not claim.ids) and claim.record.has_expired(now - grace):
                _forget(claim)


def _forget(claim: Claim) -> None:
    with state.value.lock:
        if claim in state.value.claims:
            state.value.claims.remove(claim)
            _advertise(remove=claim.token)
    claim.posted.withdraw()


@contextmanager
def undone_on_error() -> Iterator[None]:
    """Release what this thread is granted inside the block if that raises, as it does on Ctrl-C."""
    before = list(state.value.claims)
    try:
        yield
    except BaseException:
        held = {device_id for claim in before for device_id in claim.ids}
        for claim in of_this_thread():
            # One that replaced an earlier lease stands for devices that the caller already has.
            if claim not in before and not (claim.is_lease and claim.ids <= held):
                _forget(claim)
        raise


def of_this_thread() -> list[Claim]:
    return [claim for claim in list(state.value.claims) if claim.thread is threading.current_thread()]


def adopt_from_ended_threads() -> None:
    """Some frameworks give each rerun or job a thread of its own. It is still one caller."""
    with state.value.lock:
        for claim in state.value.claims:
            if claim.is_lease and not claim.thread.is_alive():
                claim.thread = threading.current_thread()


def with_token(token: str) -> Claim | None:
    return next((claim for claim in list(state.value.claims) if claim.token == token), None)


def latest_on(ids: Collection[str]) -> list[Claim]:
    """Return, for each of these devices, the newest own claim on it."""
    with state.value.lock:
        newest = {id_: claim for claim in state.value.claims for id_ in claim.ids if id_ in ids}
    return list(dict.fromkeys(newest.values()))


def notice_jobs(candidates: Sequence[Claim]) -> dict[str, str]:
    """Name, by token, the jobs under these claims. Later children no longer inherit a lease that has one."""
    claims = [each for each in candidates if not each.record.only_looked]
    claims = [each for each in claims if each.is_for_a_job or not each.record.for_trainer]
    if not claims:
        return {}
    no_jobs = worker_pids()  # Asked twice, since another thread may start or end a worker meanwhile.
    children, younger = own_children(), tokens_since(min(claim.record.created for claim in claims))
    no_jobs |= worker_pids() | {child.pid for child in children if is_housekeeping(child.pid)}
    children = {child for child in children if child.pid not in no_jobs}
    carried = {pid: tokens for pid, tokens in younger.items() if pid not in no_jobs}
    jobs = {}
    for claim in claims:
        if pid := claim.find_job(children, carried):
            jobs[claim.token] = f"{program_of(pid) or 'process'} (pid {pid})"
            if claim.is_lease:
                claim.has_had_a_job = True
                _advertise(remove=claim.token)
    return jobs


def without_jobs() -> list[Claim]:
    """Return this process's claims, less those that it has started a job under, while that runs."""
    with state.value.lock:
        own = list(state.value.claims)
        # The children of a process that computes are its loaders, unless it has made a job's environment.
        launched = [each for each in own if each.is_for_a_job or not started_torch(each.vendor.accelerator)]
        jobs = notice_jobs(launched)
    return [claim for claim in own if claim.token not in jobs]


def masks_for_job(vendor: Vendor, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
    """Other vendors' GPUs are hidden, or a job whose torch was built for those would take a stranger's."""
    others = [each for each in installed_hardware() if each is not vendor and each.seems_present()]
    return hiding_environment(others) | vendor.job_environment(inventory, devices)


def environment_for_job(claims: Sequence[Claim], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `os.environ` for a job that runs under these claims, which other children then do not."""
    with state.value.lock:
        for claim in claims:
            claim.is_for_a_job = True
            claim.posted.touch()  # Other users cannot read the job's token, and go by when it was started.
            _advertise(remove=claim.token)
        environment = {**os.environ, **preset_for_job(), **variables}
        tokens = [*inherited_tokens(), *(claim.token for claim in claims)]
    environment.pop(ANSWERS_VARIABLE, None)
    environment.pop(CLAIMS_VARIABLE, None)
    return environment | ({CLAIMS_VARIABLE: ",".join(tokens)} if tokens else {})


def disown_all() -> None:
    """Stand as a job does after `anydevice run`: under this process's claims, and unable to release them."""
    state.value = _State()


def inherited_tokens() -> list[str]:
    with state.value.lock:
        return [token for token in _advertised() if token not in state.value.tokens]


def _advertise(add: str | None = None, remove: str | None = None) -> None:
    """Edit the tokens that children inherit. The variable stays, as other threads may be copying it."""
    tokens = _advertised()
    if add or remove in tokens:
        os.environ[CLAIMS_VARIABLE] = ",".join(token for token in [*tokens, add] if token and token != remove)


def _advertised() -> list[str]:
    return list(filter(None, os.environ.get(CLAIMS_VARIABLE, "").split(",")))
