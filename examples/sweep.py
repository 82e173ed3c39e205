"""Run more jobs than there are GPUs, each as soon as one is free.

python examples/sweep.py                          # train.py, for six numbers of steps
python examples/sweep.py --values 0.1 0.01 -- python my_script.py --lr {}
"""

import argparse
import sys
from pathlib import Path

from anydevice.utilities import reserve_cuda_devices

TRAIN = [sys.executable, str(Path(__file__).with_name("train.py")), "--accelerator", "cuda", "--steps", "{}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--values", nargs="+", default=["100", "200", "400", "800", "1600", "3200"])
    parser.add_argument("--budget", help="memory for each job, such as 10G, to run several on a GPU")
    parser.add_argument("command", nargs="*", default=TRAIN, help="{} stands for the value")
    options = parser.parse_args()

    jobs, refused = [], False
    try:
        for value in options.values:
            reservation = reserve_cuda_devices(1, budget=options.budget, timeout=None)
            print(f"{value}: starting on {reservation.uuids[0]}", file=sys.stderr)
            # The job now holds the GPU, and frees it by ending.
            jobs.append((value, reservation.popen([word.replace("{}", value) for word in options.command])))
    except (ValueError, RuntimeError, OSError) as error:
        print(error, file=sys.stderr)
        refused = True
    failed = [value for value, job in jobs if job.wait()]
    print(
        f"{len(jobs) - len(failed)} of {len(options.values)} jobs succeeded",
        *failed,
        sep="\nfailed: ",
        file=sys.stderr,
    )
    return 1 if failed or refused else 0


if __name__ == "__main__":
    sys.exit(main())
