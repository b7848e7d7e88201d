"""Writes the figures from `python -m benchmarks --json FILE` into the tables of a Markdown page.

A table follows a comment that holds its name. Those that FILE lacks stay as they are.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import click

from weldnn.cli.table import Row, format_cell

TABLE = re.compile(r"^<!-- (\w+) -->\n(?:\|.*\n)*", re.MULTILINE)
RATIOS = {"speed", "frozen speed", "share", "time", "memory", "cost", "median cost", "over float32"}
RATIOS |= {"first time", "warm time", "peak memory", "resident memory"}


@click.command(help=__doc__)
@click.argument("figures", type=click.File())
@click.argument("page", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(figures: TextIO, page: Path) -> None:
    report = json.load(figures)
    tables = {"machine": [report["machine"]], **report["suites"]}

    def renewed(old: re.Match[str]) -> str:
        return f"<!-- {old[1]} -->\n{_markdown(tables[old[1]])}" if old[1] in tables else old[0]

    page.write_text(TABLE.sub(renewed, page.read_text(encoding="utf-8")), encoding="utf-8")


def _markdown(rows: Sequence[Row]) -> str:
    headings = list({key: None for row in rows for key in row})
    rules = ["---" if isinstance(rows[0].get(heading), str) else "--:" for heading in headings]
    body = [[_cell(heading, row.get(heading)) for heading in headings] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in (headings, rules, *body))


def _cell(heading: str, value: object) -> str:
    is_ratio = heading in RATIOS and value is not None
    return f"**{value:.2f}×**" if is_ratio else format_cell(value)


if __name__ == "__main__":
    main()
