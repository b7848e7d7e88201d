"""Draws a profile's steps under the machine's limits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from weldnn.cli.limits import Limits

_AREA = 3000  # square points, shared among the steps by their time


def draw_roofline(
    steps: Sequence[Mapping[str, Any]], limits: Limits, title: str, path: Path
) -> None:
    """Steps that do no arithmetic have no place on these axes, and are left out."""
    steps = [step for step in steps if step["GFLOP/s"] and step["GB/s"]]
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    ridge = limits.gflops / limits.bandwidth
    intensities = [ridge]
    for family in sorted({_family(step) for step in steps}):
        kin = [step for step in steps if _family(step) == family]
        x = [step["GFLOP/s"] / step["GB/s"] for step in kin]
        sizes = [_AREA * step["% of time"] / 100 for step in kin]
        axes.scatter(x, [step["GFLOP/s"] for step in kin], sizes, alpha=0.6, label=family)
        intensities += x
    roof = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    label = f"limits: {limits.bandwidth:.0f} GB/s, {limits.gflops:.0f} GFLOP/s"
    axes.loglog(roof, np.minimum(roof * limits.bandwidth, limits.gflops), "k", label=label)
    axes.set(xlabel="FLOP a byte", ylabel="GFLOP/s")
    axes.set_title(f"{title}: a disc's area is its step's time", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def _family(step: Mapping[str, Any]) -> str:
    return str(step["kernel"]).split()[0]
