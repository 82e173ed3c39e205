"""Joining a mixin at run time to a base from whichever distribution the caller uses."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    _Lightning = Any
else:
    _Lightning = object


@functools.cache
def derive(mixin: Any, base: Any, backend: Any = None) -> Any:
    name = backend.__name__ if backend else base.__name__
    members = {"_recipe": (mixin, base, backend), "_base_module": sys.modules[base.__module__]}
    members |= {"__module__": __name__, "__doc__": mixin.__doc__}
    if backend:
        members["backend_class"] = backend
    return type(name, (mixin, base), members)


def _blank(*recipe: Any) -> object:
    return object.__new__(derive(*recipe))


class Derived(_Lightning):  # type: ignore[misc]
    def __reduce_ex__(self, protocol: Any) -> Any:
        usual = super().__reduce_ex__(protocol)
        # Spawned ranks cannot import a class that was built at run time. They can a user's subclass of one.
        return (_blank, self._recipe, *usual[2:]) if "_recipe" in vars(type(self)) else usual
