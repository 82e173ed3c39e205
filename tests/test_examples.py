import re
import sys

import pytest
from machine import ROOT, free_port

TRAIN = ROOT / "examples/train.py"


def score(result):
    assert result.returncode == 0, result.stderr
    (bits,) = re.findall(r"held-out loss: (\S+) bits per character", result.stdout)
    return float(bits)


@pytest.mark.parametrize("launcher", ["itself", "torchrun"])
def test_the_example_learns_on_two_processes(machine, launcher):
    command = [TRAIN, "--devices=2"]
    if launcher == "torchrun":
        port = free_port()
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", TRAIN]
    result = machine("no-driver").run(sys.executable, *command, "--steps=60", OMP_NUM_THREADS="1")
    # The frequencies of the characters alone give about 4.6 bits.
    assert score(result) < 4 and "rank 1: cpu" in result.stdout


def test_the_example_explains_a_missing_accelerator(machine):
    result = machine("no-driver").run(sys.executable, TRAIN, "--accelerator=CUDA")
    assert result.returncode == 1 and "No NVIDIA driver" in result.stderr and "Traceback" not in result.stderr
