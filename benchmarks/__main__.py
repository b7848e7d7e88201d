import importlib
import json
import os
import pkgutil
from pathlib import Path
from typing import Any, TextIO

import click
from tqdm import tqdm

from benchmarks.harness import Options, machine
from weldnn.cli.engines import LOADERS, NO_TELEMETRY
from weldnn.cli.table import format_table

SUITES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if not module.ispkg and not module.name.startswith("_")
]


def _names(_context: click.Context, _option: click.Parameter, text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


@click.command(context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--networks", default="", callback=_names, help="Such as resnet18,unet.")
@click.option("--engines", default=",".join(LOADERS), callback=_names)
@click.option("--threads", type=click.IntRange(1), help="[default: all cores]")
@click.option("--batch", type=click.IntRange(1), help="[default: the suite's own]")
@click.option("--avx2", is_flag=True, help="Hold every engine to AVX2.")
@click.option("--rounds", default=Options.rounds, type=click.IntRange(1), help="Turns for each.")
@click.option("--turn", default=Options.turn, help="Seconds in a turn.")
@click.option("--json", "report", type=click.File("w"), help="Also write the figures here.")
def main(suites: tuple[str, ...], report: TextIO | None, **given: Any) -> None:
    """Race weldnn against its peers. The default suite is `inference`."""
    os.environ.update(NO_TELEMETRY)
    options = Options(**{name: value for name, value in given.items() if value is not None})
    facts = machine.describe(options)
    click.echo(", ".join(f"{name}: {value}" for name, value in facts.items()))
    tables = {}
    for name in suites or ["inference"]:
        suite = importlib.import_module(f"benchmarks.{name}")
        tables[name] = list(tqdm(suite.run(options), name, leave=False, disable=None, unit="row"))
        title = str(suite.__doc__).splitlines()[0]
        click.echo(f"\n{title}\n{format_table(tables[name])}")
    if report:
        json.dump({"machine": facts, "suites": tables}, report, indent=2)


if __name__ == "__main__":
    main()
