"""The commands and their options. Each imports its code when it runs, so that help is quick."""

from pathlib import Path
from typing import Any

import click

from weldnn import __version__
from weldnn.cli.options import (
    FILE,
    disable_option,
    model_options,
    pixels_option,
    precision_option,
    reporting,
)
from weldnn.cli.report import Report


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Run, time and inspect convolutional networks on this CPU.

    The exit code is 0 on success, 1 if results differ, and 2 for bad input.
    """


@main.command()
@click.argument("image", type=FILE, required=False)
@click.option(
    "--weights",
    metavar="SOURCE",
    help="A Transformers ResNet: a folder, or its name on the hub.  [default: microsoft/resnet-50]",
)
@reporting
def demo(image: Path | None, weights: str | None) -> Report:
    """Classify a photograph with ResNet-50: IMAGE, or a bundled one."""
    from weldnn.cli.demo import demo

    return demo(image, weights)


@main.command()
@click.option("-o", "--output", type=FILE, help="Save the outputs: .npz, or .npy for just one.")
@model_options("MODEL")
@reporting
def run(output: Path | None, **job: Any) -> Report:
    """Run an ONNX model on .npy, .npz or image files."""
    from weldnn.cli.job import Job
    from weldnn.cli.run import run

    return run(Job(**job), output)


@main.command()
@click.option("--peers", help="Such as onnxruntime,pytorch; or none.  [default: all installed]")
@click.option("--rounds", default=7, type=click.IntRange(1), help="Turns for each engine.")
@click.option("--turn", default=0.2, type=click.FloatRange(0, 3600), help="Seconds in a turn.")
@model_options("MODEL|PROBLEM")
@reporting
def bench(peers: str | None, rounds: int, turn: float, **job: Any) -> Report:
    """Time a model or a problem string beside other engines."""
    from weldnn.cli.bench import bench
    from weldnn.cli.job import Job

    return bench(Job(**job), peers, rounds, turn)


@main.command()
@click.option("--seconds", default=1.0, type=click.FloatRange(0, 3600), help="How long to run.")
@click.option("--top", type=click.IntRange(1), help="List only so many steps, slowest first.")
@click.option("--roofline", type=FILE, help="Draw a picture too: .png, .svg or .pdf.")
@model_options("MODEL")
@reporting
def profile(seconds: float, top: int | None, roofline: Path | None, **job: Any) -> Report:
    """Time each step of a model against the machine's limits."""
    from weldnn.cli.job import Job
    from weldnn.cli.profiling.steps import profile

    return profile(Job(**job), seconds, top, roofline)


@main.command()
@model_options("MODEL")
@reporting
def explain(**job: Any) -> Report:
    """List a model's steps: kernel, layout and what was fused."""
    from weldnn.cli.job import Job
    from weldnn.cli.profiling.steps import explain

    return explain(Job(**job))


@main.command()
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="As a share of the largest value.  "
    "[default: 1e-4 for a model, 2e-5 for a problem, more with 16-bit floats]",
)
@model_options("MODEL|PROBLEM")
@reporting
def check(tolerance: float | None, **job: Any) -> Report:
    """Compare with the reference. Names the first node that differs."""
    from weldnn.cli.check import check
    from weldnn.cli.job import Job

    return check(Job(**job), tolerance)


@main.command()
@click.argument("model", type=FILE)
@click.argument("samples", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=FILE, required=True, help="The ONNX file to write.")
@click.option(
    "--tolerance",
    default=0.05,
    type=click.FloatRange(0),
    help="The outputs' relative error, past which layers stay in float32.",
)
@pixels_option
@reporting
def quantize(**arguments: Any) -> Report:
    """Write a model in 8 bits, calibrated on SAMPLES.

    A sample is an .npy, .npz or image file. A folder stands for all its files.
    """
    from weldnn.cli.quantize import quantize

    return quantize(**arguments)


@main.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    required=True,
    metavar="FOLDER/NAME",
    help="Write NAME.h, NAME.o and NAME.weights. The C functions start with NAME too.",
)
@click.option(
    "--isa", help="Such as avx2, avx512+vnni+bf16 or neon+dotprod.  [default: this CPU's]"
)
@click.option("--target", help="x86_64 or aarch64, or its triple for Linux.")
@click.argument("model", type=FILE)
@click.argument("shapes", nargs=-1, metavar="[SHAPE]...")
@disable_option
@precision_option
@reporting
def export(**arguments: Any) -> Report:
    """Write an ONNX model as an object file for C programs.

    A SHAPE fixes an input's open sizes, as in 1x3x224x224, or gives their ranges, as in
    1..8x3x64..1024/32x640. Sizes with one name in capitals are equal, as in NxL:1..512 NxL.
    Shapes come in the model's order, or as NAME=SHAPE.
    """
    from weldnn.cli.export import export

    return export(**arguments)


@main.command()
@click.option("--limits", is_flag=True, help="Measure the FMA peak and the copy bandwidth too.")
@reporting
def info(limits: bool) -> Report:
    """Show the processor, instruction set, threads and kernel cache."""
    from weldnn.cli.info import info

    return info(limits)
