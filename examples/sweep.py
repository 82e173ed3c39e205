"""Run more trials than there are GPUs, each as soon as one is free. With no GPU, they run on the CPU.

python examples/sweep.py                          # fit a curve with six learning rates
python examples/sweep.py --values 0.1 0.01 -- python my_script.py --lr {}
"""

import argparse
import subprocess
import sys
from concurrent.futures import as_completed

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import anydevice


def fit_curve(rate: str) -> str:
    import torch  # The task's process has it already, and the sweep itself does not need it.

    accelerator = anydevice.get_accelerator("auto")
    device = accelerator.device()  # The only one that this process can see.
    accelerator.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=float(rate))
    inputs = torch.linspace(-3, 3, 256).unsqueeze(1).to(device)
    for _ in range(300):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return f"loss {loss.item():.5f}"


def run_trial(value: str, command: list[str]) -> str:
    if not command:
        return fit_curve(value)
    subprocess.run([word.replace("{}", value) for word in command], check=True)
    return "done"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--values", nargs="+", default=["1", "0.3", "0.1", "0.01", "0.001", "0.0001"])
    parser.add_argument("--budget", help="memory for each job, such as 10G, to run several on a GPU")
    parser.add_argument("command", nargs="*", help="{} stands for the value")
    options = parser.parse_args()
    try:
        pool = anydevice.DevicePoolExecutor(budget=options.budget)
    except (ValueError, RuntimeError) as error:
        sys.exit(str(error))

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with pool, Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        trials = {pool.submit(run_trial, value, options.command): value for value in options.values}
        for trial in progress.track(as_completed(trials), len(trials), description="sweep"):
            error = trial.exception()
            console.print(f"{trials[trial]}: {f'failed: {error}' if error else trial.result()}")
    succeeded = sum(trial.exception() is None for trial in trials)
    console.print(f"{succeeded} of {len(trials)} jobs succeeded")
    return 0 if succeeded == len(trials) else 1


if __name__ == "__main__":
    sys.exit(main())
