"""`weldnn explain` and `weldnn profile`: a model's steps, without and with their times."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.api.model.plans import Part
from weldnn.cli.job import Job
from weldnn.cli.profiling.limits import Limits, measure_limits
from weldnn.cli.profiling.skipped import skipped_products
from weldnn.cli.race import median_seconds
from weldnn.cli.report import Report
from weldnn.cli.table import format_cell, format_shape, format_table
from weldnn.core.errors import ArgumentError
from weldnn.core.system.files import refuse_to_overwrite
from weldnn.kernels.gemm.skipping import SKIPS_ZEROS
from weldnn.runtime.plan import Entry
from weldnn.runtime.pool import get_num_threads

_LEAST_RUNS = 3


def explain(job: Job) -> Report:
    model, feeds = job.load()
    parts = model._parts(feeds)
    steps = [
        {**_description(entry), "layout": entry.layout, "types": entry.types, "fused": entry.fused}
        for part in parts
        for entry in part.program.plan.entries
    ]
    arena = max(part.program.arena_bytes for part in parts)
    data = {"steps": steps, "fallbacks": _fallbacks(parts), "arena bytes": arena}
    return Report("\n".join(map(Part.explain, parts)), data)


def profile(job: Job, seconds: float, top: int | None, roofline: Path | None) -> Report:
    if roofline and roofline.suffix not in {".png", ".svg", ".pdf"}:
        raise ArgumentError(f"--roofline must end in .png, .svg or .pdf, got {roofline}")
    if roofline and not find_spec("matplotlib"):
        raise ArgumentError("--roofline needs matplotlib: pip install matplotlib")
    model, feeds = job.load()
    if roofline:
        refuse_to_overwrite("--roofline", roofline, job.files(model.get_inputs()))
    parts = model._parts(feeds)
    entries = [entry for part in parts for entry in part.program.plan.entries]
    times = _time_entries(parts, seconds * 3 / 4)
    for part in filter(attrgetter("fallbacks"), parts):
        entries.append(Entry("; ".join(part.fallbacks), "fallback"))
        times.append(_time_fallbacks(part))
    whole = median_seconds(lambda: model.run(None, feeds), seconds / 4)
    limits, total = measure_limits(), sum(times)
    steps = [
        {"#": number, **_description(entry), **_rates(entry, taken, total, limits)}
        for number, (entry, taken) in enumerate(zip(entries, times, strict=True), 1)
    ]
    if any(SKIPS_ZEROS in entry.kernel for entry in entries):
        counts = chain(skipped_products(job), repeat(0))  # fallbacks come last
        for step, entry, count in zip(steps, entries, counts, strict=False):
            step["% skipped"] = 100 * count / max(entry.flops / 2, 1)
    if roofline:
        from weldnn.cli.profiling.roofline import draw_roofline

        draw_roofline(steps, limits, job.path.name, roofline)
    if top:
        steps = sorted(steps, key=lambda step: -step["ms"])[:top]
    totals = {
        "steps ms": total * 1e3,
        "call ms": whole * 1e3,
        "GFLOP/s": sum(entry.flops for entry in entries) / whole / 1e9,
        "threads": get_num_threads(),
        "FMA peak GFLOP/s": limits.gflops,
        "copy GB/s": limits.bandwidth,
    }
    # Names can be long, so they go last, where they push nothing off the screen.
    shown = [dict(step, shape=format_shape(step["shape"])) for step in steps]
    shown = [dict(sorted(step.items(), key=lambda c: c[0] in {"node", "kernel"})) for step in shown]
    summary = ", ".join(f"{name}: {format_cell(value)}" for name, value in totals.items())
    text = "\n".join([format_table(shown), *_fallbacks(parts), summary])
    return Report(text, {"steps": steps, "fallbacks": _fallbacks(parts), **totals})


def _description(entry: Entry) -> dict[str, Any]:
    return {"node": entry.name, "kernel": entry.kernel, "shape": entry.shape}


def _fallbacks(parts: Sequence[Part]) -> list[str]:
    return [line for part in parts for line in part.fallbacks]


def _time_entries(parts: Sequence[Part], duration: float) -> list[float]:
    """Each step's median time within whole runs, so that it finds the caches as in real use."""
    runs: list[list[float]] = []
    stop = time.perf_counter() + duration
    while len(runs) < _LEAST_RUNS or time.perf_counter() < stop:
        runs.append([taken for part in parts for taken in part.program.time_entries(*part.inputs)])
    return [*map(float, np.median(runs, axis=0))]


def _time_fallbacks(part: Part) -> float:
    finish, names = part.partition.finish, part.partition.outputs
    assert finish
    tensors = part.tensors | dict(zip(names, part.program.run(*part.inputs), strict=True))
    return median_seconds(lambda: finish(dict(tensors)), 0.01)


def _rates(entry: Entry, seconds: float, total: float, limits: Limits) -> dict[str, Any]:
    gflops, bandwidth = (seconds and work / seconds / 1e9 for work in (entry.flops, entry.nbytes))
    shares = {"memory": bandwidth / limits.bandwidth, "FMA": gflops / limits.gflops}
    nearest = max(shares, key=shares.__getitem__)
    return {
        "ms": seconds * 1e3,
        "% of time": total and 100 * seconds / total,
        "GFLOP/s": gflops,
        "GB/s": bandwidth,
        "% of limit": 100 * shares[nearest],
        "limit": nearest,
    }
