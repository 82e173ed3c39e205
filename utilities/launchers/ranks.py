"""Which launcher started this process, and as which rank."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from ..system.processes import ancestral_environments, arguments_of
from .schedulers import tasks_on_node

_SPECIAL_STEPS = 0xFFFFFFF0  # From here on, Slurm's step ids mean a batch script or salloc's shell.


class Variables(NamedTuple):
    """The names under which a launcher tells a process its position."""

    local_rank: str
    local_size: str
    global_rank: str
    world_size: str
    job: str = ""  # Differs from one launch to the next.


TORCH = Variables("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE", "TORCHELASTIC_ERROR_FILE")
SLURM = Variables("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_COMM_WORLD = ("COMM_WORLD_LOCAL_RANK", "COMM_WORLD_LOCAL_SIZE", "COMM_WORLD_RANK", "COMM_WORLD_SIZE")
MPI = (
    Variables(*(f"OMPI_{name}" for name in _COMM_WORLD))._replace(job="PMIX_NAMESPACE"),  # Open MPI
    Variables(*(f"MV2_{name}" for name in _COMM_WORLD)),  # MVAPICH's mpirun_rsh
    Variables("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    Variables("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_RANKID", "PMI_SIZE", "PALS_APID"),  # Cray
)


class Launcher(Enum):
    TORCHRUN = "torchrun"  # Also under accelerate and `fabric run`.
    PLAIN = "LOCAL_RANK"  # Whoever else sets torch's variables: Lightning, DeepSpeed, a script.
    MPI = "MPI"
    SLURM = "Slurm"


class Rank(NamedTuple):
    """A process's position in its job. What the launcher does not tell is None."""

    launcher: Launcher
    local_rank: int | None
    local_size: int | None
    global_rank: int | None
    world_size: int | None

    @property
    def is_alone(self) -> bool:
        """Whether it has no other rank to wait for. Some libraries leave a bare LOCAL_RANK=0 behind."""
        return self.world_size == 1 or self == (Launcher.PLAIN, 0, None, None, None)


def current_rank(environ: Mapping[str, str] = os.environ) -> Rank | None:
    """Return the position that the innermost launcher gave this process, or None if there is none.

    A job may have one rank. Raises `ValueError` if a local rank is not a number.
    """
    ranks = {names: rank for names in (TORCH, *MPI, SLURM) if (rank := _read(names, environ))}
    order = _innermost_first(list(ranks), environ)
    inner = ranks[order[0]] if order else None
    if inner and inner.launcher is Launcher.PLAIN and len(order) > 1:
        return _as_restated(inner, ranks[order[1]])
    return inner if TORCH in ranks else _with_torchs_world(inner, environ)


def rank_if_valid(environ: Mapping[str, str] = os.environ) -> Rank | None:
    """Do as `current_rank`, for a caller that can do without a rank and so has no error to report."""
    try:
        return current_rank(environ)
    except ValueError:
        return None


def is_sole_slurm_task(environ: Mapping[str, str] = os.environ) -> bool:
    """Say whether this is in a Slurm job that started no other task beside it, as with a batch script."""
    task = _slurm_task(number(environ, SLURM.local_rank) or 0, environ)
    return "SLURM_JOB_ID" in environ and (task is None or task.world_size == 1)


def without_rank(environ: Mapping[str, str]) -> dict[str, str]:
    """Return a copy under which a rank's child searches and trains alone."""
    of_ranks = {"NODE_RANK", "GROUP_RANK", *(name for names in (TORCH, *MPI) for name in names)}
    alone = {
        name: value
        for name, value in environ.items()
        if name not in of_ranks and not name.startswith("TORCHELASTIC_")
    }
    if not is_sole_slurm_task(environ):
        # Libraries that find themselves in a Slurm job expect these, so they are changed and not removed.
        sole = {SLURM.local_rank: "0", SLURM.global_rank: "0", SLURM.local_size: "1", SLURM.world_size: "1"}
        alone |= {name: value for name, value in (sole | {"SLURM_NTASKS": "1"}).items() if name in alone}
    return alone


def launch_name(rank: Rank, environ: Mapping[str, str]) -> str | None:
    """Return what is the same for all ranks of a Slurm step or an MPI job, and differs for the next."""
    names = _mpi_variables(environ)
    if names and rank.launcher is not Launcher.SLURM:
        if names.job in environ:
            return environ[names.job]
        if rank.local_size == rank.world_size:  # MPICH names no job, but one process starts all ranks.
            return mpi_starter(environ)
    if "SLURM_STEP_ID" in environ:
        return f"{environ.get('SLURM_JOB_ID')}.{environ['SLURM_STEP_ID']}"
    return None


def mpi_starter(environ: Mapping[str, str] = os.environ) -> str | None:
    """Return the pid of the process that started this node's MPI ranks, perhaps through a script."""
    names = _mpi_variables(environ)
    outside = (
        pid for pid, theirs in ancestral_environments() if names and not _agree(names, theirs, environ)
    )
    return next(map(str, outside), None)


def _mpi_variables(environ: Mapping[str, str]) -> Variables | None:
    return next((names for names in MPI if names.local_rank in environ), None)


def number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _read(names: Variables, environ: Mapping[str, str]) -> Rank | None:
    if environ.get(names.local_rank, "").strip() in ("", "-1"):  # Many scripts write -1 for "no rank".
        return None
    local_rank, local_size, global_rank, world_size = (number(environ, name) for name in names[:4])
    if local_rank is None:
        given = environ[names.local_rank]
        raise ValueError(f"{names.local_rank}={given!r:.60} is not a rank. Unset it or give 0, 1, ...")
    if names is SLURM:
        return _slurm_task(local_rank, environ)
    if names is not TORCH:
        return Rank(Launcher.MPI, local_rank, local_size, global_rank, world_size)
    if global_rank is None and number(environ, "NODE_RANK") == 0:  # Lightning sets no RANK.
        global_rank = local_rank
    launcher = Launcher.TORCHRUN if "TORCHELASTIC_RUN_ID" in environ else Launcher.PLAIN
    return Rank(launcher, local_rank, local_size, global_rank, world_size)


def _slurm_task(local_rank: int, environ: Mapping[str, str]) -> Rank | None:
    step = number(environ, "SLURM_STEP_ID")
    in_step = SLURM.local_size in environ if step is None else step < _SPECIAL_STEPS
    if not (in_step or local_rank):
        return None  # A batch script has SLURM_LOCALID too, and is no task of a step.
    if not local_rank and _is_typed_in_sruns_shell(environ):
        return None
    local_size = tasks_on_node(environ.get(SLURM.local_size, ""), number(environ, "SLURM_NODEID"))
    world_size = number(environ, SLURM.world_size) or number(environ, "SLURM_NTASKS")
    return Rank(Launcher.SLURM, local_rank, local_size, number(environ, SLURM.global_rank), world_size)


def _is_typed_in_sruns_shell(environ: Mapping[str, str]) -> bool:
    """People ask for four cores with `srun -n 4 --pty bash`. No other task runs what they type there."""
    task = number(environ, "SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in environ or task in (None, os.getpid()):
        return False
    arguments = arguments_of(task or 0)
    return bool(arguments) and all(argument.startswith("-") for argument in arguments[1:])


def _innermost_first(found: list[Variables], environ: Mapping[str, str]) -> list[Variables]:
    """Going up through the ancestors, the innermost launcher's variables are the first to be missing.

    Where that does not decide, the usual nesting stands: torchrun in MPI in Slurm.
    """
    for pid, theirs in ancestral_environments() if len(found) > 1 else ():
        newer = [names for names in found if not _agree(names, theirs, environ)]
        if not newer and SLURM in found and pid == number(environ, "SLURM_TASK_PID"):
            # Slurm started the task with all of them: a rank of another job called srun. Only a plain
            # LOCAL_RANK may be newer, since a script can set that and then exec the program.
            is_plain = TORCH in found and "TORCHELASTIC_RUN_ID" not in environ
            newer = [TORCH, SLURM] if is_plain else [SLURM]
        if newer:
            return newer + [names for names in found if names not in newer]
    return found


def _agree(names: Variables, first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    return all(first.get(name) == second.get(name) for name in names if name)


def _as_restated(plain: Rank, outer: Rank) -> Rank:
    """Scripts copy srun's or mpirun's figures into torch's variables. The original tells more."""
    theirs = outer.global_rank, outer.world_size
    is_copy = plain.world_size is None or (plain.global_rank, plain.world_size) == theirs
    if not is_copy or outer.world_size == 1:
        return plain
    if plain.local_rank == outer.local_rank:
        return outer
    return outer._replace(local_rank=plain.local_rank, local_size=None)  # The script deals the devices.


def _with_torchs_world(rank: Rank | None, environ: Mapping[str, str]) -> Rank | None:
    """Kubeflow, and scripts that spawn their own ranks, set RANK and WORLD_SIZE but no LOCAL_RANK."""
    sizes = (number(environ, name) for name in (TORCH.local_size, TORCH.global_rank, TORCH.world_size))
    given = Rank(Launcher.PLAIN, None, *sizes)
    if given.global_rank is None and given.local_size is None:
        return rank
    if rank is None or rank.world_size == 1:
        return given
    if rank.world_size is None:  # Cray's launcher may not tell it.
        return rank._replace(global_rank=given.global_rank, world_size=given.world_size)
    return rank
