"""A place in the queue, and sleeping until something that matters has changed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from ..policy.queue import ahead_of, is_no_harder
from ..system import locks
from .ledger import Entry, Ledger
from .record import HEARTBEAT_SECONDS, Record

POLL_SECONDS = 0.04
_FAR_POLL_SECONDS = 1.0
_NEAR_THE_FRONT = 4


def watch(
    ledger: Ledger,
    records: Sequence[Record],
    seen_at: float,
    give_up: float,
    has_news: Callable[[], bool] = lambda: False,
    interval: float = POLL_SECONDS,
) -> None:
    """Return once a record differs from how it was seen, there is other news, or the time is up."""
    before = [(record.token, _standing(record, seen_at)) for record in records]
    while time.monotonic() < give_up:
        if any(_standing(ledger.look(token), time.time()) != standing for token, standing in before):
            return
        time.sleep(max(0, min(interval, give_up - time.monotonic())))
        if has_news():
            return


def _standing(record: Record | None, now: float) -> object:
    if record is None or not record.alive:
        return None
    return record.granted, record.stuck, record.blocks(now), record.is_stopped(now)


class Place:
    """A ticket in the ledger. Its file is touched every second, so that a stopped waiter shows."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._entry: Entry | None = None
        self._left = threading.Event()
        self._heart: threading.Thread | None = None

    def take(self, ticket: Record, post: Callable[[Record], Entry]) -> None:
        """Post the ticket, unless it stands already. One that replaces another keeps its place."""
        if self._entry and self._entry.record._replace(token="") == ticket:
            return
        entry = post(ticket)
        self.leave()
        self._entry = entry
        self._left.clear()
        self._heart = threading.Thread(target=self._beat, args=(entry,), daemon=True)
        self._heart.start()

    def leave(self) -> None:
        entry, self._entry = self._entry, None
        if entry:
            self._left.set()
            entry.withdraw()
            if self._heart and self._heart.is_alive():
                self._heart.join()

    def set_stuck(self, stuck: bool) -> None:
        if self._entry:
            self._entry.set_flag(locks.STUCK, stuck)

    def follow(self, mine: Record, give_up: float, show_place: Callable[[int], None]) -> bool:
        """Sleep while someone ahead would be served by whatever serves this ticket. Say if it slept.

        So of many like waiters only the first reads the GPUs, and the others watch a few files.
        """
        slept = False
        while time.monotonic() < give_up:
            now = time.time()
            ahead = ahead_of(mine, self._ledger.read(), now)
            leaders = [ticket for ticket in ahead if is_no_harder(ticket, mine)][-_NEAR_THE_FRONT:]
            if not leaders:
                break
            self.set_stuck(False)  # Others can tell that from the leaders.
            show_place(len(ahead) + 1)
            interval = POLL_SECONDS if len(leaders) < _NEAR_THE_FRONT else _FAR_POLL_SECONDS
            watch(self._ledger, leaders, now, give_up, self._counter(ahead, show_place), interval)
            slept = True
        return slept

    def _counter(self, ahead: list[Record], show_place: Callable[[int], None]) -> Callable[[], bool]:
        """Keep the place up to date from the files' names alone."""
        tokens, seen = {ticket.token for ticket in ahead}, self._ledger.last_change()

        def count() -> bool:
            nonlocal seen
            if seen != (seen := self._ledger.last_change()):
                show_place(len(tokens.intersection(self._ledger.tokens())) + 1)
            return False

        return count

    def _beat(self, entry: Entry) -> None:
        while not self._left.wait(HEARTBEAT_SECONDS):
            entry.touch()
