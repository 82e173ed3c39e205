"""Telling someone how a wait goes."""

from __future__ import annotations

import math
import time

from ..policy import words
from ..policy.plan import Plan
from ..system.stderr import log_in_background

_TELL_AFTER_SECONDS = 5.0


class Observer:
    """Its methods must return at once, and may raise to end the wait."""

    def on_place(self, place: int, waiting_for: str) -> None:
        """The place in the queue, or what stands in the way, may have changed."""

    def on_tick(self, plan: Plan) -> None:
        """Called at least once a second, other than during a driver call."""


class TellOnce(Observer):
    """Says who is in the way, once a wait has lasted long enough to look like a hang."""

    def __init__(self) -> None:
        self._tell_at = time.monotonic() + _TELL_AFTER_SECONDS

    def on_tick(self, plan: Plan) -> None:
        if time.monotonic() >= self._tell_at:
            self._tell_at = math.inf
            log_in_background(words.who_is_in_the_way(plan))
