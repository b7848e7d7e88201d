"""What follows a partition's graph in each run. A saved plan holds it, so this needs no onnx."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.api.model.source import Tensors
from weldnn.core.arrays import Array
from weldnn.core.dtype import DType


@dataclass(frozen=True)
class Finish:
    """Trims a graph's outputs, rounds them to 16 bits, and runs the fallbacks."""

    to_trim: dict[str, int]
    """The graph's outputs that are to be trimmed, with the axis."""
    narrowed: dict[str, DType]
    """The graph's outputs that are to be 16-bit floats."""
    run_fallbacks: Callable[[Tensors], Tensors] | None
    """Returns the tensors that it was given, and its results."""
    constants: Tensors
    """In the last partition, the results that are constants."""
    kept: list[str]
    fresh: frozenset[str] | None
    """In the last partition, the results that need no copy. Others may be views of inputs."""

    def __call__(self, tensors: Tensors) -> Tensors:
        for name, axis in self.to_trim.items():
            tensors[name] = trimmed(tensors[name], axis, tensors[length_of(name)])
        for name, dtype in self.narrowed.items():
            with np.errstate(over="ignore"):
                tensors[name] = tensors[name].astype(dtype)
        scope = self.constants | (self.run_fallbacks(tensors) if self.run_fallbacks else tensors)
        if self.fresh is None:
            return {n: scope[n] for n in self.kept if n in scope}
        return {n: scope[n] if n in self.fresh else _own_copy(scope[n]) for n in self.kept}


def trimmed(padded: Array, axis: int, length: Array) -> Array:
    return padded[*(slice(None),) * axis, : length.item()].copy()


def length_of(name: str) -> str:
    """The name of the graph's output that holds a trimmed tensor's length."""
    return f"{name}\ud800"  # no name from a file has a surrogate


def _own_copy(result: Any) -> Any:
    if isinstance(result, list):
        return [*map(_own_copy, result)]
    return result.copy("C") if isinstance(result, np.ndarray) else deepcopy(result)
