"""Package exports that load on first use, so that a GPU search pays for nothing else."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module


def exporter(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """Return a module `__getattr__` that takes each name from the module given for it. `dir` lists them."""
    namespace = vars(sys.modules[package])
    namespace["__dir__"] = lambda: sorted({*namespace, *modules})

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value: object = getattr(import_module(modules[name], package), name)
        namespace[name] = value
        return value

    return load
