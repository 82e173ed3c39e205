"""The `anydevice` command. Each subcommand's module is imported only when it runs."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
import warnings
from importlib import import_module

from .. import __version__
from ..utilities.exceptions import DevicesUnavailableError, ImpossibleRequestError
from ..utilities.system import terminal
from ..utilities.system.host import OPEN_FILES_REMEDY

__all__ = ["main"]


def main() -> int:
    options = _parser().parse_args(_with_module_apart(sys.argv[1:]))
    terminal.obey_signals_as_pid_1()
    warnings.showwarning = lambda message, *_, **__: terminal.status.say(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A job's name may have letters that it cannot encode.
        sys.stdout.reconfigure(errors="replace")
    try:
        return _run(options)
    except KeyboardInterrupt:
        return terminal.die_of("SIGINT")


def _run(options: argparse.Namespace) -> int:
    try:
        exit_status: int = import_module(f".{options.module}", __name__).main(options)
        if sys.stdout:
            sys.stdout.flush()
        return exit_status
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        if terminal.is_closed_pipe(error):
            terminal.status.finish()
            return terminal.die_of("SIGPIPE")
        # By its words, because a C extension that cannot be opened gives an ImportError, which has no errno.
        if isinstance(error, OSError | ImportError) and os.strerror(errno.EMFILE) in str(error):
            terminal.status.say(f"{error}. {OPEN_FILES_REMEDY}.")
        elif isinstance(error, ImportError):
            raise
        else:
            terminal.status.say(error)
        may_pass = isinstance(error, DevicesUnavailableError) and not isinstance(
            error, ImpossibleRequestError
        )
        return terminal.NOT_FREE if may_pass else terminal.WRONG_CALL
    finally:
        terminal.status.finish()


def _with_module_apart(arguments: list[str]) -> list[str]:
    """Like Python, `redirect` takes -mNAME, which argparse would read as a row of flags."""
    for place, word in enumerate(arguments[1:] if arguments[:1] == ["redirect"] else (), start=1):
        if word.startswith("-m") and word != "-m":
            return [*arguments[:place], "-m", word[2:], *arguments[place + 1 :]]
        if word == "--" or not (word.startswith("-") or arguments[place - 1] == "--to"):
            break  # The rest is the program's.
    return arguments


def _count(text: str) -> int:
    try:
        return -1 if text.strip().lower() == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int {text!r:.40}. Give a count, or all.") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="anydevice", description="Find, share and check GPUs.")
    parser.add_argument("--version", action="version", version=f"anydevice {__version__}")
    commands = parser.add_subparsers(
        required=True, metavar="{list,find,run,doctor,redirect}", prog="anydevice"
    )

    def command(name: str, module: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False
        )
        added.set_defaults(module=module)
        return added

    listing = command("list", "listing", "show every device, who is on it, and the queue")
    find = command("find", "find", "print a mask of usable GPUs, as for CUDA_VISIBLE_DEVICES")
    run = command("run", "run", "wait for GPUs, reserve them, and run a command on them")
    doctor = command("doctor", "doctor", "check which backends work here, and say why not")
    redirect = command("redirect", "redirect", "run a CUDA-only program, and its workers, on another device")
    for searching in (find, run):
        searching.add_argument(
            "-n", type=_count, default=1, help="how many GPUs, or all that are usable (default 1)"
        )
        searching.add_argument(
            "--accelerator",
            metavar="NAME",
            default="auto",
            help="cuda, rocm, xpu:1, cpu and so on (default: ANYDEVICE_ACCELERATOR, or any GPU)",
        )
        searching.add_argument("--model", metavar="NAME", help="only this model, as in A100 or 'A100,H100'")
        searching.add_argument("--min-free", metavar="SIZE", help="free memory on each, as in 20G or 90%%")
        searching.add_argument(
            "--allow-busy", action="store_true", help="take an occupied GPU if no other is left"
        )
    find.set_defaults(timeout=0, budget=None)
    run.add_argument("--budget", metavar="SIZE", help="share each GPU with other jobs, using this much")
    run.add_argument("--name", help="what others see the job as (default: its script)")
    run.add_argument("--timeout", metavar="TIME", help="give up after, say, 90s or 2h (default: never)")
    run.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="run through no shell"
    )
    redirect.usage = "%(prog)s [--to NAME] [--slice-attention] (SCRIPT | -m MODULE) [ARGS...]"
    redirect.add_argument("--to", default="auto", metavar="NAME", help="xpu, mps, cpu, xpu:1 and so on")
    redirect.add_argument("--slice-attention", action="store_const", const=True, help="attend in slices")
    redirect.add_argument("-m", action="store_true", help="the program is a module, as for python -m")
    redirect.add_argument("program", nargs=argparse.REMAINDER, help="a script or a module, and its arguments")
    listing.add_argument("--watch", action="store_true", help="redraw every second, until Ctrl-C")
    for reporting in (listing, find, doctor):
        reporting.add_argument("--json", action="store_true", help="print JSON")
    return parser
