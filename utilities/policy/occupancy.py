"""How much others use a device, judged from one reading."""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

from ..units import GIB, MIB
from ..vendors.device import NOISE, Device, DeviceProcess

_BUSY_MEMORY = GIB
_BUSY_LOAD = 30
_CONTEXT_MEMORY = 768 * MIB  # About the most that a context costs.


class Level(IntEnum):
    IDLE = 0
    LIGHT = 1
    BUSY = 2
    LOCKED = 3  # Another process has it in exclusive mode.


class OwnContext(NamedTuple):
    """The caller's context on a device. Without one, an equal pid proves nothing: containers renumber."""

    pid: int
    torch_memory: int | None


class Use(NamedTuple):
    level: Level
    others: int = 0  # The memory that counts against the device.
    own: int = 0  # The caller's own memory.
    excused: int = 0  # That of the other processes which do not count.


def judge_use(device: Device, context: OwnContext | None = None, excused: Collection[int] = ()) -> Use:
    """Leave out what the desktop, the caller and the `excused` processes use."""
    listed = {process.pid: process.memory or 0 for process in device.reading.processes}
    own = (listed.get(context.pid) or _CONTEXT_MEMORY + (context.torch_memory or 0)) if context else 0
    excused = set(excused) - {context.pid} if context else excused
    of_excused = sum(listed.get(pid, 0) for pid in excused)
    jobs = _jobs_of_others(device, context, excused)
    others = _memory_of_others(device, jobs, excused=own + of_excused)
    in_use = bool(jobs) or others > NOISE
    is_loaded = not (own or of_excused) and _is_loaded_by_a_job(device, bool(jobs), in_use)
    if device.exclusive and not context and (in_use or of_excused):
        level = Level.LOCKED
    elif others > _BUSY_MEMORY or is_loaded or (device.reading.doubt and not context):
        level = Level.BUSY
    else:
        level = Level.LIGHT if in_use else Level.IDLE
    return Use(level, others, own, of_excused)


def is_known_to_be_idle(device: Device, context: OwnContext | None = None) -> bool:
    shows_use = device.reading.used is not None or device.reading.load is not None
    return shows_use and judge_use(device, context).level is Level.IDLE


def _jobs_of_others(
    device: Device, context: OwnContext | None, excused: Collection[int]
) -> list[DeviceProcess]:
    jobs = [job for job in jobs_on(device) if job.pid not in excused]
    if context is None:
        return jobs
    if any(process.pid == context.pid for process in device.reading.processes):
        return [job for job in jobs if job.pid != context.pid]
    # In a container, one of these is the caller under its host pid. Go by the total, if there is one.
    return [] if _used_by_programs(device) is not None or len(jobs) == 1 else jobs


def _is_loaded_by_a_job(device: Device, has_jobs: bool, in_use: bool) -> bool:
    """Load lags a job's end and belongs to no one process, so it counts only where a job can explain it."""
    may_be_a_job = has_jobs if drives_desktop(device) else in_use or _used_by_programs(device) is None
    return may_be_a_job and (device.reading.load or 0) >= _BUSY_LOAD


def looks_used(device: Device) -> bool:
    """Say whether its bare figures would make a person ask who is using it."""
    reading = device.reading
    return (reading.used or 0) - reading.idle_use > NOISE or (reading.load or 0) >= _BUSY_LOAD


def is_desktop_program(process: DeviceProcess) -> bool:
    """Browsers and compositors compute too, and on Windows every program seems to."""
    return process.draws and (not process.computes or (process.memory or 0) <= _BUSY_MEMORY)


def jobs_on(device: Device) -> list[DeviceProcess]:
    return [process for process in device.reading.processes if not is_desktop_program(process)]


def drives_desktop(device: Device) -> bool:
    """A driver may say that no display is active while a desktop runs, so the programs count too."""
    memories = [process.memory for process in device.reading.processes if is_desktop_program(process)]
    return bool(device.reading.display) or None in memories or sum(filter(None, memories)) > NOISE


def _used_by_programs(device: Device) -> int | None:
    return None if device.reading.holds_cache else device.reading.used


def _memory_of_others(device: Device, jobs: Collection[DeviceProcess], excused: int) -> int:
    of_jobs, used = sum(job.memory or 0 for job in jobs), _used_by_programs(device)
    if used is None:
        return of_jobs
    total = device.reading.total or 0
    drawn = sum(process.memory or 0 for process in device.reading.processes if is_desktop_program(process))
    unlisted = used - device.reading.idle_use - excused - of_jobs - drawn
    if drives_desktop(device):
        unlisted -= total // 4  # Real desktops hold gigabytes that no process is listed for.
    # Beyond half the card it is a renderer or a game, not a desktop.
    return of_jobs + max(0, unlisted) + max(0, drawn - total // 2)
