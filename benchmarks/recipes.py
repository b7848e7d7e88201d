"""Whole steps of other kinds of training: speed is the faster eager run's time over weldnn's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import Options, checked_error, compare, pytorch
from benchmarks.training import GRADIENT_TOLERANCE
from weldnn.cli.table import Row

ENGINES = ("weldnn", "eager", pytorch.PLAIN_EAGER)


def run(options: Options) -> Iterator[Row]:
    from benchmarks.harness.recipes import RECIPES, prepared

    for name in options.networks or RECIPES:
        finishes = options.race([pytorch.entrant(engine, prepared, name) for engine in ENGINES])
        ours, theirs = (finishes[engine].output for engine in ("weldnn", pytorch.PLAIN_EAGER))
        error = checked_gradients(name, ours, theirs, GRADIENT_TOLERANCE)
        yield {"recipe": name, **compare(finishes), "gradient error": error}


def checked_gradients(
    name: str, found: Sequence[Any], expected: Sequence[Any], tolerance: float
) -> float:
    """The largest error of a gradient, in norm. A wrong one ends the run.

    One that cancels, as that of a bias before a norm does, is measured by a share of the largest.
    """
    norms = np.array([np.linalg.norm(gradient) for gradient in expected])
    errors = [np.linalg.norm(a - b) for a, b in zip(found, expected, strict=True)]
    shares = errors / np.maximum(norms, norms.max() / 100)
    return checked_error(f"{name}'s gradient", 1 + shares, np.ones_like(shares), tolerance)
