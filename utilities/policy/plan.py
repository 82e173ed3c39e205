"""One look at the machine on behalf of one request: a verdict on every device, and the choice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..claims.record import LINGER_SECONDS, TICKET, Record
from ..vendors.device import Condition, Device, Inventory
from . import queue
from .preference import Candidate, choose, preference_of
from .queue import Availability, Machine
from .request import Request
from .safety import Flaw, Obstacle, flaw_of, is_asked_for, is_busy, leaves_out_weak, obstacle_of
from .situation import Caller, Situation, situation_of


class Verdict(NamedTuple):
    situation: Situation
    refusal: Flaw | Obstacle | None
    kept_for: Record | None = None

    @property
    def device(self) -> Device:
        return self.situation.device

    @property
    def could_ever_serve(self) -> bool:
        return not isinstance(self.refusal, Flaw)


class Plan(NamedTuple):
    request: Request
    inventory: Inventory
    records: Sequence[Record]
    caller: Caller
    ahead: Sequence[Record]  # The tickets that come first.
    machine: Machine
    verdicts: list[Verdict]

    def choose(self) -> list[Device]:
        candidates = [
            Candidate(situation.device, preference_of(situation, self.request), situation.free or 0)
            for situation, refusal, _ in self.verdicts
            if refusal is None
        ]
        return choose(candidates, self.request.size, self.inventory.links)

    def verdict_on(self, device: Device) -> Verdict:
        return next(verdict for verdict in self.verdicts if verdict.device.id == device.id)

    @property
    def rivals(self) -> list[Record]:
        """The claims and the tickets in the way."""
        found = [record for each in self.verdicts for record in (*each.situation.rivals, each.kept_for)]
        return list({record.token: record for record in found if record}.values())

    @property
    def usable(self) -> int:
        return sum(each.refusal is None for each in self.verdicts)

    def is_possible(self) -> bool:
        """Say whether waiting could help."""
        hopeful = sum(each.could_ever_serve or each.device.is_(Condition.STARTING) for each in self.verdicts)
        return hopeful >= self.request.fewest

    def needs_passed_over(self, can_wait: bool) -> set[str]:
        """Return the devices that are noted as hung, if the request would fail for lack of them."""
        request = self.request
        noted = [
            each.situation
            for each in self.verdicts
            if each.device.is_(Condition.PASSED_OVER) and is_asked_for(each.device, request)
        ]
        could_serve = sum(each.could_ever_serve for each in self.verdicts)
        if could_serve < request.fewest <= could_serve + len(noted):
            return {each.device.id for each in noted}
        # The job that hung a device often still holds it. Whether a budget fits beside it takes a reading.
        unreserved = [each for each in noted if not each.reservations or request.budget is not None]
        if not can_wait and self.usable < request.fewest <= self.usable + len(unreserved):
            return {each.device.id for each in unreserved}
        return set()

    def seconds_until_served(self) -> float | None:
        """Return how long the leases that `anydevice find` left are in the way, if nothing else is."""
        ends = sorted(
            max(claim.lingers_until or math.inf for claim in each.situation.rivals) - self.caller.now
            for each in self.verdicts
            if each.refusal is Obstacle.LEASED and not is_busy(each.situation)
        )
        ends = [end for end in ends if 0 < end <= LINGER_SECONDS]
        lacking = self.request.fewest - self.usable
        return ends[lacking - 1] if 0 < lacking <= len(ends) else None

    def waits_for_each_other_with(self, ticket: Record) -> list[Record]:
        """Return the waiters with which the caller is deadlocked, if it came last and so has to give up."""
        others = [each for each in queue.waiting(self.records) if each.pins != ticket.pins]
        circle = queue.deadlocked([*others, ticket], self.machine) if ticket.pins else []
        return circle[:-1] if circle and circle[-1] is ticket else []

    def ticket(self, identity: Record) -> Record:
        """Return the record that says what the caller waits for."""
        acceptable = [
            each.device
            for each in self.verdicts
            if each.could_ever_serve and each.device.id not in self.caller.reserved
        ]
        return identity._replace(
            kind=TICKET,
            size=self.request.fewest,
            wants={device.id: self.request.bytes_needed_on(device) for device in acceptable},
            allow_busy=self.request.allow_busy,
            shared=self.request.budget is not None,
            holds=sorted(self.caller.holds),
            pins=sorted(self.caller.pins) if self.caller.pins and math.isinf(self.request.timeout) else None,
        )

    def is_stuck(self, ticket: Record) -> bool:
        """Say whether the caller should hold nobody back, as the claims that will end do not suffice."""
        wanted = [each for each in self.verdicts if each.device.id in ticket.wants]
        at_hand = [each for each in wanted if each.refusal in (None, Obstacle.KEPT)]
        claimed = [each.device.id for each in wanted if each not in at_hand and each.situation.rivals]
        # Claims that waiters hold do not count as ending, lest free devices idle in a deadlock. With none
        # free that cannot happen, so they do count, and this waiter keeps its turn for when one ends.
        machine = self.machine
        if not at_hand:
            lasting = machine.lasting - queue.held_by_waiters(self.records) - self.caller.holds
            machine = machine._replace(lasting=lasting)
        coming = [id_ for id_ in claimed if machine.availability(ticket, id_) is Availability.LATER]
        return len(at_hand) + len(coming) < ticket.size


def offered_devices(inventory: Inventory, request: Request) -> list[Device]:
    if request.needs_ordinals:
        return inventory.visible
    return inventory.visible + [each for each in inventory.devices if each.permitted and each.ordinal is None]


def make_plan(
    request: Request,
    inventory: Inventory,
    records: Sequence[Record],
    caller: Caller,
    ahead: Sequence[Record] = (),
) -> Plan:
    devices, claims = offered_devices(inventory, request), queue.claims_by_device(records)
    situations = [situation_of(each, claims.get(each.id, ()), caller, devices) for each in devices]
    machine = queue.machine_of(inventory.devices, records, caller)
    kept = queue.kept_for_waiters(ahead, machine, caller.ancestors)
    verdicts = []
    for situation, flaw in zip(situations, _flaws(situations, request), strict=True):
        refusal = flaw or obstacle_of(situation, request)
        waiter = kept.get(situation.device.id)
        # What the caller holds or computes on is not the queue's to give away.
        if waiter and not (refusal or situation.own or situation.is_at_work):
            verdicts.append(Verdict(situation, Obstacle.KEPT, waiter))
        else:
            verdicts.append(Verdict(situation, refusal))
    return Plan(request, inventory, records, caller, ahead, machine, verdicts)


def _flaws(situations: Sequence[Situation], request: Request) -> list[Flaw | None]:
    flaws = [flaw_of(situation.device, request) for situation in situations]
    unwanted = [each.is_weak and not (each.parents or each.is_at_work) for each in situations]
    others = sum(not flaw and not weak for flaw, weak in zip(flaws, unwanted, strict=True))
    if not leaves_out_weak(request) or others < request.fewest:
        return flaws
    return [flaw or (Flaw.WEAK if weak else None) for flaw, weak in zip(flaws, unwanted, strict=True)]
