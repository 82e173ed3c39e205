"""Measure what `anydevice list --watch` costs while it draws a busy machine."""

import contextlib
import subprocess
import sys
import time

from harness import ANYDEVICE, JOB, machine, report
from waiting import WINDOW_SECONDS, cpu_seconds, waiter

JOBS = 8
TERMINAL = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "150", "LINES": "40"}


def measure(vendor):
    with machine({"vendor": vendor, "gpus": [{}] * JOBS}) as env, contextlib.ExitStack() as stack:
        for job in [waiter(stack, env, "--", sys.executable, JOB, "--seconds=1000") for _ in range(JOBS)]:
            job.stdout.readline()
        waiter(stack, env, "--", "true").stderr.readline()  # Its age changes every frame.
        command = [ANYDEVICE, "list", "--watch"]
        watcher = stack.enter_context(
            subprocess.Popen(command, env=env | TERMINAL, stdout=subprocess.DEVNULL)
        )
        stack.callback(watcher.terminate)
        time.sleep(5)
        before = cpu_seconds(watcher.pid)
        time.sleep(WINDOW_SECONDS)
        share = (cpu_seconds(watcher.pid) - before) / WINDOW_SECONDS
        report(f"list --watch, {vendor}", f"{share:.1%} of one core", "under 5%", share < 0.05)


if __name__ == "__main__":
    print(f"Simulated drivers; {JOBS} busy GPUs, CPU time over {WINDOW_SECONDS} s, children included.")
    for name in ("nvidia", "amd", "intel"):
        measure(name)
