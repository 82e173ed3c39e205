"""Time a search for 2 GPUs beside Lightning's, as a launcher and as a trainer would meet it.

Lightning's search starts CUDA in the caller, which a trainer does next anyway. So the last row goes on
until both GPUs hold a tensor.
"""

import argparse
import statistics
import subprocess

from harness import machine, python

STEPS = {
    "torch": "import torch",
    "package": "from {package}.accelerators import find_usable_cuda_devices",
    "search": "devices = find_usable_cuda_devices(2)",
    "tensors": "[torch.empty(1, device=f'cuda:{{index}}') for index in devices]",
}
TRAINER = ("torch", "package", "search", "tensors")
# Each row has the steps that its program takes, and which of them are counted.
ROWS = {
    "From nothing imported": (("package", "search"), slice(0, 2)),
    "With torch already imported": (TRAINER, slice(1, 3)),
    "With the package imported too": (TRAINER, slice(2, 3)),
    "The same, until both GPUs hold a tensor": (TRAINER, slice(2, 4)),
}
PACKAGES = ("anydevice", "lightning.fabric")


def seconds_of_each(steps, package):
    lines = ["from time import perf_counter as now"]
    for step in steps:
        lines += ["began = now()", STEPS[step].format(package=package), "print(now() - began)"]
    with machine("realistic", cudart=True) as env:
        return list(map(float, subprocess.check_output(python("\n".join(lines)), env=env).split()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    programs = {(steps, package) for steps, _ in ROWS.values() for package in PACKAGES}
    samples = [{program: seconds_of_each(*program) for program in programs} for _ in range(rounds + 1)][1:]
    print(f"Simulated driver; medians of {rounds} interleaved rounds; ours / Lightning.")
    for title, (steps, counted) in ROWS.items():
        ours, theirs = (
            statistics.median(sum(sample[steps, package][counted]) for sample in samples)
            for package in PACKAGES
        )
        print(f"{title:58} {ours * 1000:.0f} ms / {theirs * 1000:.0f} ms = {ours / theirs:.2f}")
