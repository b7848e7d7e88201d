"""Loop, Scan and SequenceMap, which Python runs by calling the body's model for each trip."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from weldnn.api.model.model import Model
from weldnn.core.arrays import Array
from weldnn.core.errors import ModelError
from weldnn.graph.compose import axis_of
from weldnn.onnx.fallback.containers import GrowingList
from weldnn.onnx.network import Operation
from weldnn.onnx.read.body import Body

_FIRST_OPSET_WITHOUT_BATCH = 9


class LoopRunner:
    def __init__(self, operation: Operation, body: Body, model: Model) -> None:
        self._operation, self._body, self._model = operation, body, model
        self._function = LOOP_OPERATORS[operation.type]
        if operation.type == "Scan" and operation.opset < _FIRST_OPSET_WITHOUT_BATCH:
            self._function = _batched_scan
        inputs = len(operation.inputs) - (self._function is _batched_scan)
        outputs = len(operation.outputs) + (self._function is _loop)
        if (len(body.inputs), len(body.outputs)) != (inputs, outputs):
            raise ModelError(
                f"its body must have {inputs} inputs and {outputs} outputs, "
                f"got {len(body.inputs)} and {len(body.outputs)}"
            )

    def run(self, tensors: Mapping[str, Any]) -> list[Any]:
        operation = self._operation
        inputs = [tensors[name] if name else None for name in operation.inputs]
        trip = _Trip(self._body, self._model, tensors)
        return self._function(trip, *inputs, **operation.attributes)


class _Trip:
    """Runs a loop's body once. It supplies the outer tensors that the body reads."""

    def __init__(self, body: Body, model: Model, tensors: Mapping[str, Any]) -> None:
        self.body, self._model, self._tensors = body, model, tensors
        self._names = [info.name for info in body.inputs]
        unchanged = {name for name, default in body.defaults.items() if tensors[name] is default}
        self._outer = {name: tensors[name] for name in body.outer if name not in unchanged}

    def __call__(self, *inputs: Any) -> list[Any]:
        return self._model.run(None, self._outer | dict(zip(self._names, inputs, strict=True)))

    def stack(self, rows: list[list[Any]], first: int, example: Sequence[Any]) -> list[Array]:
        """Stack the trips' outputs from `first` on.

        After no trips, their shapes are inferred from the `example` inputs, with 0 for open sizes.
        """
        if rows or first == len(self.body.outputs):
            return [np.stack(column) for column in zip(*rows, strict=True)]
        return [
            np.empty([0, *(n if isinstance(n, int) else 0 for n in info.shape)], info.dtype)
            for info in self.body.infer_outputs(example, self._tensors)[first:]
        ]


def _loop(trip: _Trip, trip_count: Any, condition: Any, *state: Any, body: None) -> list[Any]:
    """Run a Loop. As in ONNX Runtime, the body's condition counts even if the node has none."""
    counter, flag = ((1,) * len(info.shape) for info in trip.body.inputs[:2])
    continues, carried, rows = condition is None or condition.item(), len(state), []
    initial = state
    for number in count() if trip_count is None else range(trip_count.item()):
        if not continues:
            break
        state = tuple(GrowingList([*x]) if isinstance(x, list) else x for x in state)
        result, *results = trip(np.full(counter, number), np.full(flag, continues), *state)
        continues, state = result.item(), tuple(results[:carried])
        rows.append(results[carried:])
    # A list from an outer loop stays a GrowingList, since that loop may append to it.
    state = tuple(
        [*x] if isinstance(x, GrowingList) and not isinstance(first, GrowingList) else x
        for x, first in zip(state, initial, strict=True)
    )
    example = np.full(counter, 0), np.full(flag, True), *state
    return [*state, *trip.stack(rows, 1 + carried, example)]


def _scan(
    trip: _Trip,
    *inputs: Any,
    body: None,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    carried = _count_carried(inputs, num_scan_inputs)
    state, rows = inputs[:carried], []
    scanned = [
        np.moveaxis(x, axis_of(axis, x.ndim), 0)[::step]
        for x, axis, step in _along(inputs[carried:], scan_input_axes, scan_input_directions)
    ]
    if len(lengths := {len(x) for x in scanned}) > 1:
        raise ModelError(f"what it scans must have one length, got {sorted(lengths)}")
    for number in range(*lengths):
        results = trip(*state, *(x[number, ...] for x in scanned))
        state = tuple(results[:carried])
        rows.append(results[carried:])
    example = *state, *(np.empty(x.shape[1:], x.dtype) for x in scanned)
    stacks = _along(trip.stack(rows, carried, example), scan_output_axes, scan_output_directions)
    return [*state, *(np.moveaxis(y[::step], 0, axis_of(a, y.ndim)) for y, a, step in stacks)]


def _count_carried(inputs: Sequence[Any], scanned: int) -> int:
    if not 1 <= scanned <= len(inputs):
        raise ModelError(f"num_scan_inputs must be from 1 to {len(inputs)}, got {scanned}")
    return len(inputs) - scanned


def _along(
    arrays: Sequence[Array], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Array, int, int]]:
    """Each array with the axis to scan and the step along it, 1 or -1."""
    zeros = [0] * len(arrays)
    if {len(axes), len(directions)} - {0, len(arrays)}:
        raise ModelError(f"it needs {len(arrays)} axes and directions, got {axes} and {directions}")
    steps = (-1 if backward else 1 for backward in directions or zeros)
    return list(zip(arrays, axes or zeros, steps, strict=True))


def _batched_scan(
    trip: _Trip,
    lengths: Any,
    *inputs: Any,
    body: None,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Any]:
    """Run opset 8's Scan: along axis 1 for each item of a batch. Short results get zeros."""
    carried, (batch, longest) = _count_carried(inputs, num_scan_inputs), inputs[-1].shape[:2]
    lengths = [longest] * batch if lengths is None else lengths.tolist()
    if not (len(lengths) == batch > 0 and all(0 <= length <= longest for length in lengths)):
        raise ModelError(f"it needs a batch, and for each of it a length from 0 to {longest}")
    options: dict[str, Any] = {"body": body, "num_scan_inputs": num_scan_inputs}
    rows = []
    for index, length in enumerate(lengths):
        state = (x[index, ...] for x in inputs[:carried])
        scanned = (x[index, :length] for x in inputs[carried:])
        results = _scan(trip, *state, *scanned, scan_input_directions=directions, **options)
        padded = (
            np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[carried:]
        )
        rows.append([*results[:carried], *padded])
    return trip.stack(rows, 0, ())


def _sequence_map(trip: _Trip, sequence: Any, *others: Any, body: None) -> list[Any]:
    """Run a SequenceMap. An input that is a tensor, not a list, is passed to every trip."""
    columns = [[x] * len(sequence) if isinstance(x, np.ndarray) else x for x in others]
    if any(len(column) != len(sequence) for column in columns):
        raise ModelError("its sequences must have one length")
    rows = [trip(*inputs) for inputs in zip(sequence, *columns, strict=True)]
    return [[row[index] for row in rows] for index in range(len(trip.body.outputs))]


LOOP_OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
