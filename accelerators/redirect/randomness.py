"""Generators, seeds and random states.

On CUDA, the host and the device draw from separate generators. Programs rely on that when they seed the two
differently, as ranks do. The CPU and DirectML have only torch's default generator. There it becomes the
device's, since dropout and the like take no other, and what is drawn on the host is given a new one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import default_generator as torchs_generator
from torch.compiler import is_dynamo_compiling
from torch.utils.data import random_split

from ...utilities.exceptions import warn_once
from ..accelerator import Accelerator
from .journal import Function, Journal, answer, asked_by_insider, intercept_class
from .sides import destination
from .target import DEVICE, UNKNOWN, Target, names_cuda
from .tensors import functions_with

# The two generators use one algorithm. Given one seed, noise on the device would equal data from the host.
_SEED_MASK = 0x9E3779B9


def patch(journal: Journal, target: Target) -> None:
    accelerator = target.accelerator
    shares_generator = accelerator.generator().device.type == "cpu"
    mask = _SEED_MASK if shares_generator else 0

    def get_rng_state(device: Any = "cuda") -> torch.Tensor:
        where = target.device(device)
        return torchs_generator.get_state() if shares_generator else accelerator.get_rng_state(where)

    def set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
        if new_state.numel() != get_rng_state(device).numel():
            # Resuming from a checkpoint matters more than continuing its random numbers.
            warn_once(
                f"A random state from another kind of device cannot be restored on {target.name}, so it "
                "is ignored. Call torch.manual_seed() for a run that can be repeated."
            )
        elif shares_generator:
            torchs_generator.set_state(new_state.cpu())
        else:
            accelerator.set_rng_state(new_state.cpu(), target.device(device))

    def set_rng_state_all(new_states: Any) -> None:
        for device, state in zip(target.devices, new_states, strict=False):
            set_rng_state(state, device)

    def reseed(seed: int, everywhere: bool) -> None:
        """Like CUDA's, this starts nothing where no device is visible."""
        if shares_generator:
            torchs_generator.manual_seed(int(seed) ^ mask)
        elif target.count():
            # Through the state, because the accelerator's manual_seed would reseed the CPU as well.
            for device in target.properties if everywhere else [target.device()]:
                accelerator.set_rng_state(accelerator.generator(int(seed), device).get_state(), device)

    def initial_seed() -> int:
        return accelerator.generator(device=target.device()).set_state(get_rng_state()).initial_seed() ^ mask

    def fork_rng(original: Function, devices: Any = None, *args: Any, **kwargs: Any) -> Any:
        if devices is None and kwargs.get("device_type", "cuda") == "cuda":
            devices = range(target.count())  # torch itself would count none.
        devices = None if devices is None else list(devices)
        if devices and all(map(names_cuda, devices)) and len(args) < 4:
            kwargs["device_type"] = kwargs.get("device_type") or "cuda"
        if devices == [] and kwargs.get("enabled", True) and all(args[:1]):
            return _forking_the_host()  # torch's own would now restore the device's state too.
        return original(devices, *args, **kwargs)

    def make_generator(real: Function, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if names_cuda(device):
            return accelerator.generator(device=target.device(device))
        return real(*args, **kwargs)

    seeders: dict[str, Function] = {
        "manual_seed": lambda seed: reseed(seed, everywhere=False),
        "manual_seed_all": lambda seed: reseed(seed, everywhere=True),
        "seed": lambda: reseed(torch.Generator().seed(), everywhere=False),
        "seed_all": lambda: reseed(torch.Generator().seed(), everywhere=True),
    }
    for name, seeder in seeders.items():
        answer(journal, name, seeder, spare_insiders=True)  # torch.manual_seed reaches the target anyway.
    answer(journal, "initial_seed", initial_seed)
    answer(journal, "get_rng_state", get_rng_state)
    answer(journal, "get_rng_state_all", lambda: [get_rng_state(each) for each in range(target.count())])
    answer(journal, "set_rng_state", set_rng_state)
    answer(journal, "set_rng_state_all", set_rng_state_all)
    journal.intercept(torch.random, "fork_rng", fork_rng, spare_insiders=True)
    journal.set(torch.cuda, "default_generators", _DefaultGenerators(target, shares_generator))
    if shares_generator:
        _give_the_host_a_generator(journal)
        _save_with_the_hosts_state(journal, torchs_generator.get_state, torchs_generator.set_state)
    elif target.type == "mps":
        _save_with_the_hosts_state(journal, accelerator.get_rng_state, accelerator.set_rng_state)
    intercept_class(journal, "Generator", make_generator)


def _give_the_host_a_generator(journal: Journal) -> None:
    host = torch.Generator().set_state(torchs_generator.get_state())
    torchs_generator.manual_seed(int(torch.randint(2**62, ())))
    unused = torchs_generator.get_state()

    def hand_back() -> None:
        has_drawn = not torchs_generator.get_state().equal(unused)
        torchs_generator.set_state(host.get_state())
        if has_drawn:  # Or the next redirect would give the device the same numbers again.
            torch.randint(2**62, (), device="cpu")

    def is_host(device: Any) -> bool:
        return device is not DEVICE and device is not UNKNOWN and str(device) == "cpu"

    def drawing(original: Function, name: str) -> Function:
        def draw(*args: Any, **kwargs: Any) -> Any:
            is_open = kwargs.get("generator") is None and journal.active and not _is_tracing()
            if is_open and is_host(destination(name, args, kwargs)):
                kwargs["generator"] = host
            return original(*args, **kwargs)

        return draw

    def seed_both(original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        torchs_generator.manual_seed(int(kwargs["seed"] if kwargs else args[-1]) ^ _SEED_MASK)

    journal.on_undo(hand_back)
    for owner in (torch, torch.random):
        journal.set(owner, "default_generator", host)
    # Its default argument is torch's generator, which is now the device's.
    journal.on_undo(functools.partial(setattr, random_split, "__defaults__", random_split.__defaults__))
    random_split.__defaults__ = (host,)
    journal.intercept(torch.random, "_seed_custom_device", seed_both)  # The last device of torch.manual_seed.
    journal.intercept(Accelerator, "manual_seed", seed_both)
    for owner, name in functions_with("generator"):
        journal.replace(owner, name, drawing(getattr(owner, name), name))


def _save_with_the_hosts_state(journal: Journal, get_state: Function, set_state: Function) -> None:
    """torch's activation checkpoints pass over this device's generator, and must replay its dropout."""
    get_hosts_state = torch.get_rng_state

    def get_rng_state() -> Any:
        state: Any = get_hosts_state()
        if journal.active and asked_by_insider():
            state._of_the_device = get_state()
        return state

    def set_rng_state(original: Function, new_state: Any) -> None:
        original(new_state)
        if hasattr(new_state, "_of_the_device"):
            set_state(new_state._of_the_device)

    journal.replace(torch, "get_rng_state", get_rng_state)
    journal.intercept(torch, "set_rng_state", set_rng_state)


def _is_tracing() -> bool:
    """No tracer can record a generator."""
    return is_dynamo_compiling() or bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


@contextmanager
def _forking_the_host() -> Iterator[None]:
    state = torch.default_generator.get_state()
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


class _DefaultGenerators:
    """Looked up on use, because a device module fills its own tuple only when it starts."""

    def __init__(self, target: Target, shares_generator: bool) -> None:
        self._target, self._shares_generator = target, shares_generator

    def __len__(self) -> int:
        return self._target.count()

    def __getitem__(self, ordinal: int) -> Any:
        device = self._target.devices[ordinal]
        if self._shares_generator:
            return torchs_generator
        if device.type == "mps":
            return torch.mps._get_default_mps_generator()
        self._target.accelerator.get_rng_state(device)  # This starts the device.
        generators = getattr(getattr(torch, device.type, None), "default_generators", ())
        if not generators:
            raise self._target.refusal("torch.cuda.default_generators", "Make a torch.Generator('cuda')")
        return generators[device.index]
