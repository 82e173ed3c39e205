"""Where the ranks of a job meet to start a process group."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from .ranks import Launcher, Rank, launch_name
from .schedulers import first_node, node_setting

_PORTS = range(15000, 29000)  # Below torchrun's defaults, and below those that the kernel hands out.
_TORCH_PORT = 29500


class Rendezvous(NamedTuple):
    """What `init_process_group` needs."""

    rank: int
    world_size: int
    address: str
    port: int


def rendezvous(rank: Rank, environ: Mapping[str, str] = os.environ) -> Rendezvous:
    """Return where the ranks meet. Raises `RuntimeError`, with the remedy, if they cannot agree on it."""
    if rank.global_rank is None or rank.world_size is None:
        raise RuntimeError(
            "The launcher does not tell this process its global rank and the size of its world. "
            "Set RANK and WORLD_SIZE for each process, or start them with torchrun."
        )
    address = environ.get("MASTER_ADDR", "").strip() or _address_of_rank_zero(rank, environ)
    given = environ.get("MASTER_PORT", "").strip()
    if given and not (given.isdecimal() and int(given) < 2**16):
        raise RuntimeError(f"MASTER_PORT={given!r:.60} is not a port. Unset it, or give a free one.")
    port = int(given) if given else _port_of_job(rank, environ)
    return Rendezvous(rank.global_rank, rank.world_size, address, port)


def _address_of_rank_zero(rank: Rank, environ: Mapping[str, str]) -> str:
    if rank.world_size in (1, rank.local_size):
        return "127.0.0.1"
    # Open MPI's step leaves out the node on which mpirun itself runs.
    nodes = "SLURM_STEP_NODELIST" if rank.launcher is Launcher.SLURM else "SLURM_JOB_NODELIST"
    node = first_node(environ.get(nodes, ""))
    if not node or (rank.global_rank == 0 and environ.get("SLURMD_NODENAME", node) != node):
        raise RuntimeError(
            f"The launcher does not tell these {rank.world_size} ranks on which host rank 0 runs. Give "
            "them its name in MASTER_ADDR, as with `mpirun -x MASTER_ADDR=HOST` or `mpiexec -genv`."
        )
    return _address_of_node(node)


def _address_of_node(node: str) -> str:
    """Slurm's name for a node is usually its host name. Where it is not, Slurm knows the address."""
    try:
        socket.getaddrinfo(node, None)
    except OSError:
        if address := node_setting(node, "NodeAddr"):
            return address
        raise RuntimeError(f"Rank 0's node, {node}, has no known address. Set MASTER_ADDR.") from None
    return node


def _port_of_job(rank: Rank, environ: Mapping[str, str]) -> int:
    """Return a port that every rank works out alike, and that another job on the host hardly will."""
    name = launch_name(rank, environ)
    return _PORTS[zlib.crc32(name.encode()) % len(_PORTS)] if name else _TORCH_PORT
