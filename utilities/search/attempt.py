"""One attempt to get devices: read, choose, announce, read the ledger again, probe, grant."""

import math
import time
from collections.abc import Sequence

from ..claims.ledger import OpenRecord
from ..claims.record import LEASE, Record
from ..exceptions import warn
from ..log import debug, is_debugging
from ..policy.plan import Plan, make_plan
from ..policy.request import ALL
from ..policy.safety import Obstacle, is_crowded
from ..system.children import Children, driver_timeout, started_ahead
from ..vendors.device import Condition, Device
from . import agreement, scanning
from .claimant import Claimant
from .own_claims import Claim, with_token
from .records import read_records

_MOST_ROUNDS = 200
_MOST_RESCANS = 3
_READING_LIFE_SECONDS = 2.0
_SIGNS_OF_A_PROBE = (Obstacle.BUSY, Obstacle.LOCKED, Obstacle.NO_ROOM)


def attempt(claimant: Claimant, is_last: bool) -> Claim | Plan:
    """Return the devices, or the plan that shows why they cannot be had now."""
    with started_ahead(claimant.vendor.probe_worker, claimant.request.spare_probes), Children() as probes:
        return _Attempt(claimant, probes, is_last).run()


class _Attempt:
    def __init__(self, claimant: Claimant, probes: Children, is_last: bool) -> None:
        self._claimant, self._request, self._probes = claimant, claimant.request, probes
        self._is_last = is_last
        self._rescans = self._collisions = 0
        claimant.forget_old_probes()
        self._read()
        self._outlast_until = time.monotonic() + driver_timeout()

    def run(self) -> Claim | Plan:
        for _ in range(_MOST_ROUNDS):
            plan = self._claimant.plan(self._inventory)
            if is_debugging():
                from ..policy.words import reasons_in

                debug("verdicts: %s", "; ".join(map(" ".join, reasons_in(plan).items())))
            siblings = self._claimant.siblings(plan.records)
            if claim := self._join(plan, siblings):
                return claim
            chosen = [] if any(sibling.is_pending for sibling in siblings) else plan.choose()
            could_be_more = not chosen or self._request.size == ALL
            has_waited = could_be_more and self._outlast_probes(plan, siblings)
            if has_waited or self._distrusts_reading(plan, chosen):
                self._read()
            elif needed := plan.needs_passed_over(can_wait=not self._is_last):
                self._claimant.retry(needed)
                self._read()
                # That may have taken a deadline, and another rank's probe must still be outlasted.
                self._outlast_until = time.monotonic() + driver_timeout()
            elif not chosen:
                break
            elif claim := self._claim(plan, chosen):
                return claim
        return plan

    def _read(self) -> None:
        self._ledger_at_reading = self._claimant.ledger.last_change()
        self._inventory = self._claimant.read_devices()
        self._stale_at = time.monotonic() + _READING_LIFE_SECONDS

    def _outlast_probes(self, plan: Plan, siblings: Sequence[Record]) -> bool:
        """Wait for the fate of claims that are still being probed, and say whether there were any.

        They may come to nothing, or be over in a moment, and a caller that will not wait would fail in vain.
        """
        pending = [record for record in (*plan.rivals, *siblings) if record.is_pending]
        has_no_next_attempt = self._is_last or self._request.size == ALL
        if not (pending and (has_no_next_attempt or siblings) and time.monotonic() < self._outlast_until):
            return False
        debug("waiting for the probes of %s", [record.token for record in pending])
        claimant = self._claimant
        claimant.ledger.watch(pending, plan.caller.now, self._outlast_until, claimant.ticket.beat)
        return True

    def _distrusts_reading(self, plan: Plan, chosen: Sequence[Device]) -> bool:
        # After Ctrl-Z or a long probe, a program outside anydevice may have taken a device that looked free.
        is_stale = bool(chosen) and time.monotonic() > self._stale_at
        # What looked like a job may have been the probe of a rival whose claim has gone since.
        saw_a_probe = (
            (not chosen or self._request.size == ALL)
            and any(verdict.refusal in _SIGNS_OF_A_PROBE for verdict in plan.verdicts)
            and self._claimant.ledger.last_change() != self._ledger_at_reading
        )
        if self._rescans >= _MOST_RESCANS or not (is_stale or saw_a_probe):
            return False
        self._rescans += 1
        return True

    def _join(self, plan: Plan, siblings: Sequence[Record]) -> Claim | None:
        """Take the answer that another rank of this job has been granted."""
        claimant = self._claimant
        for sibling in siblings:
            if held := with_token(sibling.token):  # It answered this rank's previous call too.
                return claimant.settle(held.posted, plan.inventory, plan.caller)
            if sibling.granted and (posted := claimant.ledger.join(sibling)):
                if posted.hold_as_rank(agreement.local_rank_in(claimant.identity.rank or "0")):
                    debug("joined %s, which another rank was granted", sibling.token)
                    return claimant.settle(posted, plan.inventory, plan.caller)
                posted.withdraw()
                claimant.unjoinable.add(sibling.token)
        return None

    def _claim(self, plan: Plan, chosen: Sequence[Device]) -> Claim | None:
        posted = self._claimant.post(self._record_for(plan, chosen))
        try:
            labels = [device.label for device in chosen]
            debug("posted %s %s on %s", self._request.kind, posted.record.token, labels)
            if self._has_collided(posted, plan, chosen):
                debug("withdrew, since another process has claimed one of those")
                posted.withdraw()
                self._back_off()
                return None
            # The ticket goes before the probe, so that the next waiter can start on its own.
            self._claimant.ticket.take_down()
            if not self._prove(plan, chosen):
                posted.withdraw()
                return None
            _warn_if_mixed(chosen)
            posted.grant()
            debug("granted %s", posted.record.token)
            return self._claimant.settle(posted, plan.inventory, plan.caller)
        except BaseException:
            posted.withdraw()
            raise

    def _record_for(self, plan: Plan, chosen: Sequence[Device]) -> Record:
        request, identity, now = self._request, self._claimant.identity, time.time()
        ids = [device.id for device in chosen]
        is_beside_others = any(is_crowded(plan.verdict_on(each).situation) for each in chosen)
        return identity._replace(
            kind=request.kind,
            gpus=ids,
            created=now,
            # A release that does not know `hold_until` keeps off for as long as this process lives.
            hold_until=now + request.hold if 0 < request.hold < math.inf else None,
            expires=None if request.hold else now,
            for_trainer=request.for_trainer or None,
            shared=request.budget is not None or is_beside_others,
            budgets={each.id: budget for each in chosen if (budget := request.budget_on(each)) is not None},
            answers=agreement.earlier_calls_answered_by(ids)
            if identity.job and request.kind == LEASE
            else None,
        )

    def _has_collided(self, posted: OpenRecord, plan: Plan, chosen: Sequence[Device]) -> bool:
        """Read the ledger again. Of two rivals, the later one to post is sure to see the other here."""
        everything = read_records(self._claimant.ledger, plan.inventory)
        records = [record for record in everything if record.token != posted.record.token]
        if any(sibling.alive for sibling in self._claimant.siblings(records)):
            return True
        caller = plan.caller._replace(now=time.time())
        after = make_plan(plan.request, plan.inventory, records, caller)
        known = {record.token for record in plan.records}
        verdicts = [after.verdict_on(device) for device in chosen]
        # A new lease may be no obstacle to this caller, but another device might now be better.
        has_new_lease = any(lease.token not in known for each in verdicts for lease in each.situation.leases)
        return has_new_lease or any(verdict.refusal for verdict in verdicts)

    def _back_off(self) -> None:
        """Both rivals may have withdrawn. A pause of random length keeps them from colliding again."""
        import random

        self._collisions += 1
        time.sleep(random.SystemRandom().uniform(0, 0.002 * 2 ** min(self._collisions, 6)))
        self._claimant.ticket.beat()

    def _prove(self, plan: Plan, chosen: Sequence[Device]) -> bool:
        """Probe the devices, except where the caller's job is at work, and say whether all may be granted."""
        in_use = {each.device.id for each in plan.verdicts if each.situation.is_at_work}
        at_work_on = in_use.union(plan.caller.contexts)
        unproven = [each for each in chosen if not (each.is_(Condition.PROVEN) or each.id in at_work_on)]
        began = time.monotonic()
        results = scanning.probe(self._claimant.vendor, unproven, self._probes)
        if any(device.is_(Condition.UNTRIED) for device in results):  # The scan had the ordinals wrong.
            self._read()
            return False
        self._claimant.note_probes(results, time.monotonic() - began)
        self._inventory = self._inventory.updated(results)
        # Where the probe was a device's first reading, that reading has yet to be judged.
        were_read = all(device.reading.measured for device in unproven)
        return were_read and all(device.is_(Condition.PROVEN) for device in results)


def _warn_if_mixed(chosen: Sequence[Device]) -> None:
    if len({device.name for device in chosen}) > 1:
        models = ", ".join(f"{device.label} is a {device.name}" for device in chosen)
        warn(f"The GPUs differ, so the slowest will set the pace: {models}. Ask for one model.")
