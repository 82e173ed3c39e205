"""Slurm's ways of writing lists of nodes, counts of tasks and GPU bindings."""

from __future__ import annotations

import re
from typing import NamedTuple


class Binding(NamedTuple):
    kind: str  # per_task, single, closest, map_gpu or mask_gpu
    argument: str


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


def parse_binding(text: str) -> Binding | None:
    """Read "gres/gpu:verbose,map_gpu:0,1+gres/nic:closest", or a part of it. "none" gives None."""
    pattern = (
        r"(?:^|\+)(?:(?:gres[/:])?gpu:)?(?:verbose,)?(per_task|single|closest|map_gpu|mask_gpu):?([^+]*)"
    )
    found = re.search(pattern, text.strip().lower())
    return Binding(found[1], found[2]) if found else None


def listed_gpus(binding: Binding, tasks: int) -> list[list[int]] | None:
    """Return the GPUs of each task under map_gpu or mask_gpu, whose list repeats as often as needed."""
    listed: list[list[int]] = []
    try:
        for entry in binding.argument.split(","):
            value, _, repeats = entry.partition("*")
            number = int(value, 16 if value.startswith("0x") else 10)
            bits = [bit for bit in range(number.bit_length()) if number >> bit & 1]
            listed += [bits if binding.kind == "mask_gpu" else [number]] * min(int(repeats or 1), tasks)
    except ValueError:
        return None
    return [listed[task % len(listed)] for task in range(tasks)] if listed else None
