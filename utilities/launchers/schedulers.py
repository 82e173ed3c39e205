"""What Slurm and Ray have given to this process, and what Slurm says of its nodes and tasks."""

import functools
import os
import re
import sys

_GRANTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE")


def ray_withholds_gpus() -> bool:
    """Say whether this task got no GPU, on a node whose GPUs Ray gives to others. Ray then hides none."""
    ray = sys.modules.get("ray")
    if not (ray and hasattr(ray, "is_initialized") and ray.is_initialized()):
        return False
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE or ray.get_gpu_ids():
        return False
    return any(
        node["Resources"].get("GPU") for node in ray.nodes() if node["NodeID"] == context.get_node_id()
    )


def slurm_withholds_gpus() -> bool:
    """Say whether this is a Slurm job that got no GPU, on a node whose GPUs Slurm gives to other jobs.

    Raises `ValueError` if Slurm cannot be asked, as in a container.
    """
    node = os.environ.get("SLURMD_NODENAME")
    if not node or "SLURM_JOB_ID" not in os.environ or any(name in os.environ for name in _GRANTS):
        return False
    return _has_managed_gpus(node)


@functools.cache
def _has_managed_gpus(node: str) -> bool:
    resources = node_setting(node, "Gres")  # As in "gpu:8", "gpu:a100:4(S:0-1),shard:32" or "(null)".
    if resources is None:
        raise ValueError(
            f"Slurm gave this job no GPU, and `scontrol show node {node}` does not tell whether it gives "
            "this node's to other jobs. Ask Slurm for them, as with --gpus. If it manages none here, unset "
            "SLURMD_NODENAME."
        )
    return bool(re.search(r"(^|,)gpu:([^:,(]+:)*[1-9]", resources))


def node_setting(node: str, name: str) -> str | None:
    """Ask the controller. None means that it cannot be reached, or does not tell."""
    import subprocess

    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rf"\b{name}=(\S+)", shown.stdout)
    return found[1] if found else None


def first_node(nodes: str) -> str:
    """Turn "gpu[07-09,12],cpu1" into "gpu07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0].strip()


def tasks_on_node(counts: str, node: int | None) -> int | None:
    """Read one node's figure from "4(x2),3". If the node is unknown, all must agree."""
    runs = [re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", run.strip()) for run in counts.split(",")]
    if node is None:
        return int(runs[0][1]) if len(runs) == 1 and runs[0] else None
    for run in filter(None, runs):
        node -= int(run[2] or 1)
        if node < 0:
            return int(run[1])
    return None
