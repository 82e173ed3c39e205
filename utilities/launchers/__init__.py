"""The one reader of the variables that torchrun, Lightning, Slurm and MPI give to their ranks."""

from .ranks import Launcher, Rank, current_rank

__all__ = ["Launcher", "Rank", "current_rank"]
