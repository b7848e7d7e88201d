"""Runs a piece of a framework's model, and its gradients, on tensors given by their addresses.

A front end translates the piece into a graph. For each call it then asks the `Segment` for a
`Call`, and wraps the arrays that this returns.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.concurrency.collector import collector_paused
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.sizes.trace import SizeTrace, typical_size
from weldnn.framework.filters import Restrictions, find_filters, judge_all, with_restrictions
from weldnn.framework.saved import BlockLayout, sign
from weldnn.framework.weights import Digester, LatestSnapshot, Snapshot
from weldnn.graph.ir import Graph
from weldnn.graph.passes.bfloat16 import NARROW
from weldnn.graph.plan.planner import load_graph
from weldnn.runtime import Program, external
from weldnn.runtime.cache import PlanCache
from weldnn.runtime.memory import address_of
from weldnn.runtime.plan import BACKWARD, FORWARD, Role
from weldnn.runtime.regions import merge_axes, order_of, strides_in_order

_MOST_PLANS, _MOST_PLAN_BYTES = 64, 256 * 2**20
_MOST_SNAPSHOTS = {False: 8, True: 2}  # fewer in training, whose steps hardly notice packing anew
_MOST_SNAPSHOT_BYTES = 2**30


class Signature(NamedTuple):
    """What a call's plan depends on, besides the graph."""

    strides: tuple[Shape, ...]
    """Of each input, in elements."""
    wanted: tuple[int, ...] = ()
    """The positions of the inputs that need gradients. Inference has none."""
    sizes: tuple[int, ...] = ()
    """The open sizes, if the segment has any. One plan serves each class of them."""


class OpenGraph(NamedTuple):
    """How to make a segment's graph for other sizes."""

    build: Callable[[Sequence[int]], Graph]
    """Takes the open sizes, as symbols."""
    inputs: Collection[int]
    """The positions of the inputs whose shapes depend on them. They have to be dense."""


class WeightCache:
    """What has been made of one layer's or model's weights. Let it live as long as they do."""

    def __init__(self) -> None:
        self.snapshots = {
            trains: LruCache(most, _MOST_SNAPSHOT_BYTES) for trains, most in _MOST_SNAPSHOTS.items()
        }
        self.restrictions = WeakKeyDictionary["Segment", tuple[Restrictions, Array | None]]()
        """What the weights rule out, and the digests for which that holds."""


class Compiled:
    """A segment's program for one signature."""

    def __init__(
        self, program: Program, changeable: Collection[int], pinned_by: Sequence[str] = ()
    ) -> None:
        self.program, self.nbytes, self.digester = program, program.nbytes, Digester(program)
        self.pinned_by = pinned_by
        """What keeps the plan from serving other sizes."""
        self._latest: Compiled | None = None
        if backward := program.plan.phases.get(BACKWARD):
            self.saved = backward.positions(Role.ACTIVATION, Role.WEIGHT)
            """The inputs that the backward phase reads. They must not change until then."""
            self.sources = backward.positions(Role.GRADIENT)
            """The outputs whose gradients it takes."""
            self.reached = backward.positions(Role.GRADIENT, is_output=True)
            """The inputs whose gradients it gives."""
            self.layout = BlockLayout(program, changeable)

    def at(self, program: Program) -> "Compiled":
        """The same with a copy of the program for some open sizes."""
        if not (sized := self._latest) or sized.program is not program:
            sized = copy.copy(self)
            sized.program, sized._latest = program, None
            if BACKWARD in program.plan.phases:
                sized.layout = self.layout.at(program)
            self._latest = sized
        return sized


class Call(NamedTuple):
    """A program with its prepared weights. The methods take the addresses of tensors."""

    compiled: Compiled
    weights: Snapshot

    def infer(self, inputs: Sequence[int]) -> list[Array]:
        return self._run(FORWARD, inputs)

    def forward(self, inputs: Sequence[int], *, seal: bool = False) -> tuple[list[Array], Array]:
        """The outputs, and the block that `backward` needs. See `check_seal` for `seal`."""
        block = self.compiled.layout.new_block()
        outputs = self._run(FORWARD, inputs, arena=address_of(block))
        sign(block, self.compiled.program.plan)
        self.compiled.layout.fill(block, inputs, seal=seal)
        return outputs, block

    def backward(
        self, saved: Sequence[int], given: Sequence[int], block: Array, *, keeps_block: bool
    ) -> list[Array]:
        """The gradients of the `reached` inputs, from those `given` for the `sources`."""
        if keeps_block:
            return self._run(BACKWARD, [*saved, *given], saved_arena=address_of(block))
        return self._run(BACKWARD, [*saved, *given], arena=address_of(block))

    def has_same_weights(self, inputs: Sequence[int]) -> bool:
        return np.array_equal(self.compiled.digester.digests(inputs), self.weights.digests)

    def _run(self, phase: str, inputs: Sequence[int], **arena: int) -> list[Array]:
        program = self.compiled.program
        outputs = program.new_outputs(phase)
        program.run_at([*inputs, *map(address_of, outputs)], phase, self.weights.prepared, **arena)  # type: ignore[arg-type]
        return outputs


class Segment:
    """One graph with its plans. Its outputs are dense, with their axes in the order of the strides.

    `weights` are the positions of the inputs that seldom change, and `changeable` of those that the
    caller may overwrite before the backward pass. With `open_graph`, the graph and the strides are
    only an example, at any one set of sizes.
    """

    def __init__(
        self,
        graph: Graph,
        output_strides: Sequence[Shape],
        weights: Sequence[int] = (),
        changeable: Collection[int] = (),
        disabled: frozenset[str] = frozenset(),
        open_graph: OpenGraph | None = None,
    ) -> None:
        self.graph, self.open_inputs = graph, {*open_graph.inputs} if open_graph else set()
        self.weights = [i for i in weights if i not in self.open_inputs]
        self._changeable, self._disabled, self._open_graph = changeable, disabled, open_graph
        self._output_orders = [*map(order_of, output_strides)]
        self._plans = PlanCache(_MOST_PLANS, _MOST_PLAN_BYTES)
        self.own_cache = WeightCache()
        """For its calls, if it has no weights for a cache to live with."""
        filters = [f for f in find_filters(graph) if self.open_inputs.isdisjoint(f.positions)]
        self._weight_filters = [f for f in filters if set(f.positions) <= set(weights)]
        self._other_filters = [f for f in filters if not set(f.positions) <= set(weights)]

    @cached_property
    def inner_outputs(self) -> set[int]:
        """The positions of the outputs that the graph also uses further."""
        uses, outputs = self.graph.use_counts(), enumerate(self.graph.outputs)
        wide = {node.output: node.operands[0] for node in self.graph.nodes if node.op == NARROW}
        return {position for position, value in outputs if uses[wide.get(value, value)] > 1}

    def call(
        self, signature: Signature, inputs: Sequence[int], cache: WeightCache, *, check: bool = True
    ) -> Call:
        """Ready for the inputs at these addresses. Without `check`, weights are read only once."""
        strides, wanted, _ = signature
        known, digests = cache.restrictions.get(self) or ((), None)
        if digests is None:
            known = judge_all(self._weight_filters, inputs, strides)
        restrictions = known + judge_all(self._other_filters, inputs, strides, learning=wanted)
        compiled, sized = self._find(signature, restrictions)
        # Without a check of their contents, only the addresses tell two sets of weights apart.
        where = check or tuple(inputs[i] for i in self.weights)
        latest = cache.snapshots[bool(wanted)].get(
            (compiled, where), lambda: LatestSnapshot(compiled.program, compiled.digester)
        )
        snapshot = latest.of(inputs, check=check)
        if self._weight_filters and snapshot.digests is not digests:
            # Only the digests show that the weights have changed, which may call for another plan.
            now = known if digests is None else judge_all(self._weight_filters, inputs, strides)
            cache.restrictions[self] = now, snapshot.digests
            if now != known:
                return self.call(signature, inputs, cache, check=check)
        return Call(sized, snapshot)

    def _find(self, signature: Signature, restrictions: Restrictions) -> tuple[Compiled, Compiled]:
        """The plan for a call, and its copy for the call's sizes."""

        def make(_: object = None) -> Compiled:
            with collector_paused():
                return self._compile(signature, restrictions)

        if not self._open_graph:
            compiled = self._plans.find((signature.strides, signature.wanted, restrictions), make)
            return compiled, compiled
        layouts, sizes, misses = [*signature.strides], signature.sizes, self._plans.misses
        for i in self.open_inputs:
            layouts[i] = order_of(layouts[i])
        key = tuple(layouts), signature.wanted, tuple(map(typical_size, sizes)), restrictions
        compiled, program = self._plans.find_sized(key, sizes, make)
        if self._plans.misses != misses:
            self._plans.evict()
        return compiled, compiled.at(program)

    def _compile(self, signature: Signature, restrictions: Restrictions) -> Compiled:
        graph, strides, trace = self.graph, [*signature.strides], SizeTrace()
        with trace.narrow_symbols(signature.sizes if self._open_graph else ()) as symbols:
            graph = self._open_graph.build(symbols) if self._open_graph else graph
            trace.finds_constants = False
            for i in self.open_inputs:
                strides[i] = strides_in_order(graph.inputs[i].shape, order_of(strides[i]))
            outputs = zip(graph.outputs, self._output_orders, strict=True)
            program = load_graph(
                with_restrictions(graph, restrictions),
                input_strides=strides,
                output_strides=[strides_in_order(y.shape, order) for y, order in outputs],
                weights=[i for i in self.weights if is_dense(graph.inputs[i].shape, strides[i])],
                gradients=signature.wanted or None,
                trace=trace if symbols else None,
                disabled=self._disabled,
            )
        return Compiled(program, self._changeable, [*trace.pinned_by])


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether a tensor has neither gaps nor repeats."""
    region = external(shape).restrided(shape, strides)
    return merge_axes(region.transpose(*region.axis_order))[0].strides == (1,)
