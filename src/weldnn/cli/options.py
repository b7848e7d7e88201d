"""The options that commands share, and the printing of reports and errors."""

import io
import signal
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from weldnn.cli.report import Report
from weldnn.core.errors import WeldnnError, printable
from weldnn.graph.options import OPTIMIZATIONS, PRECISIONS
from weldnn.runtime.pool import MAX_THREADS, set_num_threads

FILE = click.Path(dir_okay=False, path_type=Path)
DIFFERS, BAD_INPUT, INTERRUPTED = 1, 2, 128 + signal.SIGINT

_Command = Callable[..., Any]
_INPUTS_HELP = """

An INPUT is an .npy, .npz or image file, or a shape such as 1x3x224x224 to fill with seeded noise.
Inputs come in the model's order, or as NAME=INPUT."""

pixels_option = click.option(
    "--pixels",
    type=click.Choice(["imagenet", "unit", "signed", "raw"]),
    help="Scale images by ImageNet's statistics, to 0..1, to -1..1, or not at all.  "
    "[default: imagenet, or raw for an input of integers]",
)
disable_option = click.option(
    "--disable",
    multiple=True,
    type=click.Choice(OPTIMIZATIONS),
    metavar="NAME",
    help=f"Turn an optimization off; repeatable. One of {', '.join(OPTIMIZATIONS)}.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(list(PRECISIONS)),
    default="float32",
    help="bfloat16 permits products of that type, where they are quicker.",
)


def model_options(subject: str) -> Callable[[_Command], _Command]:
    """A decorator that adds an argument or an option for each field of `Job`."""
    options = [
        click.argument("subject", metavar=subject),
        click.argument("inputs", nargs=-1, metavar="[INPUT]..."),
        pixels_option,
        disable_option,
        precision_option,
        click.option("--strict", is_flag=True, help="Refuse operators that have no kernel."),
    ]

    def decorate(command: _Command) -> _Command:
        command.__doc__ = f"{command.__doc__}{_INPUTS_HELP}"
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def reporting(command: Callable[..., Report]) -> _Command:
    """Prints the command's report, or one line for its error, and sets the exit code."""

    @click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="[default: all cores]")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(command)
    def report(threads: int | None, as_json: bool, **arguments: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # as the standard error stream does
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _say("Warning", message)
                if threads:
                    set_num_threads(threads)
                result = command(**arguments)
        except (WeldnnError, OSError, MemoryError) as error:
            _say("Error", error)
            sys.exit(BAD_INPUT)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        click.echo(result.as_json() if as_json else result.as_text())
        if not result.passed:
            sys.exit(DIFFERS)

    return report


def _say(kind: str, message: object) -> None:
    click.echo(f"{kind}: {printable(' '.join(str(message).split()))}", err=True)
