"""A result of `trainer_kwargs` that serves any number of trainers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


class ReusableArguments(dict[str, Any]):
    """A strategy object belongs to the trainer that took it, so the next `**` gets new objects."""

    def __init__(self, build: Callable[[], dict[str, Any]]) -> None:
        super().__init__(build())
        self._build, self._strategy = build, self["strategy"]

    def __iter__(self) -> Iterator[str]:
        # Python's `**` calls `keys` only on a dict that overrides this.
        self._renew_if_taken()
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def keys(self) -> Any:
        self._renew_if_taken()
        return super().keys()

    def _renew_if_taken(self) -> None:
        is_taken = getattr(self._strategy, "accelerator", None) is not None
        if is_taken and self.get("strategy") is self._strategy:
            fresh = self._build()
            self["strategy"] = self._strategy = fresh["strategy"]
            renewed = {type(plugin): plugin for plugin in fresh["plugins"]}
            if "plugins" in self:  # The caller may have added some since.
                self["plugins"] = [renewed.get(type(plugin), plugin) for plugin in self["plugins"]]
