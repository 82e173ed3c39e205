"""Repairs after `Module.to`, which for some devices replaces each parameter with a new object."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.weak import WeakIdKeyDictionary

# Weak, so that an old parameter lasts only while something, such as an optimizer, holds it.
_successors = WeakIdKeyDictionary()


@contextmanager
def tracking_parameters(module: torch.nn.Module | None) -> Iterator[None]:
    """Note what replaces each parameter, and tie again the weights that the move unties."""
    slots = [
        (owner._parameters, name, parameter)
        for owner in (() if module is None else module.modules())
        for name, parameter in owner._parameters.items()
        if parameter is not None
    ]
    yield
    replacements: dict[int, torch.nn.Parameter | None] = {}
    for table, name, old in slots:
        if table[name] is not old:
            table[name] = _successors[old] = replacements.setdefault(id(old), table[name])


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that was built before the move at the parameters that the model now has."""
    has_stale_state = False
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            new = old
            while new in _successors:  # Trainer moves the model there and back on every call.
                new = _successors[new]
            if new is not old:
                group["params"][position] = new  # In place: LBFGS keeps this list.
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
                    has_stale_state = True
    if has_stale_state:
        optimizer.load_state_dict(optimizer.state_dict())  # Puts the state where each parameter is.
