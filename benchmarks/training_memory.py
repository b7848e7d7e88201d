"""A process's peak memory in training: `memory` is weldnn's over that of the leanest eager run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.harness import TUNED_MALLOC, Entrant, Options, pytorch
from benchmarks.harness.memory import megabytes
from benchmarks.networks import FINE_TUNED
from weldnn.cli.race import own_process
from weldnn.cli.table import Row

STEPS = 3  # the optimizer's state and the allocator's leftovers come after the first
RUNS = {
    "weldnn": ("weldnn", {}),
    "eager": (pytorch.PLAIN_EAGER, {}),
    "channels-last": ("eager", {}),
    "channels-last, tuned": ("eager", TUNED_MALLOC),
}


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or ["resnet50", *FINE_TUNED]:
        batch = options.batch or pytorch.usual_batch(name)
        yield {"network": name, "batch": batch, **_peaks(options, pytorch.sgd_step, name, batch)}


def recipe_memory(options: Options) -> Iterator[Row]:
    """Peak memory in the recipes: `memory` is weldnn's over that of the leanest eager run."""
    from benchmarks.harness.recipes import RECIPES, prepared

    for name in options.networks or RECIPES:
        yield {"recipe": name, **_peaks(options, prepared, name)}


def autocast_memory(options: Options) -> Iterator[Row]:
    """weldnn's peak memory in training: `memory` is that under autocast over that in float32."""
    for name in options.networks or ["resnet50"]:
        batch = options.batch or pytorch.usual_batch(name)
        peaks = [
            _peak(options, pytorch.entrant("weldnn", pytorch.sgd_step, name, batch, autocast))
            for autocast in (False, True)
        ]
        cells = {"float32 MB": peaks[0], "autocast MB": peaks[1], "memory": peaks[1] / peaks[0]}
        yield {"network": name, "batch": batch, **cells}


def _peaks(options: Options, prepare: Callable[..., Any], *arguments: Any) -> Row:
    peaks = {
        f"{label} MB": _peak(options, Entrant(engine, partial(prepare, engine, *arguments), malloc))
        for label, (engine, malloc) in RUNS.items()
    }
    ours, *theirs = peaks.values()
    return {**peaks, "memory": ours / min(theirs)}


def _peak(options: Options, entrant: Entrant) -> float:
    """With weldnn's kernels on disk: a process that compiles them also holds LLVM."""
    for steps in [1] * (entrant.name == "weldnn") + [STEPS]:
        with own_process({**options.environment, **entrant.environment}) as process:
            peak = process.submit(_peak_of_steps, entrant.prepare, steps).result()
    return peak


def _peak_of_steps(prepare: Callable[[], Any], steps: int) -> float:
    step = prepare()
    for _ in range(steps):
        step()
    return megabytes("VmHWM")
