"""Turning the redirect on and off. There is at most one in a process."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from ..accelerator import Accelerator
from ..registry import get_accelerator
from .naming import describe

if TYPE_CHECKING:
    import torch

    from .journal import Journal

_lock = threading.RLock()
_latest: _Installation | None = None


@dataclass(frozen=True)
class _Installation:
    accelerator: Accelerator
    journal: Journal


class Redirect:
    """What `redirect_cuda` returns. Leaving its `with` block ends a redirect that its call began."""

    def __init__(self, journal: Journal | None, began_here: bool) -> None:
        self._journal = journal
        self._began_here = began_here

    def undo(self) -> None:
        """Put torch back as it was. Tensors stay where they are. Calling it again does nothing."""
        with _lock:
            if self._journal is not None:
                self._journal.undo()

    def __enter__(self) -> Redirect:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._began_here:
            self.undo()


def redirect_cuda(
    to: str | torch.device | Accelerator = "auto", *, slice_attention: bool | None = None
) -> Redirect:
    """Send everything that asks for CUDA to another accelerator, from now on and in every thread.

    `to` is what `get_accelerator` takes, or an accelerator. If that is CUDA, nothing changes. With an
    index, as in "xpu:1", that device is the only one. `slice_attention` turns attention in slices on
    or off; by default it is on for devices that cannot allocate 4 GiB at once.

    A repeated call joins the redirect that is in force. A failure leaves torch as it was.
    """
    global _latest
    if slice_attention is not None and not isinstance(slice_attention, bool):
        raise TypeError(f"slice_attention is True, False or None, not {slice_attention!r:.60}.")
    import_module("torch")  # First, because under `anydevice redirect` this begins a redirect.
    with _lock:
        current = _latest if _latest is not None and _latest.journal.active else None
        if current is not None and isinstance(to, str) and to.strip().lower() == "auto":
            to = current.accelerator
        accelerator = to if isinstance(to, Accelerator) else get_accelerator(to)
        if current is not None:
            _check_same_target(current.accelerator, accelerator)
        elif accelerator.device_type == "cuda":
            return Redirect(None, began_here=False)

        from . import attention
        from .install import install

        if current is None:
            _latest = _Installation(accelerator, install(accelerator, slice_attention))
            return Redirect(_latest.journal, began_here=True)
        if slice_attention is not None:
            attention.patch(current.journal, current.accelerator, slice_attention)
        return Redirect(current.journal, began_here=False)


def _check_same_target(current: Accelerator, wanted: Accelerator) -> None:
    same_device = wanted._default_index is None or wanted.device() == current.device()
    if type(wanted) is not type(current) or not same_device:
        raise RuntimeError(
            f"CUDA is already redirected to {describe(current)}, so it cannot go to {describe(wanted)}. "
            "Call undo() on the first redirect, or name the same accelerator."
        )
