"""Draws the README's chart from the figures that `python -m benchmarks --json FILE` wrote."""

import json
from itertools import groupby
from operator import itemgetter
from typing import TextIO

import click
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

ENGINES = {
    "weldnn": ("weldnn", "#d9480f"),
    "onnxruntime": ("ONNX Runtime", "#868e96"),
    "openvino": ("OpenVINO", "#ced4da"),
    "ncnn": ("ncnn", "#495057"),
}
MADE_UP = {"segmenter", "odd"}  # nobody runs these


@click.command(help=__doc__)
@click.argument("figures", type=click.File())
@click.argument("picture", type=click.Path(dir_okay=False))
def main(figures: TextIO, picture: str) -> None:
    report = json.load(figures)
    tables, machine = report["suites"], report["machine"]
    by_network = groupby(tables["inference"], itemgetter("network"))
    rows = [next(own) for name, own in by_network if name not in MADE_UP]  # photographs come first
    models = [row for row in tables["real_models"] if "noise" not in row["model"]]
    rows += [row | {"network": row["model"].replace(" ", "\n", 1)} for row in models]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    places, width = np.arange(len(rows)), 0.8 / len(ENGINES)
    fastest_peer = np.array([row["speed"] * row["weldnn ms"] for row in rows])
    for index, (engine, (label, colour)) in enumerate(ENGINES.items()):
        speeds = fastest_peer / [row.get(f"{engine} ms", np.nan) for row in rows]
        shift = (index - (len(ENGINES) - 1) / 2) * width
        bars = axes.bar(places + shift, speeds, width, label=label, color=colour)
        if engine == "weldnn":
            axes.bar_label(bars, fmt="%.2f×", padding=2, weight="bold")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(places, [row["network"] for row in rows], fontsize=8)
    axes.set_ylabel("speed, fastest peer = 1")
    axes.set_title(
        f"float32, batch {rows[0]['batch']}, {machine['threads']} threads, "
        f"{machine['processor']} ({machine['instruction set']})",
        loc="left",
        fontsize=10,
    )
    axes.margins(x=0.02, y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(ENGINES), loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "weldnn"}):
        figure.savefig(picture, metadata={"Date": None})  # the same figures give the same file


if __name__ == "__main__":
    main()
