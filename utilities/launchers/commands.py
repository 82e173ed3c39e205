"""Commands that would throw away or misuse the mask that `anydevice run` gives them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile

from ..system.host import read_text, torch_build
from ..units import parse_version

_STARTS_ELSEWHERE = {"srun": "Slurm", "sbatch": "Slurm", "tmux": "its server"}
_ACCELERATE = {
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.accelerate_cli",
    "accelerate.commands.launch",
}
_DEEPSPEED = {"deepspeed", "ds", "deepspeed.launcher.runner"}
_DEEPSPEED_OPTIONS = ("--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude", "-e")
# Programs that start another, and those of their options whose value may well be called "deepspeed".
_WRAPPERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("conda", "mamba", "micromamba"), ("-n", "--name", "-p", "--prefix")),
    **dict.fromkeys(("uv", "uvx"), ("--with", "--extra", "--group", "--from")),
    "pixi": ("-e", "--environment"),
    **dict.fromkeys(("apptainer", "numactl", "poetry", "singularity"), ()),
}
_DEFAULT_HOST_FILE = "/job/hostfile"  # DeepSpeed reads it unasked.
_UNRESERVED = "so the job would use GPUs that it has not reserved"
_HIP_MASK, _INTEL_MASK = "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


def check_command(command: Sequence[str], variables: Mapping[str, str]) -> None:
    """Raise `ValueError` if it would. A launcher inside a script or a quoted line is not seen.

    `variables` are those that give the job its GPUs, once that is known.
    """
    # What follows the script belongs to the script.
    words = list(takewhile(lambda word: not word.endswith(".py"), command))
    program, arguments = _launcher_in(words)
    parts = [part for word in arguments for part in word.split("=", 1)]
    options = {name: value for name, value in pairwise([*parts, ""]) if name.startswith("-")}
    options = {name[:2] + name[2:].replace("-", "_"): value for name, value in options.items()}
    if program in _STARTS_ELSEWHERE:
        raise ValueError(
            f"{program} has {_STARTS_ELSEWHERE[program]} start the job, which then gets neither these GPUs "
            f"nor their reservation. Put `anydevice run` inside the command that {program} is given."
        )
    if program in _ACCELERATE:
        _check_accelerate(options)
    elif program in _DEEPSPEED:
        _check_deepspeed({_spelt_out(name): value for name, value in options.items()})
    elif "--virtual_local_rank" in options:
        _check_virtual_ranks(words, variables)


def _launcher_in(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """Find it and its arguments behind `env`, `uv run` or `python -m`, but not in `--strategy deepspeed`."""
    wrapper = None  # While its own options are being read, many of which take no value.
    for place, (before, word) in enumerate(pairwise(["", *words])):
        if wrapper:
            is_value = before in _WRAPPERS[wrapper]
        else:
            is_value = before.startswith("--") and "=" not in before and "launch" not in words
        is_folder = os.sep in word and os.path.isdir(word)  # As /data/ds is.
        name = None if is_value or is_folder else os.path.basename(word).removesuffix(".exe")
        if name in {*_STARTS_ELSEWHERE, *_ACCELERATE, *_DEEPSPEED}:
            return name, words[place + 1 :]
        if before == "-m" and word[:1].isalpha():  # Some other module, and the rest are its arguments.
            break
        is_wrappers_own = word in ("run", "exec") or word.startswith("-") or before.startswith("-")
        wrapper = name if name in _WRAPPERS else wrapper if is_wrappers_own else None
    return None, words


def _spelt_out(name: str) -> str:
    """DeepSpeed also takes `-ilocalhost` and `--num_gpu`. A shorter start is likelier a module's option."""
    for option in (*_DEEPSPEED_OPTIONS, "--hostfile"):
        if name[:2] == option or (len(name) > 5 and option.startswith(name)):
            return option
    return name


def _check_accelerate(options: dict[str, str]) -> None:
    ids, source = options.get("--gpu_ids"), "accelerate's --gpu_ids"
    if ids is None:
        cache = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        saved = os.path.join(os.environ.get("HF_HOME", cache), "accelerate", "default_config.yaml")
        path = os.path.expanduser(options.get("--config_file", saved))
        # The file is YAML or JSON, and this is one of its plain values.
        found = re.search(
            r"""(?:^|[{,])\s*["']?gpu_ids["']?\s*:[ \t]*["']?([^\s"',#}]*)""", read_text(path), re.M
        )
        ids, source = found[1] if found else "all", f"gpu_ids in {path}"
    if ids not in ("all", "null", ""):
        raise ValueError(f"{source} replaces the mask, {_UNRESERVED}. Give --gpu_ids all.")


def _check_deepspeed(options: dict[str, str]) -> None:
    for name, value in options.items():
        if name in _DEEPSPEED_OPTIONS and (name, value) != ("--num_nodes", "1"):
            raise ValueError(
                f"With {name}, deepspeed ignores the mask, {_UNRESERVED}. "
                f"Leave {name} out, and it starts a rank on each reserved GPU."
            )
    if os.path.isfile(hosts := options.get("--hostfile") or options.get("-H") or _DEFAULT_HOST_FILE):
        raise ValueError(
            f"With the host file {hosts}, deepspeed ignores the mask, {_UNRESERVED}. Give -H /dev/null."
        )


def _check_virtual_ranks(words: Sequence[str], variables: Mapping[str, str]) -> None:
    """torchrun narrows CUDA's mask for each rank, and from torch 2.16 on HIP's too."""
    cause = "torchrun's --virtual-local-rank does not narrow {}, so all ranks would use one GPU."
    if "," in variables.get(_INTEL_MASK, ""):
        raise ValueError(f"{cause.format(_INTEL_MASK)} Leave that option out.")
    is_set = "," in variables.get(_HIP_MASK, "") and not any(word.endswith(_HIP_MASK) for word in words)
    if is_set and parse_version(torch_build().version) < (2, 16):
        raise ValueError(f"{cause.format(_HIP_MASK)} Start it with: env -u {_HIP_MASK} torchrun ...")
