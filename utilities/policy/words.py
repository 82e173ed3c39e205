"""How verdicts are said. Nothing may branch on these texts."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..claims.record import LEASE, TICKET, UNKNOWN, Record
from ..exceptions import DevicesUnavailableError, ImpossibleRequestError
from ..units import MIB, format_bytes, format_seconds, plural
from .occupancy import Level, looks_used
from .plan import Plan, Verdict, make_plan
from .request import Request
from .safety import Flaw, Obstacle, is_crowded
from .situation import Caller, Situation

_WORTH_MENTIONING = 256 * MIB
_MOST_PIDS = 16


class OptionNames(NamedTuple):
    """How the caller would write an option."""

    wait: str = "timeout="
    accept: str = "allow_busy=True"


class Standing(NamedTuple):
    status: str  # "usable", "occupied", "reserved", "unhealthy" or, for one request, "unsuitable".
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is None:
            return self.status
        # A reservation's reason is a whole phrase, as in "reserved by ann".
        return self.reason if self.status == "reserved" else f"{self.status}: {self.reason}"


def standing_of(verdict: Verdict, request: Request, caller: Caller) -> Standing:
    situation, refusal = verdict.situation, verdict.refusal
    if refusal is Flaw.UNHEALTHY:
        return Standing("unhealthy", situation.device.fault)
    if isinstance(refusal, Flaw):
        return Standing("unsuitable", _flaw(refusal, situation, request))
    if verdict.kept_for:
        return Standing("reserved", f"reserved for {name_of_writer(verdict.kept_for)}, who waits")
    if refusal is Obstacle.RESERVED:
        return Standing("reserved", _claims(situation.reservations, situation.device.id, caller))
    if refusal or is_crowded(situation):
        return Standing("occupied", _occupation(refusal, situation, request, caller))
    return Standing("usable", _remark(situation))


def name_of_writer(record: Record) -> str:
    return f"{record.user} ({record.program}, pid {record.pid})" if record.pid else record.user


def _flaw(flaw: Flaw, situation: Situation, request: Request) -> str | None:
    device, needed = situation.device, " and ".join(map(str, request.memory_needs))
    capacity = format_bytes(device.reading.capacity or 0)
    return {
        Flaw.NOT_ASKED_FOR: f"it is a {device.name or 'device without a name'}, which was not asked for",
        Flaw.TORCH_CANNOT_RUN: device.torch_problem,
        Flaw.ONLY_ALONE: device.alone,
        Flaw.TAKES_NO_BUDGET: "it is in exclusive mode, where jobs cannot share it, so it takes no budget",
        Flaw.MEMORY_UNKNOWN: f"its free memory is unknown, and {needed} is needed",
        Flaw.TOO_SMALL: f"it has {capacity} for programs, and {needed} is needed",
        Flaw.WEAK: "it is much weaker than the others, so it is left out unless its model is asked for",
    }[flaw]


def _occupation(
    obstacle: Obstacle | None, situation: Situation, request: Request, caller: Caller
) -> str | None:
    if obstacle is Obstacle.FULL:
        return situation.device.health.text
    if obstacle is Obstacle.NO_ROOM:
        needed = request.bytes_needed_on(situation.device)
        return f"{format_bytes(situation.free or 0)} free, and {format_bytes(needed)} is needed"
    if obstacle is Obstacle.LOCKED:
        return "another process has it in exclusive mode"
    if situation.leases and obstacle is not Obstacle.BUSY:
        return _claims(situation.leases, situation.device.id, caller)
    return _figures(situation)


def _remark(situation: Situation) -> str | None:
    if situation.device.health.repair:
        return f"{situation.device.health.repair}, so it comes last; reset it when it is idle"
    if situation.is_weak:
        return "much weaker than the others, so it comes last"
    if situation.use.level is not Level.IDLE:
        return _figures(situation)
    if situation.handed_out:
        return "just handed out"
    # The vendor's tool shows use that counts for nothing: a desktop's, a cache's, or load that lags.
    return _figures(situation) if looks_used(situation.device) else None


def _figures(situation: Situation) -> str:
    """Quote what the vendor's tool shows, and then how much of that counted."""
    device, others = situation.device, situation.use.others
    if device.reading.doubt:
        return device.reading.doubt
    used = others if device.reading.used is None else device.reading.used
    memory = "no memory in use" if device.reading.used == 0 else "in use"
    if used:
        of_total = f" of {format_bytes(device.reading.total)}" if device.reading.total else ""
        memory = f"{format_bytes(used)}{of_total} in use"
    if others and used - others > _WORTH_MENTIONING:
        memory += f" ({format_bytes(others)} by other jobs)"
    return memory if device.reading.load is None else f"{memory}, {device.reading.load}% load"


def _claims(claims: Sequence[Record], device_id: str, caller: Caller) -> str:
    return "; ".join(_claim(claim, device_id, caller) for claim in claims)


def _claim(claim: Record, device_id: str, caller: Caller) -> str:
    if claim.kind == UNKNOWN:
        return f"reserved by {name_of_writer(claim)} through another version of anydevice"
    is_callers = claim.token in caller.holds or claim.token in caller.jobs
    text = "leased" if claim.kind == LEASE else "reserved"
    text += f" by {'this process itself' if is_callers else name_of_writer(claim)}"
    text += f" for {format_seconds(caller.now - claim.created)}"
    if device_id in claim.budgets:
        text += f", budget {format_bytes(claim.budgets[device_id])}"
    if claim.token in caller.jobs:
        text += f", whose child {caller.jobs[claim.token]} is taken for its job"
    if claim.lingers_until and not claim.alive:
        return text + ", for the job that `anydevice find` was run for"
    if claim.heirs:
        pids = ", ".join(map(str, claim.heirs[:_MOST_PIDS]))
        return text + f", which has ended but left processes (end pid {pids} to free it)"
    return text


def summary(plan: Plan) -> str:
    """Say in one line what a waiter waits for, as in "2 GPUs; 3 reserved, 1 usable"."""
    counts = Counter(
        standing_of(each, plan.request, plan.caller).status if each.refusal else "usable"
        for each in plan.verdicts
    )
    standings = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    return f"{plural(plan.request.fewest, 'GPU')}; {standings}"


def who_is_in_the_way(plan: Plan) -> str:
    heading = f"anydevice is waiting for {plural(plan.request.fewest, 'GPU')}."
    return "\n".join([heading, *_table(reasons_in(plan)), *_own_claims_hint(plan)])


def _own_claims_hint(plan: Plan) -> list[str]:
    if any(rival.token in plan.caller.holds for rival in plan.rivals):
        return ["This process holds GPUs itself. release_devices() gives them back."]
    return []


def shortage(plan: Plan, names: OptionNames) -> DevicesUnavailableError:
    request, found, usable = plan.request, reasons_in(plan), plan.usable
    asked = "1 GPU was" if request.fewest == 1 else f"{request.fewest} GPUs were"
    lines = [f"{asked} requested and {usable} {'is' if usable == 1 else 'are'} usable.", *_table(found)]
    ordinals = {device.label: device.ordinal for device in plan.inventory.visible}
    reasons: dict[int | str, str] = {
        label if (ordinal := ordinals.get(label)) is None else ordinal: text for label, text in found.items()
    }
    if not plan.is_possible():
        lines.append(f"Waiting would not help. {_what_to_change(request)}")
        return ImpossibleRequestError("\n".join(lines), reasons)
    lines += _own_claims_hint(plan)
    last_ticket = plan.ticket(Record(TICKET, pid=plan.caller.pid, created=math.inf))
    if others := plan.waits_for_each_other_with(last_ticket):
        owners = " and ".join(map(name_of_writer, others))
        lines.append(f"This process and {owners} each wait for a GPU that the other keeps.")
        return DevicesUnavailableError("\n".join([*lines, "Ask for all GPUs in one call."]), reasons)
    remedy = f"Wait {'longer ' if request.timeout else ''}with {names.wait}"
    if _would_busy_ones_do(plan):
        remedy += f", or accept a busy GPU with {names.accept}"
    return DevicesUnavailableError("\n".join([*lines, remedy + "."]), reasons)


def _what_to_change(request: Request) -> str:
    changes = ["fewer GPUs"] if request.fewest > 1 else []
    if request.memory_needs:
        changes.append("less memory")
    return f"Ask for {' or '.join(changes)}." if changes else "`anydevice doctor` says more."


def _would_busy_ones_do(plan: Plan) -> bool:
    request = plan.request._replace(allow_busy=True)
    lenient = make_plan(request, plan.inventory, plan.records, plan.caller, plan.ahead)
    return not plan.request.allow_busy and lenient.usable >= request.fewest


def reasons_in(plan: Plan) -> dict[str, str]:
    reasons = {each.device.label: str(standing_of(each, plan.request, plan.caller)) for each in plan.verdicts}
    nameless = [device for device in plan.inventory.devices if device.fault and not device.id]
    return reasons | {device.label: str(Standing("unhealthy", device.fault)) for device in nameless}


def _table(reasons: dict[str, str]) -> list[str]:
    width = max(map(len, reasons))
    return [f"  {label:{width}}  {text}" for label, text in reasons.items()]
