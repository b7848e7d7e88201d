"""Runs a model partition by partition, and plans each for the tensors at hand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

from weldnn.api.model.repeats import MOST_REPEATS, Repeat, request_key
from weldnn.api.model.requests import Request, Sketch, blank, inputs_of, planned_strides
from weldnn.api.model.saved import Save, SavedPlans, save_nothing
from weldnn.api.model.source import (
    Continuation,
    ModelSource,
    Partition,
    Tensors,
)
from weldnn.core.arrays import Array
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.concurrency.locks import ForkSafeLock
from weldnn.core.concurrency.lru import WeakCache
from weldnn.core.dtype import DType, bfloat16
from weldnn.core.errors import WeldnnError, printable
from weldnn.core.sizes.symbolic import pinned
from weldnn.core.sizes.trace import SizeTrace
from weldnn.core.target import Target
from weldnn.core.verbose import log_primitive
from weldnn.runtime import Program, planning_target
from weldnn.runtime.assembly import Assembly
from weldnn.runtime.cache import PlanCache, footprint
from weldnn.runtime.memory import Recycler
from weldnn.runtime.stopping import stop_if_requested
from weldnn.runtime.store import Store

if TYPE_CHECKING:
    from weldnn.graph.ir import Graph

PLANS_KEPT = 256
PLAN_BYTES_KEPT = 128 * 2**20
_SHAPES_KEPT_AT_LEAST = 4  # for a model so large that those limits would hold fewer
_REASONS_SHOWN = 3
_ANY_AXIS = tuple(range(64))  # as many as NumPy has


@dataclass(eq=False)
class Progress:
    """How far a run has come. Its identity is in the key of the next partition's plans."""

    rest: Continuation
    plans: int = 0
    nbytes: int = 0
    """What a run needs of the cache up to here."""
    fixed_by: dict[str, None] = field(default_factory=dict)
    """What has kept the next partition's plans from serving other sizes."""


@dataclass(eq=False)
class Planned:
    graph: Graph | None
    """Before any pass. It is kept only for tools."""
    partition: Partition
    program: Program
    progress: Progress | None = None

    @property
    def nbytes(self) -> int:
        return self.partition.nbytes + self.program.nbytes


class Part(NamedTuple):
    """One partition of one run, for tools that look inside."""

    graph: Graph
    """Before any pass."""
    program: Program
    inputs: list[Array]
    partition: Partition
    tensors: Tensors
    """Those at hand before it runs."""
    fixed_by: Sequence[str] = ()

    @property
    def fallbacks(self) -> Sequence[str]:
        return [*map(printable, self.partition.fallbacks)]

    def explain(self) -> str:
        """A table of its steps, what needs a plan for each size, and a line for each fallback."""
        plan = self.program.plan
        table = [plan.explain()] if plan.entries or not self.fallbacks else []
        reasons = [f"other sizes need other plans, for {printable(r)}" for r in self.fixed_by]
        return "\n".join([*table, *reasons[:_REASONS_SHOWN], *self.fallbacks])


Visit = Callable[[Part], None]


class Plans(PlanCache):
    """One model's plans, with the weights and the memory that they share."""

    def __init__(
        self,
        source: ModelSource,
        disabled: frozenset[str],
        precision: DType,
        saved: SavedPlans | None = None,
    ) -> None:
        super().__init__(PLANS_KEPT, PLAN_BYTES_KEPT)
        self._determining, self._disabled = source.shape_determining, disabled
        self._precision, self._saved = precision, saved
        self._repeats: dict[Hashable, Repeat] = {}
        self._latest_run: list[tuple[Progress, dict[str, Sketch | None]]] = []
        self._store, self._recycler, self._planning = Store(), Recycler(), ForkSafeLock()
        open_axes = {
            info.name: tuple(a for a, size in enumerate(info.shape) if type(size) is not int)
            if info.has_rank
            else _ANY_AXIS
            for info in (*source.inputs, *source.overridable)
        }
        self._start, self._progresses = Progress(Continuation(source.build, open_axes)), WeakCache()

    def answer(
        self, names: Any, feeds: Any, check: Callable[[Any, Any], tuple[Sequence[str], Tensors]]
    ) -> list[Any]:
        """The named outputs. A request of a new form goes through `check` first."""
        key, target = request_key(names, feeds, self._determining), planning_target()
        if (repeat := self._repeats.get(key)) and repeat.target is target:
            stop_if_requested()  # this may be a loop's body
            self._latest_run = repeat.description
            return repeat.run(feeds)
        names, tensors = check(names, feeds)

        def remember(
            partition: Partition, program: Program, inputs: list[Array], run: object
        ) -> None:
            if key is not None and all(map(is_, inputs, map(feeds.get, partition.inputs))):
                repeats = self._repeats if len(self._repeats) < MOST_REPEATS else {}
                self._repeats = repeats | {key: Repeat.of(target, program, partition, names, run)}

        tensors = self.run(tensors, remember=remember)
        return [tensors[name] for name in names]

    def first_request(self, tensors: Tensors) -> Request:
        """What the model's inputs ask of its first partition."""
        return Request(tensors, self._start.rest, self._determining)

    def evict(self) -> None:
        super().evict()
        self._repeats = {}

    def run(
        self,
        tensors: Tensors,
        visit: Visit | None = None,
        remember: Callable[..., None] | None = None,
    ) -> Tensors:
        """`visit` sees each partition before it runs. The last is then not run."""
        progress: Progress | None = self._start
        misses, this_run = self.misses, []
        try:
            while progress:
                stop_if_requested()
                request = Request(tensors, progress.rest, self._determining)
                this_run.append((progress, request.sketches))
                if visit:
                    planned, part = self._inspect(progress, request)
                    visit(part)
                    if not planned.progress:
                        return tensors
                    program = part.program
                else:
                    key, make = (progress, request.form), partial(self._make, progress, request)
                    planned, program = self.find_sized(key, request.symbols, make)
                partition = planned.partition
                if partition.outputs:
                    inputs = inputs_of(partition, tensors)
                    tensors.update(zip(partition.outputs, program.run(*inputs), strict=True))
                if partition.finish:
                    tensors = partition.finish(tensors)
                progress = planned.progress
        finally:
            if self.misses != misses:
                self.evict()
        self._latest_run = this_run
        if remember and len(this_run) == 1 and partition.outputs and not partition.finish:
            remember(partition, program, inputs, this_run)
        return tensors

    def parts_of_latest_run(self) -> list[Part]:
        """Plans its partitions again, and runs nothing. Their inputs are blank."""
        parts = []
        for progress, sketches in self._latest_run:
            tensors = {name: sketch and blank(*sketch) for name, sketch in sketches.items()}
            parts.append(
                self._inspect(progress, Request(tensors, progress.rest, self._determining))[1]
            )
        self.evict()
        return parts

    def _inspect(self, progress: Progress, request: Request) -> tuple[Planned, Part]:
        """A new plan with its graph. Unless there is one already, it also serves later runs."""
        planned, save = self._plan(progress, request, keeps_graph=True)
        key, sizes = (progress, request.form), request.symbols

        def make(name: Hashable) -> Planned:
            save((progress.rest.key, request.form, name))
            return replace(planned, graph=None)

        self.find_sized(key, sizes, make)
        program = planned.program.at(sizes) if sizes else planned.program
        assert planned.graph
        assert program
        partition, tensors = planned.partition, {**request.tensors}
        details = inputs_of(partition, tensors), partition, tensors, [*progress.fixed_by]
        return planned, Part(planned.graph, program, *details)

    def _make(self, before: Progress, request: Request, name: Hashable) -> Planned:
        """A plan may come from an earlier process, or else is saved for a later one."""
        saved_as = before.rest.key, request.form, name
        if self._saved and (found := self._saved.restore(saved_as, self._store, self._recycler)):
            partition, program, fixed_by = found
            before.fixed_by |= dict.fromkeys(fixed_by)
            return self._linked(before, Planned(None, partition, program))
        planned, save = self._plan(before, request)
        save(saved_as)
        return planned

    def _plan(
        self, before: Progress, request: Request, *, keeps_graph: bool = False
    ) -> tuple[Planned, Save]:
        """A new plan, and a function that saves it under a name."""
        with self._planning, self._saved.recording() if self._saved else nullcontext():
            trace = SizeTrace()
            try:
                graph, partition, assembly = self.build(request, trace)
                before.fixed_by |= trace.pinned_by
            except WeldnnError as error:
                if not trace.rows:
                    raise
                # Plain numbers either give the error that the user should see, or a plan for them.
                trace.close()
                trace = SizeTrace()
                graph, partition, assembly = self.build(request, trace, pins=True)
                before.fixed_by[f"this reason: {error}"] = None
                log_primitive("# sizes are fixed", f"as symbols they gave {error!r}")
            finally:
                trace.close()
            load = partial(Program.load, store=self._store, recycler=self._recycler)
            if self._saved:
                program, save = self._saved.load_new(partition, assembly, [*before.fixed_by], load)
            else:
                program, save = load(assembly), save_nothing
            if keeps_graph:
                _pin_sizes(graph)
            planned = Planned(graph if keeps_graph else None, partition, program)
            return self._linked(before, planned), save

    def _linked(self, before: Progress, planned: Planned) -> Planned:
        """Give a new plan the progress that follows it, and the cache room for a whole run."""
        plans, nbytes = before.plans + 1, before.nbytes + footprint([planned])
        self.capacity = max(self.capacity, _SHAPES_KEPT_AT_LEAST * plans)
        self.byte_limit = max(self.byte_limit, _SHAPES_KEPT_AT_LEAST * nbytes)
        if rest := planned.partition.following:
            planned.progress = self._progresses.get(rest.key, lambda: Progress(rest, plans, nbytes))
        return planned

    def build(
        self,
        request: Request,
        trace: SizeTrace,
        *,
        pins: bool = False,
        target: Target | None = None,
    ) -> tuple[Graph, Partition, Assembly]:
        """Plan for a request, and neither load nor keep the plan. `pins` fixes its open sizes."""
        # A saved plan needs no compiler, whose import would take longer than all the rest.
        import_whole("weldnn.graph.passes.bfloat16")
        import_whole("weldnn.graph.plan.planner")
        from weldnn.graph.passes.bfloat16 import permit_bfloat16
        from weldnn.graph.plan.planner import PlanOptions, plan_graph

        given = request.stand_ins(trace, pins=pins)
        graph, partition = request.rest.build(given)
        if self._precision == bfloat16():
            graph = permit_bfloat16(graph)
        trace.finds_constants = False
        inputs = partition.inputs.items()
        options = PlanOptions(
            input_strides=[
                planned_strides(request.tensors[name], given[name].shape, t) for name, t in inputs
            ],
            trace=trace,
            disabled=self._disabled,
            store=self._store,
            target=target,
        )
        return graph, partition, plan_graph(graph, options)


def _pin_sizes(graph: Graph) -> None:
    """Put plain numbers in place of symbols, so that tools can evaluate and plan the graph."""

    def plain(thing: Any) -> Any:
        if is_dataclass(thing) and not isinstance(thing, type):
            old = {field.name: getattr(thing, field.name) for field in fields(thing)}
            new = {name: plain(value) for name, value in old.items()}
            return thing if all(map(is_, old.values(), new.values())) else replace(thing, **new)
        if isinstance(thing, tuple):
            parts = [*map(plain, thing)]
            return thing if all(map(is_, thing, parts)) else getattr(thing, "_make", tuple)(parts)
        return pinned(thing)

    for value in (*graph.inputs, *graph.producers()):
        value.shape = pinned(value.shape)
    for node in graph.nodes:
        node.op = plain(node.op)
