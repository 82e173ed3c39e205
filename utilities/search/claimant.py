"""What one request knows and has posted, over as many attempts as it takes."""

import math
import os
import time
from collections.abc import Sequence, Set

from ..claims.ledger import Ledger, LedgerError, OpenRecord, new_token
from ..claims.record import LEASE, TICKET, Record
from ..claims.tickets import Ticket
from ..exceptions import warn_once
from ..launchers.schedulers import slurm_withholds_gpus
from ..policy.occupancy import jobs_on
from ..policy.plan import Plan, make_plan, offered_devices
from ..policy.queue import ahead_of, arrival_time
from ..policy.request import Request, lacks_model
from ..policy.situation import Caller
from ..system.processes import (
    own_program,
    own_user,
    owner_of,
    printable,
)
from ..units import plural
from ..vendors.base import Scan, Vendor
from ..vendors.device import Condition, Device, Inventory
from ..vendors.narrowing import ids_from_before
from . import agreement, own_claims, scanning
from .own_claims import Claim
from .records import claimed_ids, of_other_kernels, read_records, tidy

_SHORTEST_REST_SECONDS = 5.0


class TooFewVisible(Exception):
    """The driver does not show what was asked for. A waiter outlasts this; others get ValueError."""

    def __init__(self, message: str, starting: bool = False) -> None:
        super().__init__(message)
        self.starting = starting


class Claimant:
    def __init__(
        self, vendor: Vendor, request: Request, command: Sequence[str] = (), name: str | None = None
    ) -> None:
        self.vendor, self.request, self.ledger = vendor, request, Ledger()
        self.ticket = Ticket(self.post)
        self.identity = Record(  # What all of its records have in common.
            TICKET,
            pid=os.getpid(),
            program=printable(name or (os.path.basename(command[0]) if command else own_program())),
            created=time.time(),
            rank=agreement.own_rank(request),
        )
        self.unjoinable: set[str] = set()  # Claims that another process holds as the same rank.
        self._command = command
        self._probed: dict[str, Device] = {}  # In this attempt or, if it failed, lately.
        self._retry_at: dict[str, float] = {}  # For those that failed.
        self._has_read = False
        self._patience: float | None = None
        self._retried = set(request.retried)  # Notes of a hang do not count for these devices.
        own_claims.adopt_from_ended_threads()

    def read_devices(self) -> Inventory:
        """Scan. Raises `TooFewVisible` if the request cannot be met by what the driver shows."""
        with self.ticket.beating():
            inventory = self._scan()
            is_first, self._has_read = not self._has_read, True
            offered = offered_devices(inventory, self.request)
            _check_visible(self.vendor, inventory, offered, self.request)
            ids = {device.id for device in offered}
            self.identity = self.identity._replace(job=agreement.job_key(self.request, ids, self._command))
            takes_all = self.request.fewest >= len(offered) and ids >= ids_from_before(self.vendor)
            has_condition = self.request.memory_needs or self.request.timeout
            has_no_choice = self.request.for_trainer and takes_all and not has_condition
            self.request = self.request._replace(has_no_choice=has_no_choice)
            self.ledger.is_optional = has_no_choice or not self.request.hold
            inventory = self._completed(inventory, offered)
            self._look_after_ledger(inventory, is_first)
            return inventory

    def retry(self, ids: Set[str]) -> None:
        """Try devices that are noted as hung, as if there were no note."""
        self._retried |= ids

    def plan(self, inventory: Inventory) -> Plan:
        records = read_records(self.ledger, inventory)
        caller = describe_caller(self.request, inventory, records)
        ancestors = {*caller.ancestors, *self._found_for_this_job(records, inventory)}
        parents = sorted(record.token for record in records if record.token in ancestors)
        self.identity = self.identity._replace(parents=parents)
        chosen = {id_ for claim in self.siblings(records) if not claim.alive for id_ in claim.gpus}
        caller = caller._replace(ancestors=ancestors, job_choice=chosen)
        ahead = ahead_of(self.identity, records, caller.now)
        return make_plan(self.request, inventory, records, caller, ahead)

    def siblings(self, records: Sequence[Record]) -> list[Record]:
        claims = agreement.claims_of_other_ranks(self.identity, self.request.kind, records)
        return [claim for claim in claims if claim.token not in self.unjoinable]

    def post(self, record: Record) -> OpenRecord:
        """Publish a record. Only a caller that just looks, or has no choice, can do without the ledger."""
        try:
            return self.ledger.post(record)
        except LedgerError:
            if not self.ledger.is_optional:
                raise
            return OpenRecord(record._replace(token=new_token()))

    def note_probes(self, devices: Sequence[Device], seconds: float) -> None:
        """Rest those that failed: probing a hung one again takes a deadline, with our ticket down."""
        for device in devices:
            self._probed[device.id] = device
            if device.fault:
                self._retry_at[device.id] = time.monotonic() + max(_SHORTEST_REST_SECONDS, 10 * seconds)
                self._retried.add(device.id)  # This call knows better than its own note.

    @property
    def next_retry(self) -> float:
        """When a device that failed its probe may be tried again."""
        return min(self._retry_at.values(), default=math.inf)

    def forget_old_probes(self) -> None:
        self._retry_at = {id_: when for id_, when in self._retry_at.items() if time.monotonic() < when}
        self._probed = {id_: self._probed[id_] for id_ in self._retry_at}

    def settle(self, posted: OpenRecord, inventory: Inventory, caller: Caller) -> Claim:
        """Make a granted record this process's own."""
        record = posted.record
        devices = [each for each in offered_devices(inventory, self.request) if each.id in record.gpus]
        if claim := own_claims.with_token(record.token):
            claim.inventory, claim.devices = inventory, devices
        else:
            in_use = not caller.at_work_on.isdisjoint(record.gpus)
            claim = Claim(posted, self.vendor, inventory, devices, in_use)
            own_claims.keep(claim, reusable=caller.own)
        agreement.remember(self.request, record.token, record.gpus)
        return claim

    def _scan(self) -> Inventory:
        # A job that this process starts may have the devices that `select_device` has hidden from it.
        earlier = frozenset() if self.request.needs_ordinals else ids_from_before(self.vendor)
        began = time.monotonic()
        # A rank may take another's answer without a probe of its own, which would have checked the ordinals.
        wanted = Scan(hidden_too=bool(earlier), patience=self._patience, exact=self.identity.rank is not None)
        inventory = scanning.scan(self.vendor, wanted, self._retried)
        hung = {device.id for device in inventory.devices if device.is_(Condition.HUNG)}
        self._retried |= hung  # This call knows better than its own note.
        if self._patience is None:
            # A waiter will look again, so a device that starts to hang must not cost it a whole deadline.
            usual = 0 if hung else time.monotonic() - began
            self._patience = max(scanning.SHORT_PATIENCE_SECONDS, 2 * usual)
        return inventory.updated(
            each._replace(permitted=True) for each in inventory.devices if each.id in earlier
        )

    def _completed(self, inventory: Inventory, offered: Sequence[Device]) -> Inventory:
        """Add what a scan does not tell."""
        if self.request.needs_torch:
            inventory = self.vendor.with_torch_problems(inventory)
        if not all(device.reading.measured for device in offered):
            spared = claimed_ids(self.ledger.read()) | self._retry_at.keys()
            inventory = scanning.measure_by_probe(self.vendor, inventory, spared)
        return inventory.updated(map(self._with_earlier_probe, inventory.devices))

    def _with_earlier_probe(self, device: Device) -> Device:
        probed = self._probed.get(device.id)
        if probed is None or device.fault:
            return device
        # Of a probe that passed, a newer reading keeps only that fact.
        if device.reading.measured and probed.is_(Condition.PROVEN):
            return device.with_health(Condition.PROVEN)
        return device.updated_from(probed)

    def _found_for_this_job(self, records: Sequence[Record], inventory: Inventory) -> list[str]:
        """`anydevice find` cannot hand its job a token, so the job is known by its mask."""
        permitted = {device.id for device in inventory.devices if device.permitted}
        may_be_a_job = not self.request.lingers and self.vendor.masks_in_force()
        return [
            record.token
            for record in records
            if record.lingers_until and record.uid == own_user()
            if (may_be_a_job and permitted.issubset(record.gpus)) or self.siblings([record])
        ]

    def _look_after_ledger(self, inventory: Inventory, is_first: bool) -> None:
        records = read_records(self.ledger, inventory)
        tidy(self.ledger, records, inventory)
        if not is_first:
            return
        arrival = arrival_time(self.identity.created, records, time.time())
        self.identity = self.identity._replace(created=arrival)
        ids = {device.id for device in inventory.devices if device.permitted}
        foreign = of_other_kernels(self.ledger, records)
        if any(each.kernel and ids.intersection(each.gpus) for each in foreign):
            warn_once(
                f"{self.ledger.directory} has claims on these GPUs from another kernel, as from a sandbox or "
                "its host. Locks do not cross kernels, so those bind for ten minutes, and then only their "
                "jobs' use counts. Give each side GPUs of its own, and delete the records of ended jobs."
            )


def describe_caller(request: Request, inventory: Inventory, records: Sequence[Record]) -> Caller:
    now, contexts, is_rank = time.time(), inventory.contexts, agreement.own_rank(request) is not None
    own_claims.drop_spent(now)
    with own_claims.state.value.lock:
        this_threads = own_claims.of_this_thread()
        other_threads = [each for each in own_claims.state.value.claims if each not in this_threads]
        # The children of a trainer or a rank are its loaders and its ranks, not jobs.
        is_trainer = is_rank or request.for_trainer
        in_use = [each for each in this_threads if each.is_in_use(contexts)]
        launched = [each for each in this_threads if each.is_for_a_job or not (is_trainer or each in in_use)]
        jobs = own_claims.notice_jobs([each for each in launched if each.is_lease])
    jobless = [each for each in this_threads if each.token not in jobs]
    # A reservation takes fresh devices, and a search takes a reserved one only to go on computing there.
    reusable = [each for each in jobless if request.kind == LEASE and (each.is_lease or each in in_use)]
    reserved = [each for each in jobless if not (each.is_lease or each in reusable)]
    # What another thread has made over to a job ends with that job, whether or not this thread is served.
    kept_meanwhile = [*jobless, *(each for each in other_threads if not each.is_for_a_job)]
    in_force = {record.token for record in records if record.blocks(now)}
    pinned = [each for each in jobless if each in in_use or not (each.is_for_a_job or each.record.hold_until)]
    pids = {job.pid for device in inventory.devices for job in jobs_on(device)} - {os.getpid()}
    return Caller(
        now=now,
        pid=os.getpid(),
        user=own_user(),
        is_rank=is_rank,
        ancestors={*own_claims.inherited_tokens(), *request.borrowed},
        borrowed=request.borrowed,
        own=_tokens(reusable),
        holds=_tokens(kept_meanwhile) & in_force,
        pins=_tokens(pinned) & in_force,
        jobs=jobs,
        at_work_on=_ids([each for each in reusable if each in in_use]),
        contexts=contexts,
        reserved=set() if request.budget else _ids(reserved),
        fellow_ranks=agreement.fellow_ranks(pids) if is_rank else set(),
        other_users={pid for pid in pids if request.for_trainer and owner_of(pid) not in (None, own_user())},
    )


def _tokens(claims: Sequence[Claim]) -> set[str]:
    return {claim.token for claim in claims}


def _ids(claims: Sequence[Claim]) -> set[str]:
    return {device_id for claim in claims for device_id in claim.ids}


def _check_visible(vendor: Vendor, inventory: Inventory, offered: Sequence[Device], request: Request) -> None:
    problem = inventory.problem
    if not offered:
        cause = problem or "`anydevice doctor` says more."
        raise TooFewVisible(f"No GPU is visible. {cause}", starting=bool(problem and problem.starting))
    if lacks_model(offered, request.models):
        names = ", ".join(sorted({device.name or "one without a name" for device in offered}))
        raise TooFewVisible(
            f"No visible GPU is a {' or '.join(map(repr, request.models))}. Choose among: {names}."
        )
    if len(offered) < request.size:
        under = f" under {masks}" if (masks := vendor.masks_in_force()) else ""
        shown = plural(len(offered), "device")
        sentences = [
            f"{request.size} GPUs were requested, but {vendor.runtime} shows only {shown}{under}.",
            *(f"{device.label} is {device.fault}." for device in inventory.devices if not device.id),
            inventory.why_so_few,
            f"Ask for at most {len(offered)}.",
        ]
        raise TooFewVisible(" ".join(filter(None, sentences)))
    if slurm_withholds_gpus():
        raise TooFewVisible(
            "Slurm manages this node's GPUs and gave this job none, so it may give any of them to another "
            "job. Ask Slurm for them, as with --gpus, or set ANYDEVICE_ACCELERATOR=cpu."
        )
