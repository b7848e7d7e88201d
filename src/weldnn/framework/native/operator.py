"""Plans a function for the shapes and gradients that a framework asks for, and makes routines."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.concurrency.collector import collector_paused
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.errors import WeldnnError
from weldnn.core.sizes.trace import SizeTrace, typical_size
from weldnn.framework.function import TensorFunction
from weldnn.framework.native.registry import registry
from weldnn.framework.native.routine import PreparedWeights, Routine
from weldnn.graph.plan.planner import load_graph
from weldnn.runtime import planning_target
from weldnn.runtime.cache import PlanCache
from weldnn.runtime.plan import BACKWARD, FORWARD, Role

_MOST_PLANS, _MOST_PLAN_BYTES = 8, 2**30
_MOST_SHAPES = 32


class Routines(NamedTuple):
    forward: Routine
    backward: Routine | None


class Operator:
    """A function with its plans and routines.

    Weights are kept prepared only for inference. With gradients they change at each step, and are
    packed within it. A backward pass then depends on nothing but its operands.
    """

    def __init__(self, function: TensorFunction) -> None:
        self.function = function
        self._plans = PlanCache(_MOST_PLANS, _MOST_PLAN_BYTES)
        self._routines = LruCache(_MOST_SHAPES, 1, lambda _: 0)

    @property
    def nbytes(self) -> int:
        return self._plans.nbytes

    def routines(self, shapes: tuple[Shape, ...], wanted: tuple[int, ...]) -> Routines:
        """`wanted` are the positions of the inputs whose gradients the backward routine gives."""
        key = shapes, wanted, planning_target()
        return self._routines.get(key, lambda: self._make(shapes, wanted))

    def _make(self, shapes: tuple[Shape, ...], wanted: tuple[int, ...]) -> Routines:
        sizes = self.function.open_sizes(shapes)
        key = self.function.resized(shapes, map(typical_size, sizes)), wanted

        def plan(_: Hashable) -> PreparedWeights:
            try:
                return self._plan(shapes, wanted, pins=False)
            except WeldnnError:  # plain numbers give the error that the user should see, or a plan
                return self._plan(shapes, wanted, pins=True)

        weights, program = self._plans.find_sized(key, sizes, plan)
        self._plans.evict()
        common = weights, registry().team(planning_target().threads), self.function.differentiable
        backward = Routine(program, BACKWARD, *common) if wanted else None
        return Routines(Routine(program, FORWARD, *common), backward)

    def _plan(
        self, shapes: Sequence[Shape], wanted: tuple[int, ...], *, pins: bool
    ) -> PreparedWeights:
        function, trace = self.function, SizeTrace()
        with collector_paused(), trace.narrow_symbols(function.open_sizes(shapes)) as symbols:
            graph = function.build(function.resized(shapes, map(int, symbols) if pins else symbols))
            trace.finds_constants = False
            weights = () if wanted else function.weights
            program = load_graph(graph, weights=weights, gradients=wanted or None, trace=trace)
        if wanted:
            backward = program.plan.phases[BACKWARD]
            sources, reached = (
                backward.positions(Role.GRADIENT, is_output=x) for x in (False, True)
            )
            assert max(sources) < function.differentiable, "statistics take no gradients"
            assert tuple(reached) == wanted, "an output depends on each input"
        return PreparedWeights(program)
