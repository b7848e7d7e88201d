import importlib
import json
import os
import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from benchmarks.harness import Options, machine
from benchmarks.networks import HEADLINE
from weldnn.cli.engines import NO_TELEMETRY
from weldnn.cli.options import FILE
from weldnn.cli.race import StartError
from weldnn.cli.table import Row, format_table

SUITES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if not module.ispkg and not module.name.startswith("_")
]
# The inference suite under other options.
VARIANTS = {"one_thread": {"threads": 1}, "batch_16": {"batch": 16}, "avx2": {"avx2": True}}
SIMULATIONS = ["simulated_inference", "simulated_training", "simulator_check"]
# The suites that have further tables, each in a function of its name.
FURTHER = {
    **dict.fromkeys(SIMULATIONS, "thread_scaling"),
    **dict.fromkeys(["autocast", "fine_tuning", "training_sizes"], "training"),
    **dict.fromkeys(["autocast_memory", "recipe_memory"], "training_memory"),
    "bfloat16": "inference",
    **dict.fromkeys(["first_answer", "first_requests"], "startup"),
    **dict.fromkeys(["keras_first_step", "keras_prediction"], "keras_training"),
    "stalls": "streams",
}
FULL = [
    *["inference", *VARIANTS, "thread_scaling", "real_models", "streams", "startup"],
    *["int8", "quantizer", "exported", *FURTHER],
    *["large_image", "denormals", "holes", "zeros"],
    *["calls", "planning", "tiny_models", "batch_norm"],
    *["training", "recipes", "training_memory", "first_step", "torch_inference", "interleaved"],
    "keras_training",
]


def _names(_context: click.Context, _option: click.Parameter, text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


@click.command(context_settings={"show_default": True})
@click.argument("tables", nargs=-1, type=click.Choice([*SUITES, *VARIANTS, *FURTHER, "full"]))
@click.option("--networks", default="", callback=_names, help="Such as resnet18,unet.")
@click.option("--engines", default=",".join(Options.engines), callback=_names)
@click.option("--threads", type=click.IntRange(1), help="[default: all cores]")
@click.option("--batch", type=click.IntRange(1), help="[default: the suite's own]")
@click.option("--avx2", is_flag=True, help="Hold every engine to AVX2.")
@click.option("--rounds", default=Options.rounds, type=click.IntRange(1), help="Turns for each.")
@click.option("--turn", default=Options.turn, help="Seconds in a turn.")
@click.option("--json", "report", type=FILE, help="Add the tables to this file, or replace them.")
def main(tables: tuple[str, ...], report: Path | None, **given: Any) -> None:
    """Race weldnn against its peers. The default is `inference`.

    `full` stands for every table of docs/performance.md.
    """
    os.environ.update(NO_TELEMETRY)
    options = Options(**{name: value for name, value in given.items() if value is not None})
    facts = machine.describe(options)
    click.echo(", ".join(f"{name}: {value}" for name, value in facts.items()))
    figures = json.loads(report.read_text())["suites"] if report and report.exists() else {}
    names = [name for word in tables for name in (FULL if word == "full" else [word])]
    failed = []
    for name in names or ["inference"]:
        try:
            figures[name] = _measure(name, options)
        except (click.ClickException, StartError) as error:  # the others are still worth having
            click.echo(f"\n{name}: {error}", err=True)
            figures.pop(name, None)
            failed.append(name)
        if report:
            report.write_text(json.dumps({"machine": facts, "suites": figures}, indent=2) + "\n")
    if failed:
        raise click.ClickException(f"no figures for {', '.join(failed)}")


def _measure(name: str, options: Options) -> list[Row]:
    module = "inference" if name in VARIANTS else FURTHER.get(name, name)
    suite = importlib.import_module(f"benchmarks.{module}")
    run = getattr(suite, name) if name in FURTHER else suite.run
    if name in VARIANTS:
        options = replace(options, networks=options.networks or HEADLINE, **VARIANTS[name])
    rows = list(tqdm(run(options), name, leave=False, disable=None, unit="row"))
    title = run.__doc__ if name in FURTHER else suite.__doc__
    click.echo(f"\n{name}. {str(title).splitlines()[0]}\n{format_table(rows)}")
    return rows


if __name__ == "__main__":
    main()
