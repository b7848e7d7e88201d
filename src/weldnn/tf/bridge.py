"""Calls functions on TensorFlow's tensors, eagerly or in a graph, with their derivatives.

Under a tape, the forward pass keeps an arena for the gradients of what the tape watches. Where a
gradient is taken of a finished graph, nothing was kept, so the forward pass is repeated.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from weldnn.core.arrays import Shape
from weldnn.core.errors import WeldnnError
from weldnn.framework.function import TensorFunction
from weldnn.framework.native.operator import Operator
from weldnn.framework.native.routine import Routine
from weldnn.tf import registration

_Tensors = Sequence[Any]
_Wanted = tuple[int, ...]
_UNSAVEABLE = (
    "It was traced with weldnn's operator, which runs only in this process. Let the exporter trace "
    "it: pass a tf.function and not a concrete one, or use Keras's model.export."
)


def is_compiled_by_xla() -> bool:
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


class Bridge:
    def __init__(self, function: TensorFunction) -> None:
        self.function, self.operator = function, Operator(function)
        self._phases: dict[tuple[_Wanted, bool], _Phase] = {}

    @property
    def nbytes(self) -> int:
        return self.operator.nbytes

    def __call__(self, *inputs: Any) -> _Tensors:
        inputs = tuple(map(tf.convert_to_tensor, inputs))
        if not record.could_possibly_record():
            return self.phase(()).run(inputs)
        if _has_tangents(inputs) or not self.function.has_backward:
            return self.function.plain(*inputs)
        wanted = self.watched(inputs)
        results = self.phase(wanted).run(inputs)
        if not wanted:
            return results
        *outputs, arena = results
        self.record(outputs, inputs, wanted, arena)
        return outputs

    def phase(self, wanted: _Wanted, *, is_backward: bool = False) -> "_Phase":
        key = wanted, is_backward
        return self._phases.get(key) or self._phases.setdefault(key, _Phase(self, *key))

    def watched(self, inputs: _Tensors) -> _Wanted:
        watched = (i for i, x in enumerate(inputs) if record.should_record_backprop([x]))
        return tuple(i for i in watched if i not in self.function.state)

    def record(self, outputs: _Tensors, inputs: _Tensors, wanted: _Wanted, arena: Any) -> None:
        """Each tape gets the gradients that any of them wants."""
        record.record_operation_backprop_only(
            registration.OPERATOR,
            outputs[: self.function.differentiable],
            [inputs[i] for i in wanted],
            lambda *dys: self.gradients(inputs, dys, arena, wanted),
        )

    def gradients(self, inputs: _Tensors, dys: _Tensors, arena: Any, wanted: _Wanted) -> _Tensors:
        operands = [*inputs, *map(tf.convert_to_tensor, dys)]
        if record.could_possibly_record() and _has_tangents(operands):
            return self.plain_gradients(operands, wanted)
        found = self.phase(wanted, is_backward=True).run([*operands, arena])[:-1]
        record.record_operation_backprop_only(
            registration.OPERATOR,
            found,
            operands,
            lambda *ddxs: self.second_gradients(operands, ddxs, wanted),
        )
        return found

    def second_gradients(self, operands: _Tensors, ddxs: _Tensors, wanted: _Wanted) -> _Tensors:
        """Those of the backward phase's operands, which TensorFlow takes of the plain function."""
        with tf.GradientTape() as tape:
            operands = _watched_copies(tape, operands)
            found = self.plain_gradients(operands, wanted)
        return tape.gradient(found, operands, [*ddxs])  # type: ignore[no-any-return]

    def plain_gradients(self, operands: _Tensors, wanted: _Wanted) -> _Tensors:
        count = self.function.differentiable
        with tf.GradientTape() as tape:
            inputs = _watched_copies(tape, operands[:-count])
            outputs = [*self.function.plain(*inputs)][:count]
        sources = [inputs[i] for i in wanted]
        return tape.gradient(outputs, sources, [*operands[-count:]], "zero")  # type: ignore[no-any-return]


class _Phase:
    """One use of the operator: a function's forward or backward phase, for some gradients."""

    def __init__(self, bridge: Bridge, wanted: _Wanted, is_backward: bool) -> None:
        self._bridge, self._wanted, self._is_backward = bridge, wanted, is_backward
        self._function, self._number = bridge.function, registration.number_for(self)
        self._dtypes = [tf.as_dtype(dtype.name) for dtype in self._function.output_dtypes]

    def run(self, operands: _Tensors) -> list[Any]:
        """Tapes do not see this. They would make zeros for the arena's gradient."""
        dtypes = [operands[i].dtype for i in self._wanted] if self._is_backward else self._dtypes
        with record.stop_recording():
            dtypes = dtypes + [tf.uint8] * bool(self._wanted)
            results = registration.operator()([*operands], self._number, dtypes)
        if not tf.executing_eagerly():
            results[0].op.weldnn_phase = self  # so that it lives as long as the graph
            if isinstance(graph := results[0].graph, tf.__internal__.FuncGraph):
                graph.mark_as_unsaveable(_UNSAVEABLE)
            given = [x.shape for x in operands]
            if self._is_backward:
                shapes = [given[i] for i in self._wanted]
            else:
                shapes = [*self._function.output_shapes([*map(tuple, given)])]
            for result, shape in zip(results, shapes, strict=False):
                result.set_shape(shape)
        return [*results]

    def routine(self, shapes: Sequence[Shape]) -> Routine:
        count = self._function.differentiable
        inputs = shapes[: -count - 1] if self._is_backward else shapes
        forward, backward = self._bridge.operator.routines(tuple(inputs), self._wanted)
        if not (self._is_backward and backward):
            return forward
        expected = [shape for shape, _ in (*forward.results[:count], forward.results[-1])]
        if (given := [*shapes[-count - 1 :]]) != expected:
            raise WeldnnError(f"gradients and arena must have shapes {expected}, got {given}")
        return backward

    def pull_back(self, operands: _Tensors, dys: _Tensors, skipped: Sequence[int]) -> _Tensors:
        """The gradients of the operator's operands in a finished graph."""
        bridge = self._bridge
        if self._is_backward:
            return [*bridge.second_gradients(operands[:-1], dys[:-1], self._wanted), None]
        unwanted = {*skipped, *self._function.state}
        wanted = tuple(i for i in range(len(operands)) if i not in unwanted)
        if not wanted:
            return [None] * len(operands)
        dys = dys[: self._function.differentiable]
        if self._function.has_backward:
            found = bridge.gradients(operands, dys, bridge.phase(wanted).run(operands)[-1], wanted)
        else:
            found = bridge.plain_gradients([*operands, *dys], wanted)
        return [*map(dict(zip(wanted, found, strict=True)).get, range(len(operands)))]


@tf.RegisterGradient(registration.OPERATOR)  # type: ignore[untyped-decorator]
def _pull_back(op: Any, *dys: Any) -> _Tensors:
    phase: _Phase = registration.uses[op.get_attr(registration.ATTRIBUTE)]
    results = zip(op.outputs, dys, strict=True)
    filled = [tf.zeros_like(y) if dy is None and y.dtype.is_floating else dy for y, dy in results]
    return phase.pull_back([*op.inputs], filled, getattr(op, "skip_input_indices", None) or ())


def _has_tangents(tensors: _Tensors) -> bool:
    """Whether a `ForwardAccumulator` follows any of them."""
    return bool(forwardprop_util.pack_tangents(tensors)[1])


def _watched_copies(tape: Any, tensors: _Tensors) -> _Tensors:
    """One that was given twice, or made from another, must not get the other's gradient too."""
    copies = [*map(tf.identity, tensors)]
    tape.watch(copies)
    return copies
