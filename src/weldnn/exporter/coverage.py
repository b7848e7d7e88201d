"""Finds the plans that an object needs for all the sizes in its ranges.

The ranges are cut into boxes, in each of which only guards tell plans apart. From a box's first
corner, each size in turn runs through its values. Sizes that pass no attempt's guards are planned
for, and the search goes on from the first sizes that each attempt answers. An error has guards
too, so the sizes that a model does not take are not planned one by one.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, product
from typing import NamedTuple

import numpy as np

from weldnn.api.model.signature import TensorInfo
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError, WeldnnError
from weldnn.exporter.arithmetic import Arithmetic
from weldnn.exporter.planning import Attempt, Planner
from weldnn.exporter.shapes import Shapes, filled
from weldnn.runtime.assembly import Assembly
from weldnn.runtime.plan import FORWARD, Slot

MOST_PLANS = 64
_MOST_ATTEMPTS = 8 * MOST_PLANS
_VALUES_TRIED = 4096
"""So many of a size's values in a box are all tried, and as many more are spread over the rest."""
_MOST_ELEMENTS_TRIED = 2**28

Box = tuple[range, ...]
"""Some values of each open size."""


@dataclass
class Covering:
    """A plan, which serves those sizes in its boxes that pass its guards."""

    assembly: Assembly
    arithmetic: Arithmetic
    boxes: dict[Box, None] = field(default_factory=dict)
    points: list[Array] = field(default_factory=list)
    """The sizes that it was seen to serve, one request in each row."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The model's inputs, and then its outputs."""
        return self.assembly.plan.phases[FORWARD].slots


class Coverage(NamedTuple):
    shapes: Shapes
    outputs: Sequence[TensorInfo]
    plans: list[Covering]
    refusal: str
    """An example of sizes that the model does not take, with the error, if there are any."""


def cover(planner: Planner, shapes: Shapes) -> Coverage:
    """Raises the first error if no sizes have a plan."""
    search, plans = _Search(planner, shapes), dict[Attempt, Covering]()
    errors: list[tuple[list[int], WeldnnError]] = []
    for box in product(*(size.classes() for size in shapes.open)):
        for attempt, points in search.explore(box):
            if isinstance(attempt.outcome, WeldnnError):
                errors.append((points[0].tolist(), attempt.outcome))
            else:
                plan = plans.setdefault(attempt, Covering(attempt.outcome, attempt.arithmetic))
                plan.boxes[box] = None
                plan.points.append(points)
    if not plans:
        raise errors[0][1]
    refusal = f"{shapes.describe(errors[0][0])}: {errors[0][1]}" if errors else ""
    return Coverage(shapes, planner.source.outputs, [*plans.values()], refusal)


class _Search:
    """A point is a value for each open size."""

    def __init__(self, planner: Planner, shapes: Shapes) -> None:
        self._planner, self._shapes = planner, shapes
        self._attempts: list[Attempt] = []
        self._by_class: dict[Hashable, list[Attempt]] = {}

    def explore(self, box: Box) -> Iterator[tuple[Attempt, Array]]:
        """Yield the attempts that answer the box's points, each with some of those."""
        corner = [values[0] for values in box]
        known = self._by_class.setdefault(self._planner.class_of(self._shapes.at(corner)), [])
        starts, met = [np.array(corner, np.int64)], set[Attempt]()
        while starts:
            points = self._lines_through(starts.pop(), box)
            for number in count():
                if not len(points):
                    break
                if number == len(known):
                    known.append(self._attempt(points[0].tolist()))
                attempt = known[number]
                holds = attempt.arithmetic.holds(filled(self._shapes.symbols, [*points.T]))
                if (answered := np.broadcast_to(holds, len(points))).any():
                    yield attempt, points[answered]
                    if attempt not in met:
                        met.add(attempt)
                        starts.append(points[answered.argmax()])
                    points = points[~answered]

    def _lines_through(self, start: Array, box: Box) -> Array:
        """The point `start`, and those of the box that differ from it in one size."""
        lines = [start[None]]
        for axis, values in enumerate(box):
            positions = np.arange(min(len(values), _VALUES_TRIED))
            if len(values) > _VALUES_TRIED:
                spread = np.geomspace(_VALUES_TRIED, len(values) - 1, _VALUES_TRIED)
                positions = np.concatenate([positions, spread.astype(np.int64)])
            line = np.tile(start, (len(positions), 1))
            line[:, axis] = values.start + values.step * positions
            lines.append(line[self._shapes.elements([*line.T]) <= _MOST_ELEMENTS_TRIED])
        return np.concatenate(lines)

    def _attempt(self, point: list[int]) -> Attempt:
        self._attempts.append(attempt := self._planner.attempt(self._shapes.at(point)))
        plans = [made for made in self._attempts if isinstance(made.outcome, Assembly)]
        if len(plans) > MOST_PLANS or len(self._attempts) > _MOST_ATTEMPTS:
            cause = next((f", for {why}" for plan in plans for why in plan.fixed_by), "")
            names = ", ".join(size.name for size in self._shapes.open)
            raise ArgumentError(
                f"the open sizes ({names}) need too many plans{cause}: "
                "fix them, narrow their ranges, or give one name to those that are equal"
            )
        return attempt
