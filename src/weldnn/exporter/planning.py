"""Plans a model for some sizes as Python would, and refuses one that needs Python to run."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weldnn.api.model.model import Model
from weldnn.api.model.plans import Plans
from weldnn.api.model.requests import Request
from weldnn.api.model.source import Partition
from weldnn.core.arrays import check_size
from weldnn.core.dtype import COMPUTED, FLOAT32, DType
from weldnn.core.errors import ModelError, WeldnnError
from weldnn.core.random_stream import Stream
from weldnn.core.sizes.trace import SizeTrace, size_class
from weldnn.core.target import Target
from weldnn.exporter.arithmetic import Arithmetic
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.random import Uniform
from weldnn.graph.options import precision_type
from weldnn.runtime.assembly import Assembly


@dataclass(eq=False)
class Attempt:
    """What planning comes to for all sizes that pass the same guards: a plan, or an error."""

    arithmetic: Arithmetic
    outcome: Assembly | WeldnnError
    fixed_by: Sequence[str]
    """What keeps it from serving other sizes."""


class Planner:
    """Its plans have a slot for each of the model's inputs and outputs, in their order."""

    def __init__(self, model: Model, target: Target) -> None:
        self.target, self.source = target, model._source
        self.streams: dict[Stream, None] = {}
        """The random generators of the plans so far."""
        for info in self.source.inputs:
            if info.name in self.source.shape_determining:
                raise _refusal(f"the elements of input {info.name!r} decide a shape or a branch")
        source = replace(self.source, build=self._whole_graph)
        self._plans = Plans(source, model._disabled, precision_type(model._precision))

    def class_of(self, shapes: Sequence[Sequence[int]]) -> Hashable:
        """Inputs of one class differ in their plans only where a guard tells them apart."""
        request = self._request(shapes)
        return request.form, *map(size_class, request.symbols)

    def attempt(self, shapes: Sequence[Sequence[int]]) -> Attempt:
        """Plan for inputs of these shapes."""
        request = self._request(shapes)
        first = self._traced(request, pins=False)
        if isinstance(first.outcome, Assembly) or not first.arithmetic.rows:
            return first
        # As in Python, plain numbers give either the error that the user should see, or a plan.
        plain = self._traced(request, pins=True)
        if isinstance(plain.outcome, Assembly):
            return replace(plain, fixed_by=[f"this reason: {first.outcome}"])
        return replace(first, outcome=plain.outcome)

    def _request(self, shapes: Sequence[Sequence[int]]) -> Request:
        blanks = {}  # untouched zeros take no memory
        for info, shape in zip(self.source.inputs, shapes, strict=True):
            check_size(f"input {info.name!r}", shape)
            blanks[info.name] = np.zeros(shape, info.dtype)
        return self._plans.first_request(blanks)

    def _traced(self, request: Request, *, pins: bool) -> Attempt:
        trace = SizeTrace()
        outcome: Assembly | WeldnnError
        try:
            outcome = self._plans.build(request, trace, pins=pins, target=self.target)[2]
        except WeldnnError as error:
            outcome = error
        finally:
            rows = trace.rows
            trace.close()
        return Attempt(Arithmetic(rows), outcome, [*trace.pinned_by])

    def _whole_graph(self, given: Mapping[str, Any]) -> tuple[Graph, Partition]:
        """The model's graph, with the inputs and outputs that Python would handle outside it."""
        graph, partition = self.source.build(given)
        if partition.needs_python:
            raise _refusal(partition.needs_python)
        self.streams |= {n.op.stream: None for n in graph.nodes if isinstance(n.op, Uniform)}
        inputs = {name: Value(x.shape, _computed(x.dtype), name) for name, x in given.items()}
        inputs |= zip(partition.inputs, graph.inputs, strict=True)
        values = inputs | dict(zip(partition.outputs, graph.outputs, strict=True))
        for name, array in getattr(partition.finish, "constants", {}).items():
            if not isinstance(array, np.ndarray) or array.dtype.kind in "Oc":
                raise _refusal(f"output {name!r} is no tensor of real numbers")
            values[name] = constant_value(array.astype(_computed(array.dtype)), name)
        names = [info.name for info in self.source.outputs]
        whole = Graph([*inputs.values()], graph.nodes, [values[name] for name in names])
        return whole, Partition({name: value.dtype for name, value in inputs.items()}, names)


def _computed(dtype: DType) -> DType:
    return dtype if dtype in COMPUTED else FLOAT32


def _refusal(reason: str) -> ModelError:
    return ModelError(f"the model cannot be exported, since {reason}")
