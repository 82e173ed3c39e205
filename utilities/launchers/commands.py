"""Commands that would throw away or misuse the mask that `anydevice run` gives them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile

from ..system.host import read_text, torch_build
from ..units import parse_version

_STARTS_ELSEWHERE = {"srun": "Slurm", "sbatch": "Slurm", "tmux": "its server"}
_ACCELERATE = ("accelerate", "accelerate.commands.accelerate_cli")  # Followed by "launch".
_ACCELERATE_LAUNCH = ("accelerate-launch", "accelerate.commands.launch")
_DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
_DEEPSPEED_OPTIONS = ("--num_gpus", "--num_accelerators", "--include", "-i", "--exclude", "-e")
_NAMING_OPTIONS = ("-n", "--name", "--with")  # conda's and uv's. What follows may be called "deepspeed".
_DEFAULT_HOST_FILE = "/job/hostfile"  # DeepSpeed reads it unasked.
_UNRESERVED = "so the job would use GPUs that it has not reserved"
_HIP_MASK, _INTEL_MASK = "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


def check_command(command: Sequence[str], variables: Mapping[str, str]) -> None:
    """Raise `ValueError` if it would. A launcher inside a script or a quoted line is not seen.

    `variables` are those that give the job its GPUs, once that is known.
    """
    # What follows the script belongs to the script.
    words = list(takewhile(lambda word: not word.endswith(".py"), command))
    parts = [part for word in words for part in word.split("=", 1)]
    options = {name: value for name, value in pairwise([*parts, ""]) if name.startswith("-")}
    options = {name[:2] + name[2:].replace("-", "_"): value for name, value in options.items()}
    programs = set(_programs(words))
    if program := min(programs.intersection(_STARTS_ELSEWHERE), default=None):
        raise ValueError(
            f"{program} has {_STARTS_ELSEWHERE[program]} start the job, which then gets neither these GPUs "
            f"nor their reservation. Put `anydevice run` inside the command that {program} is given."
        )
    if programs.intersection(_ACCELERATE_LAUNCH) or (
        programs.intersection(_ACCELERATE) and "launch" in words
    ):
        _check_accelerate(options)
    if programs.intersection(_DEEPSPEED):
        _check_deepspeed(options)
    if "--virtual_local_rank" in options:
        _check_virtual_ranks(words, variables)


def _programs(words: Sequence[str]) -> Iterator[str]:
    """Yield what may be a program, as behind `env` or `python -m`, but not in `--strategy deepspeed`."""
    is_in_wrapper = False  # Among the options of `conda run` or the like, many of which take no value.
    for before, word in pairwise(["", *words]):
        may_be_a_value = before.startswith("--") and "=" not in before and "launch" not in words
        is_value = before in _NAMING_OPTIONS or (may_be_a_value and not is_in_wrapper)
        if not is_value and (os.sep not in word or not os.path.isdir(word)):  # As /data/ds is.
            yield os.path.basename(word).removesuffix(".exe")
        if before == "-m":  # The rest are the module's arguments.
            return
        is_option = word.startswith("-") or before.startswith("-")
        is_in_wrapper = word in ("run", "exec") or (is_in_wrapper and is_option)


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
        refused = _DEEPSPEED_OPTIONS if value == "1" else (*_DEEPSPEED_OPTIONS, "--num_nodes")
        if name.strip("-") and any(each.startswith(name) for each in refused):  # It takes abbreviations.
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
