"""Draws a profile's steps under the machine's limits."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

from weldnn.cli.profiling.limits import Limits
from weldnn.core.system.files import write_output

_AREA = 3000  # square points, shared among the steps by their time
_KEY_AREA = 60


def draw_roofline(
    steps: Sequence[Mapping[str, Any]], limits: Limits, title: str, path: Path
) -> None:
    """Save a roofline chart. Steps that do no arithmetic are left out."""
    steps = [step for step in steps if step["GFLOP/s"] and step["GB/s"]]
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    ridge = limits.gflops / limits.bandwidth
    intensities = [ridge]
    for family in sorted({_family(step) for step in steps}):
        members = [step for step in steps if _family(step) == family]
        x = [step["GFLOP/s"] / step["GB/s"] for step in members]
        sizes = [_AREA * step["% of time"] / 100 for step in members]
        axes.scatter(x, [step["GFLOP/s"] for step in members], sizes, alpha=0.6, label=family)
        intensities += x
    roof = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    label = f"limits: {limits.bandwidth:.0f} GB/s, {limits.gflops:.0f} GFLOP/s"
    axes.loglog(roof, np.minimum(roof * limits.bandwidth, limits.gflops), "k", label=label)
    axes.set(xlabel="FLOP a byte", ylabel="GFLOP/s")
    axes.set_title(f"{title}: a disc's area is its step's time", parse_math=False)
    axes.grid(alpha=0.3)
    for handle in axes.legend(loc="lower right").legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes([_KEY_AREA])
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:], dpi=120)
    write_output(path, picture.getbuffer())


def _family(step: Mapping[str, Any]) -> str:
    kernel = str(step["kernel"])
    return "chain" if "→" in kernel else re.split(r",| F\(|(?<=elementwise) ", kernel)[0]
