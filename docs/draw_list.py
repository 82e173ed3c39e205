"""Redraw docs/list.svg: `anydevice list` on a simulated machine with two jobs and a waiter."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).resolve().parent
SIMULATOR = DOCS.parent / "tests/fleetsim"
ANYDEVICE = Path(sys.executable).with_name("anydevice")
WIDTH = 130
SVG = """<svg xmlns="http://www.w3.org/2000/svg" xml:space="preserve"
viewBox="0 0 {width} {terminal_height}">
<style>.{unique_id}-matrix {{font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace}}
{styles}</style><defs>{lines}</defs><rect width="100%" height="100%" fill="#292929"/>
<g transform="translate(10, 8)" class="{unique_id}-matrix">{matrix}</g></svg>
"""

sys.path.insert(0, str(SIMULATOR))
import fleetsim  # noqa: E402

JOBS = (  # The script, the options of `run`, its GiB, and the stream on which it shows that it is there.
    ("train.py", ["-n2"], 30, "stdout"),
    ("finetune.py", ["--budget=10G"], 14, "stdout"),
    ("pretrain.py", ["-n4"], 1, "stderr"),
)

fleet = fleetsim.load("busy-lab")
fleet["gpus"] = [{"utilization": 97}, {"utilization": 95}, {}, {"used_mib": 30000, "utilization": 64}, {}]
fleet["gpus"].append({"faults": ["lost"]})
with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
    env = {**os.environ, **fleetsim.environment(fleet, folder), "ANYDEVICE_DIR": f"{folder}/claims"}
    for name, options, gib, stream in JOBS:
        script = Path(folder, name)
        script.symlink_to(SIMULATOR / "job.py")
        command = [ANYDEVICE, "run", *options, "--", sys.executable, script, f"--gib={gib}", "--seconds=99"]
        job = stack.enter_context(subprocess.Popen(command, env=env, **{stream: subprocess.PIPE}))
        stack.callback(job.kill)
        getattr(job, stream).readline()
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(WIDTH)}
    output = subprocess.check_output([ANYDEVICE, "list"], env=env | terminal, text=True)

console = Console(record=True, width=WIDTH)
console.print(Text.from_ansi(output.rstrip()), end="\n\n")
console.save_svg(str(DOCS / "list.svg"), code_format=SVG)
