"""Computes a node in NumPy, by translating it and evaluating the graph in float64."""

from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import COMPUTED, FLOAT32, FLOAT64, DType
from weldnn.core.errors import ModelError
from weldnn.core.expression import call, cast
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.random import Uniform
from weldnn.onnx.fallback.stand_ins import blends, reduces
from weldnn.onnx.finish import trimmed
from weldnn.onnx.network import Operation
from weldnn.onnx.operators.registry import (
    ELEMENTS,
    TRANSLATIONS,
    Need,
    Scope,
    Trimmed,
    check_shape_limits,
)
from weldnn.onnx.size_guard import guard_size
from weldnn.reference.elementwise import evaluate

_PRECISIONS = ("softmax_precision", "stash_type")  # float64 is as exact as any that they ask for


class _Float64Scope(Scope):
    def number(self, number: float, dtype: DType = FLOAT32) -> Value:
        return Value((), dtype, data=np.array(number, FLOAT64 if dtype == FLOAT32 else dtype))


class Definition:
    """One node, computed by the float64 definitions of the operations that it translates to.

    Many translations take only float32, so the graph's values are declared float32 and hold
    float64.
    """

    def __init__(self, operation: Operation) -> None:
        attributes = {n: value for n, value in operation.attributes.items() if n not in _PRECISIONS}
        self._operation = replace(operation, attributes=attributes)
        self._translation = TRANSLATIONS[operation.type]
        if objection := self._translation.objection(self._operation):
            raise ModelError(f"{objection}, and no fallback")
        self._is_smooth_resize = blends(operation) and operation.type != "GridSample"

    def __call__(self, *inputs: Any) -> list[Array]:
        is_complex = any(x is not None and x.dtype.kind == "c" for x in inputs)
        if is_complex and not reduces(self._operation):
            return self._of_complex(inputs)
        needs = [need for need, _ in zip(self._translation.needs(), inputs, strict=False)]
        if self._is_smooth_resize:
            needs[0] = Need.VALUE
        results = self._evaluate(inputs, needs)
        if needs and needs[0] is Need.VALUE and inputs[0].dtype.kind in "iu":
            whole = np.rint(results[0]) if self._is_smooth_resize else results[0]
            return [evaluate(call(cast(inputs[0].dtype), 1), [whole])]
        return results

    def _of_complex(self, inputs: tuple[Any, ...]) -> list[Array]:
        """Compute on the real and imaginary parts apart, which is right for linear operators."""
        if self._operation.type == "NonZero":
            return self(inputs[0] != 0)
        real, imaginary = (
            self(*(part(x) if x is not None and x.dtype.kind == "c" else x for x in inputs))
            for part in (np.real, np.imag)
        )
        pairs = (np.stack(pair, -1, dtype=FLOAT64) for pair in zip(real, imaginary, strict=True))
        return [pair.view(np.complex128)[..., 0] for pair in pairs]

    def _evaluate(self, inputs: tuple[Any, ...], needs: list[Need]) -> list[Array]:
        scope, arguments, arrays = _Float64Scope({}), [], []
        scope.operation = operation = self._operation
        for name, x, need in zip(operation.inputs, inputs, needs, strict=True):
            argument = x
            if x is not None:
                is_real = need in {Need.VALUE, Need.CONVERTED} or (
                    x.dtype == FLOAT64 and Need.VALUE in needs
                )
                scope.dtypes[name] = FLOAT32 if is_real or x.dtype not in COMPUTED else x.dtype
                if need in ELEMENTS:
                    argument = x.ravel().tolist()
                elif need is not Need.SHAPE:
                    check_shape_limits(x.shape)
                    argument = Value(x.shape, scope.dtypes[name], name)
                    scope.graph.inputs.append(argument)
                    arrays.append(x.astype(FLOAT64, copy=False) if is_real else x)
            arguments.append(argument)
        results = self._translation(scope, *arguments)
        listed = results if isinstance(results, list) else [results]
        scope.graph.outputs = [result for result in listed if isinstance(result, Value)]
        for value in scope.graph.producers():
            guard_size(value.shape)
        for node in scope.graph.nodes:
            if isinstance(node.op, Conv):  # its definition pads the input
                window, lead = node.op.window, node.operands[0].shape[:2]
                guard_size([*lead, *np.sum([window.size, window.before, window.after], 0)])
        known = scope.graph.evaluate(*arrays)
        for node in scope.graph.nodes:
            if isinstance(node.op, Uniform):  # evaluating it does not advance its stream
                node.op.stream.counter += 1

        def array(result: Any) -> Array:
            if isinstance(result, Trimmed):
                return trimmed(array(result.padded), result.axis, known[result.length])
            if not isinstance(result, Value):
                return np.asarray(result)
            return np.asarray(known[result], None if result.dtype == FLOAT32 else result.dtype)

        return [*map(array, listed)]
