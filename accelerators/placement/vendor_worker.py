"""What the generic vendor asks an accelerator, and the child in which it asks."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any

from ...utilities.system.children import Message, driver_timeout
from ..common.backend import Backend
from ..common.lazy_torch import torch

_STALL_SECONDS = 1.0

Query = Callable[[Backend, int], Message]


def work(request: Message) -> Iterator[Message]:
    """Introduce the devices. Then try those that the request names, or read them, once or over and over."""
    with contextlib.suppress(Exception):  # The backend will say what is wrong with torch.
        import_module("torch")
    yield {"has_torch": True}
    vendor: Any = pickle.loads(request["vendor"])
    backend = vendor.backend()
    introduction = vendor.introduce(backend)
    yield introduction
    if "try" in request:
        yield from _ask_in_threads(_try, backend, request["try"])
        return
    readable = [fields for fields in introduction["devices"] if fields["id"] not in request.get("unread", ())]
    every = sorted(fields["ordinal"] for fields in readable if "ordinal" in fields)
    while True:
        yield from _ask_in_threads(read, backend, every if request["read"] is None else request["read"])
        if "repeat" not in request:
            return
        time.sleep(request["repeat"])


def answer_about(query: Query, backend: Backend, index: int) -> Message:
    """Return what a query finds out about one device, or its `failure`."""
    try:
        return {"ordinal": index, **query(backend, index)}
    except Exception as error:
        return {"ordinal": index, "failure": f"{type(error).__name__}: {error}"}


def read(backend: Backend, index: int) -> Message:
    properties, memory = backend.properties(index), backend.memory(index)
    sizes = memory.total, memory.free, memory.allocated if memory.reserved is None else memory.reserved
    total, free, own = (None if size is None else int(size) for size in sizes)
    # An estimate leaves out other processes, and the host's memory counts all of them.
    knows_use = not (memory.estimated or properties.integrated)
    return {
        "identity": {
            "name": properties.name and str(properties.name),
            "integrated": bool(properties.integrated),
        },
        "reading": {
            "total": total,
            "free": free,
            "used": total - free if knows_use and total is not None and free is not None else None,
            "estimated": bool(memory.estimated),
            "unified": bool(properties.integrated),
        },
        "own": own,
    }


def _try(backend: Backend, index: int) -> Message:
    pattern = torch.arange(255, dtype=torch.float32)  # Under Wine, DirectML cannot add 256.
    try:
        there = pattern.to(backend.device(index))
        if not (there + there).cpu().equal(pattern * 2):
            raise ArithmeticError("it gave wrong numbers back")
    except Exception as error:
        if not backend.is_out_of_memory(error):
            raise
        return {"full": True}
    return {}


def _ask_in_threads(query: Query, backend: Backend, indices: Sequence[int]) -> Iterator[Message]:
    """Ask about one device after another, but go on past one that stalls, so that it hides no other."""
    answers: SimpleQueue[Message] = SimpleQueue()

    def ask(index: int) -> None:
        answers.put(answer_about(query, backend, index))

    late = 0
    for index in indices:
        threading.Thread(target=ask, args=(index,), daemon=True).start()
        try:
            yield answers.get(timeout=min(_STALL_SECONDS, driver_timeout() / 4))
        except Empty:
            late += 1
    yield from (answers.get() for _ in range(late))
