"""Reading a vendor's cards through a worker, so that a query that hangs or crashes hides nothing else.

One child reads all cards. If it falls silent or dies, each card that is still wanted gets a helper, which
announces its queries. A helper that dies or stalls is followed by one that leaves that query out. A card on
which a second query stalls has itself hung. `workers/queries.py` has the format of requests and reports.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..log import debug
from ..system.children import Child, Children, Message, driver_timeout, no_answer
from .base import Monitor
from .device import NOISE, Condition, Device

WORKERS = f"{__package__}.workers"
RUNTIME_WORKER = f"{WORKERS}.runtime"

Measure = Callable[[Device, Message], Device]  # Gives a device its share of its card's report.

_STALL_SECONDS = 1.0
_MONITOR_SECONDS = 0.15
_STALLED, _CRASHED = "it did not answer", "the driver's library crashed"


class _Helper:
    def __init__(self, card: Any, skipped: dict[str, str]) -> None:
        self.card, self.skipped = card, skipped
        self.asking: str | None = None


class CardReader:
    """One pass over the cards. All of its waits together take at most one deadline."""

    def __init__(
        self,
        children: Children,
        worker: str,
        request: Message,
        patience: float | None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.reports: dict[Any, Message] = {}  # The latest on each card.
        self.hung: dict[Any, str] = {}  # What to say of each card that was given up.
        self._children, self._worker, self._request = children, worker, request
        self._patience, self._variables = patience or math.inf, variables
        self._helpers: dict[Child, _Helper] = {}
        self._first_has_ended = False
        children.start(worker, bare=True).send(request, variables)

    def opening(self) -> Message:
        """Wait for the driver to start, and return the worker's first message, which may be an `error`."""
        answer = self._children.receive()
        self._first_has_ended = bool(answer and answer[1].get("ended"))
        return answer[1] if answer else {"error": no_answer(), "hung": True}

    def measure(
        self, devices: Sequence[Device], measured: Measure, remedy: Callable[[Device], str]
    ) -> list[Device]:
        """Return the devices with the last round's figures, or as hung. Those of no card are left out."""
        devices = [device for device in devices if device.card is not None]
        self.wait({device.card for device in devices}, self._request["rounds"])
        return [
            device.with_health(Condition.HUNG, f"{self.hung[device.card]}; {remedy(device)}")
            if device.card in self.hung
            else measured(device, self.reports[device.card])
            for device in devices
        ]

    def wait(self, cards: Collection[Any], until_round: int = 0) -> None:
        """Return when each card has a report of that round, or has hung."""
        while missing := [
            card for card in cards if card not in self.hung and self._round_of(card) < until_round
        ]:
            latest = {helper.card: helper for helper in self._helpers.values() if helper.card in missing}
            unhelped = [card for card in missing if card not in latest]
            busy = [each for each in latest.values() if each.asking and _STALLED not in each.skipped.values()]
            if unhelped and self._first_has_ended:
                seconds, busy = 0.0, []
            else:
                seconds = min(_STALL_SECONDS, driver_timeout() / 4) if unhelped or busy else self._patience
            if answer := self._children.receive(seconds):
                self._note(*answer)
            elif (unhelped or busy) and self._children.seconds_left > 0:
                for card in unhelped:
                    self._help(card, {})
                for helper in busy:
                    self._help(helper.card, {**helper.skipped, str(helper.asking): _STALLED})
            else:
                silence = "no answer" if self._children.seconds_left > 0 else no_answer()
                self.hung.update(dict.fromkeys(missing, f"hung: {silence}"))

    def _round_of(self, card: Any) -> int:
        return int(self.reports[card]["round"]) if card in self.reports else -1

    def _help(self, card: Any, skipped: dict[str, str]) -> None:
        debug("card %s is read by a child of its own, without %s", card, skipped)
        request = {**self._request, "only": [card], "unread": (), "skipped": skipped}
        child = self._children.start(self._worker, bare=True).send(request, self._variables)
        self._helpers[child] = _Helper(card, skipped)

    def _note(self, child: Child, message: Message) -> None:
        helper = self._helpers.get(child)
        if "card" in message and message["round"] >= self._round_of(message["card"]):
            self.reports[message["card"]] = message
        if helper is None:
            self._first_has_ended = bool(message.get("ended"))
        elif "error" not in message:
            helper.asking = message.get("asking")
        elif message.get("ended") and helper.asking:
            self._help(helper.card, {**helper.skipped, helper.asking: _CRASHED})
        elif message.get("ended"):  # There is no more to be had.
            known = self.reports.get(helper.card, {"card": helper.card, "answers": {}, "errors": {}})
            self.reports[helper.card] = {**known, "round": self._request["rounds"]}


def monitor_cards(
    devices: Sequence[Device],
    measured: Measure,
    children: Children,
    worker: str,
    request: Message,
    variables: Mapping[str, str] | None = None,
) -> Monitor | None:
    """Start one child that keeps reading the devices' cards. The request is a scan's, with a `pause`."""
    first_whole_round = request["rounds"]

    def to_devices(report: Message) -> list[Device]:
        is_whole = report.get("round", 0) >= first_whole_round
        return [measured(each, report) for each in devices if is_whole and each.card == report["card"]]

    cards, pause = {device.card for device in devices}, max(request["pause"], _MONITOR_SECONDS)
    if None in cards:
        return None
    request = request | {"only": list(cards), "rounds": math.inf, "pause": pause}
    children.start(worker, bare=True).send(request, variables)
    return Monitor(to_devices, patience=pause + 2 * _STALL_SECONDS)


def with_doubts(device: Device, report: Message) -> Device:
    """Keep a figure that the report lacks from making a device look idle."""
    reading, errors = device.reading, report["errors"]
    if "processes" not in report["answers"]:
        # The memory that is allowed for a desktop or a file cache could be a job's.
        device = device.with_reading(display=None, holds_cache=False)
    if "processes" in errors and reading.unified:
        return device.with_reading(doubt=f"its processes could not be read ({errors['processes'][0]})")
    has_job = any(not process.draws for process in reading.processes)
    may_hide_one = "processes" in errors and (reading.used or 0) > reading.idle_use + NOISE
    if "load" in errors and (has_job or may_hide_one):
        return device.with_reading(
            doubt=f"it is in use, and its load could not be read ({errors['load'][0]})"
        )
    return device
