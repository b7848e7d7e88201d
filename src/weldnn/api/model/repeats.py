"""Answers a request that is laid out like an earlier one, without checking or sizing it again."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.model.source import Partition, determines_shapes
from weldnn.core.arrays import Array
from weldnn.core.target import Target
from weldnn.runtime import Program

MOST_REPEATS = 16


def request_key(names: Any, feeds: Any, determining: frozenset[str]) -> Hashable:
    """All that the checks and the plan depend on, or None unless the request is of plain arrays."""
    if type(feeds) is not dict or not (names is None or type(names) is list):
        return None
    key: list[Hashable] = (
        [*(name if type(name) is str else None for name in names)] if names else []
    )
    for name, x in feeds.items():
        if type(x) is not np.ndarray:
            return None
        key += name, x.shape, x.strides, x.dtype, x.flags.aligned
        if name in determining and determines_shapes(determining, name, x):
            key.append(x.tobytes())
    return (*key,)


class Repeat(NamedTuple):
    """A whole run that is one program on the caller's own arrays."""

    target: Target
    program: Program
    inputs: Sequence[str]
    picks: Sequence[int]
    """The positions, among the program's outputs, of those that were asked for."""
    description: Any
    """What `explain` needs of the run."""

    @staticmethod
    def of(
        target: Target, program: Program, partition: Partition, names: Sequence[str], run: object
    ) -> "Repeat":
        positions = {name: position for position, name in enumerate(partition.outputs)}
        return Repeat(
            target, program, [*partition.inputs], [*map(positions.__getitem__, names)], run
        )

    def run(self, feeds: Any) -> list[Array]:
        outputs = self.program.run(*map(feeds.__getitem__, self.inputs))
        return [*map(outputs.__getitem__, self.picks)]
