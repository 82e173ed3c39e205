"""Time a cold search on each vendor beside NVIDIA's, from the start of the interpreter to its end.

The simulated drivers answer at once, so the figures compare this library's own work.
"""

import argparse

from harness import compare, interleave, machine, python, seconds

SEARCH = "from anydevice import reserve_devices; reserve_devices(2, accelerator={!r})"
OTHERS = {"amd": "AMD", "intel": "Intel"}


def cold_search(vendor):
    def measure():
        with machine({"vendor": vendor, "gpus": [{}] * 8}) as env:
            return seconds(python(SEARCH.format(vendor)), env)

    return measure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    median = interleave({name: cold_search(name) for name in ("nvidia", *OTHERS)}, parser.parse_args().rounds)
    for name, title in OTHERS.items():
        compare(f"A search for 2 of 8 GPUs, {title} / NVIDIA", median[name], median["nvidia"], 1.5)
