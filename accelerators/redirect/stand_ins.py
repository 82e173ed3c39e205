"""Classes in place of torch's native ones, whose constructors cannot be patched.

A function would not do: these names are used in `isinstance`, in annotations and as bases.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from .journal import Function, Journal, asked_by_insider

_CAN_BE_A_BASE = 1 << 10  # Py_TPFLAGS_BASETYPE


def intercept_class(
    journal: Journal,
    name: str,
    make: Function,
    *,
    owner: ModuleType = torch,
    spare_insiders: bool = False,
    also: tuple[type, ...] = (),
) -> None:
    """Let `owner.<name>(...)` return `make(real_class, ...)`. Instances of `also` pass for its own."""
    real: Any = getattr(owner, name, None)
    if real is None:
        return

    class StandIn(type(real)):  # type: ignore[misc]
        """A program's subclass of the stand-in is of this class too, and must behave as usual."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            if not journal.active or (spare_insiders and asked_by_insider()):
                return real(*args, **kwargs)
            return make(real, *args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            if cls is not stand_in:
                return bool(super().__instancecheck__(value))
            return isinstance(value, real) or (isinstance(value, also) and not asked_by_insider())

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real) if cls is stand_in else bool(super().__subclasscheck__(other))

        # For `type(x) == torch.device`, and for tables of types that were filled earlier.
        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is stand_in and other is real)

        def __hash__(cls) -> int:
            return hash(real)

    bases = (real,) if real.__flags__ & _CAN_BE_A_BASE else ()
    stand_in: type = StandIn(name, bases, {"__module__": owner.__name__, "__doc__": real.__doc__})
    journal.set(owner, name, stand_in)
    journal.keep_scriptable(stand_in, real)
