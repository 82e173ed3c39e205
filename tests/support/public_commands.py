"""The commands' flags, JSON keys and exit statuses, as lines of public_api.txt.

All are read from real runs, so the first release can be asked the same questions.
"""

import json
import re
import sys

from machine import JOB, until

FLEET = {"gpus": [{}, {}]}
# Each is run while a job holds one of the two GPUs.
ENDINGS = (
    "find",
    "doctor",  # The machine's torch cannot be imported, which is a fault.
    "find --no-such-flag",
    "find -n 3",
    "find -n 2",
    "run -n 2 --timeout 0 -- true",
    "run -- ./not-executable",
    "run -- no-such-command",
    "run -- false",
    "redirect --to no-such-backend not-executable",
    "redirect --to cpu .",
    "redirect --to cpu no-such-script.py",
)


def commands(box, *program):
    """`box` is a machine of FLEET, and `program` starts the `anydevice` command on it."""

    def call(*arguments):
        return box.run(*program, *arguments)

    def keys_of(command):
        return set(_keys(f"json {command}", json.loads(call(command, "--json").stdout)))

    overview = call("--help").stdout
    yield from _flags("command anydevice", overview)
    for name in re.findall(r"^    (\w+) ", overview, re.MULTILINE):
        yield from _flags(f"command anydevice {name}", call(name, "--help").stdout)

    yield from keys_of("find")
    yield from keys_of("doctor")
    # It goes over its budget, so the listing has a flag as well as a holder and a process.
    job = [sys.executable, JOB, "--gib=2", "--seconds=1000"]
    assert box.spawn(*program, "run", "--budget=1G", "--", *job).stdout.readline()
    (box.folder / "not-executable").touch()
    for ending in ENDINGS:
        yield f"exit status {call(*ending.split()).returncode}: anydevice {ending}"
    box.spawn(*program, "run", "-n2", "--", "true")
    yield from until(lambda: "json list.queue[].pid" in (keys := keys_of("list")) and keys)


def _flags(command, text):
    """Read the usage and the list of options. The name of a flag's value is no promise."""
    usage = text.partition("\n\n")[0]
    options = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
    yield command
    for flag, value in re.findall(r"(?<![\w-])(--?[a-z][a-z-]*)( [A-Z]+)?", "\n".join([usage, *options])):
        yield f"{command} {flag}{' VALUE' if value else ''}"


def _keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
