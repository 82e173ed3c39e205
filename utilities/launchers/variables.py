"""The names under which each launcher tells a process its position."""

from typing import NamedTuple


class Variables(NamedTuple):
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
