"""Train a character model on the documentation that ships with Python, on any accelerator.

    python examples/train.py --accelerator auto --devices 1
    torchrun --nproc-per-node 2 examples/train.py

With more than one device, it starts a process for each and trains with DistributedDataParallel.
"""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from torch import nn

from anydevice.accelerators import Accelerator, get_accelerator

CONTEXT, SYMBOLS, BATCH = 12, 128, 256


def load_text() -> tuple[torch.Tensor, torch.Tensor]:
    """Return windows of characters for training, and others from text that training never sees."""
    # Some topics quote others, so a paragraph counts only where it first appears.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = " ".join(" ".join(paragraphs).split()).encode("ascii", "replace")
    codes = torch.tensor(list(text))
    cut = len(codes) * 19 // 20
    return codes[:cut].unfold(0, CONTEXT + 1, 1), codes[cut:].unfold(0, CONTEXT + 1, 1)


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(SYMBOLS, 16),
        nn.Flatten(),
        nn.Linear(CONTEXT * 16, 256),
        nn.GELU(),
        nn.Linear(256, SYMBOLS),
    )


def loss_on(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(windows[:, :-1]).float(), windows[:, -1])


def train(accelerator: Accelerator, device: torch.device, steps: int) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    print(
        f"rank {rank}: {accelerator.name()} on {device} ({accelerator.properties(device).name})\n",
        end="",
        flush=True,
    )
    accelerator.manual_seed(0)
    training, held_out = load_text()
    model = build_model().to(device)
    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scaler = accelerator.grad_scaler()
    order = torch.Generator().manual_seed(rank)
    for _ in track(range(steps), "training", console=Console(stderr=True), disable=rank > 0):
        windows = training[torch.randint(len(training), (BATCH,), generator=order)].to(device)
        with accelerator.autocast():
            loss = loss_on(parallel, windows)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    if rank == 0:
        with accelerator.inference_mode():
            score = loss_on(model, held_out.contiguous().to(device)).item() / math.log(2)
        print(f"held-out loss: {score:.3f} bits per character")


def run_rank(rank: int, name: str, indices: list[int] | None, steps: int, meeting: str | None) -> None:
    """Train on one device: `indices[rank]` or, under torchrun, the one that belongs to this rank."""
    accelerator = get_accelerator(name)
    device = accelerator.local_device() if indices is None else accelerator.device(indices[rank])
    accelerator.setup_device(device)
    if indices is None:
        dist.init_process_group(accelerator.distributed_backend)
    elif meeting:
        dist.init_process_group(accelerator.distributed_backend, meeting, world_size=len(indices), rank=rank)
    train(accelerator, device, steps)
    if indices is None or meeting:
        dist.destroy_process_group()
    accelerator.teardown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--accelerator", default="auto", help="auto, cuda, xpu, mps, directml, cpu, or one device: cuda:1"
    )
    parser.add_argument("--devices", type=int, default=1, help="how many, or -1 for all that are usable")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    try:
        accelerator = get_accelerator(options.accelerator)
        if "LOCAL_RANK" in os.environ:
            indices = None
        elif ":" in options.accelerator:
            indices = [accelerator.device().index or 0]
        else:
            indices = accelerator.find_usable_devices(options.devices)
    except (ValueError, RuntimeError) as error:
        sys.exit(str(error))
    if indices == []:
        sys.exit("There is no device to train on. Give --devices 1, or see `anydevice list`.")
    if indices is None or len(indices) == 1:
        run_rank(0, options.accelerator, indices, options.steps, None)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.accelerator, indices, options.steps, Path(folder, "meeting").as_uri()
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=len(indices))


if __name__ == "__main__":
    main()
