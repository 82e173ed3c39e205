"""32 short torch tasks on four simulated GPUs: the executor against a new interpreter for each.

Both sides reserve a GPU for every task. The tasks compute on the CPU, as simulated GPUs run no kernels.
"""

import argparse
import textwrap

from harness import interleave, machine, python, report, seconds

TASK = """
import torch
model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    optimizer.zero_grad()
    model(torch.ones(32, 64)).square().mean().backward()
    optimizer.step()
"""

EXECUTOR = """
import anydevice
def task(_):{body}
with anydevice.DevicePoolExecutor() as pool:
    list(pool.map(task, range({count})))
"""

INTERPRETERS = """
import sys, anydevice
command = [sys.executable, "-c", {task!r}]
jobs = [anydevice.reserve_devices(timeout=None).popen(command) for _ in range({count})]
assert not any([job.wait() for job in jobs])
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    pooled = python(EXECUTOR.format(body=textwrap.indent(TASK, "    "), count=options.tasks))
    separate = python(INTERPRETERS.format(task=TASK, count=options.tasks))
    with machine({"gpus": [{}] * 4}, cudart=True) as env:
        env["OMP_NUM_THREADS"] = "1"
        took = interleave(
            {"executor": lambda: seconds(pooled, env), "interpreters": lambda: seconds(separate, env)},
            options.rounds,
        )
    ratio = took["interpreters"] / took["executor"]
    report(
        f"{options.tasks} short torch tasks, against a new interpreter each",
        f"{took['executor']:.1f} s against {took['interpreters']:.1f} s: {ratio:.1f}x sooner",
        "at least 5x",
        ratio >= 5,
    )


if __name__ == "__main__":
    main()
