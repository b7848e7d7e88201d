"""`weldnn check`."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.api.model.plans import Part
from weldnn.cli.engines import (
    BFLOAT16_TOLERANCE,
    FLOAT16_TOLERANCE,
    LAYER_TOLERANCE,
    NETWORK_TOLERANCE,
    relative_error,
)
from weldnn.cli.job import Job
from weldnn.cli.report import Report
from weldnn.cli.table import format_table
from weldnn.core.arrays import Array
from weldnn.core.dtype import BFLOAT16, BYTES
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import Convolution
from weldnn.graph.ops.indexing.counted import NonMaxSuppression, NonZero
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Movement
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.quantized.codes import Conversion, Dequantize
from weldnn.graph.ops.quantized.conv import ConvWithZeroPoints
from weldnn.graph.plan.planner import load_graph

_LAYERS = Convolution, ConvWithZeroPoints, MatMul
_ROUNDINGS = {"round_to_float16": FLOAT16_TOLERANCE, "round_to_bfloat16": BFLOAT16_TOLERANCE}
_COUNTED_AXES: dict[type, int] = {NonZero: 1, NonMaxSuppression: 0}


def check(job: Job, tolerance: float | None) -> Report:
    disabled = frozenset(job.disable)
    if tolerance is None and job.precision == "bfloat16":
        tolerance = BFLOAT16_TOLERANCE
    if replay := job.replay():
        results = zip(replay.expected().items(), replay.prepare(disabled)(), strict=True)
        errors = [(name, relative_error(found, expected)) for (name, expected), found in results]
        return _report(errors, LAYER_TOLERANCE if tolerance is None else tolerance)
    model, feeds = job.load()
    parts, errors, origin = model._parts(feeds), [], None
    if tolerance is None:
        nodes = (node for part in parts for node in part.graph.nodes)
        tolerance = max(map(_tolerance_after, nodes), default=NETWORK_TOLERANCE)
    for part in parts:
        with np.errstate(all="ignore"):
            reference = part.graph.evaluate(*part.inputs)
        if any(map(_is_quantized, part.graph.nodes)):
            layers = _layer_errors(part, reference, disabled)
            errors += [(row["node"], row["error"]) for row in layers]
            origin = origin or next((row for row in layers if row["error"] > tolerance), None)
            continue
        own = _errors(part.graph, part.program.run(*part.inputs), reference)
        errors += zip((value.name for value in part.graph.outputs), own, strict=True)
        if origin is None and max(own, default=0) > tolerance:
            origin = _find_first_difference(part, reference, disabled, tolerance)
    return _report(errors, tolerance, origin, [line for part in parts for line in part.fallbacks])


def _is_quantized(node: Node) -> bool:
    """Whether it works on codes. With computed or per-channel scales, it is a plain formula."""
    return isinstance(node.op, ConvWithZeroPoints | Conversion) or "nearest_within" in node.op.label


def _tolerance_after(node: Node) -> float:
    """The tolerance that a node calls for. In 16 bits, a value near a tie may round either way."""
    if isinstance(node.op, Convolution) and node.op.precision == BFLOAT16:
        return BFLOAT16_TOLERANCE
    return _ROUNDINGS.get(node.op.label, NETWORK_TOLERANCE)


def _errors(graph: Graph, found: Sequence[Array], reference: Mapping[Value, Array]) -> list[float]:
    errors, producers = [], graph.producers()
    for value, result in zip(graph.outputs, found, strict=True):
        expected, node = reference[value], producers.get(value)
        if node and type(node.op) in _COUNTED_AXES and value is node.output:
            filled = np.arange(reference[node.outputs[1]].item())  # the rest is spare room
            result, expected = (
                y.take(filled, _COUNTED_AXES[type(node.op)]) for y in (result, expected)
            )
        with np.errstate(all="ignore"):
            rounded = np.asarray(expected).astype(result.dtype)
        errors.append(relative_error(result, np.where(np.isinf(rounded), rounded, expected)))
    return errors


def _find_first_difference(
    part: Part, reference: Mapping[Value, Array], disabled: frozenset[str], tolerance: float
) -> dict[str, Any] | None:
    """Find the first node whose error passes the tolerance, by bisecting the graph's prefixes.

    Making every value an output instead would undo the fusions.
    """
    graph = part.graph
    strides = [tuple(step // x.itemsize for step in x.strides) for x in part.inputs]

    def error_after(last: int) -> float:
        prefix = _prefix(graph, last + 1)
        program = load_graph(prefix, disabled=disabled, input_strides=strides)
        return max(_errors(prefix, program.run(*part.inputs), reference), default=0)

    if not graph.nodes:
        return None
    index = bisect_left(range(len(graph.nodes) - 1), True, key=lambda i: error_after(i) > tolerance)
    node = graph.nodes[index]
    return {
        "node": node.name or node.output.name,
        "operation": node.op.label,
        "shape": node.output.shape,
        "error": error_after(index),
    }


def _prefix(graph: Graph, nodes: int) -> Graph:
    """The graph of the first `nodes` nodes, whose outputs are all that the others would read."""
    later = graph.with_nodes(graph.nodes[nodes:]).use_counts()
    start = graph.nodes[:nodes]
    return Graph(graph.inputs, start, [v for node in start for v in node.outputs if v in later])


def _layer_errors(
    part: Part, reference: Mapping[Value, Array], disabled: frozenset[str]
) -> list[dict[str, Any]]:
    """Return a row for each layer of a quantized graph, run on the reference's codes as input.

    A value at a tie may round either way, and that would spread through all later layers. Within
    one layer it is rare, so an error is the mean difference over the largest value.
    """
    graph, cuts = part.graph, _layer_inputs(part.graph)
    fed = {value: Value(value.shape, value.dtype, value.name) for value in cuts}
    nodes = [
        replace(node, inputs=tuple(v and fed.get(v, v) for v in node.inputs))
        for node in graph.nodes
    ]
    cut = Graph([*graph.inputs, *fed.values()], nodes, [*dict.fromkeys([*cuts, *graph.outputs])])
    inputs = [np.asarray(x, order="C") for x in (*part.inputs, *map(reference.__getitem__, cuts))]
    rows, layers = [], dict[Value, Node]()
    for node in graph.nodes:
        earlier = [layers[v] for v in node.operands if v in layers and v not in fed]
        for layer in [node] if isinstance(node.op, _LAYERS) else earlier[:1]:
            layers[node.output] = layer
    results = load_graph(cut, disabled=disabled).run(*inputs)
    for value, found in zip(cut.outputs, results, strict=True):
        producer = layers.get(value) or graph.producer(value)
        expected = reference[value].astype(float)
        largest = 255 if value.dtype in BYTES else abs(expected).max(initial=0) or 1
        tie = 1 if value.dtype in BYTES else 0  # allow one, or a small tensor would fail
        error = max(abs(found - expected).sum() - tie, 0) / max(found.size, 1) / largest
        rows.append(
            {
                "node": (producer and producer.name) or value.name,
                "operation": producer.op.label if producer else "input",
                "shape": value.shape,
                "error": float(error) if np.isfinite(error) else relative_error(found, expected),
            }
        )
    return rows


def _layer_inputs(graph: Graph) -> list[Value]:
    """The computed 8-bit tensors that convolutions and matrix products read, in order."""
    wanted, cuts = set[Value](), []
    for node in reversed(graph.nodes):
        if isinstance(node.op, _LAYERS):
            wanted.update(node.operands if isinstance(node.op, MatMul) else node.operands[:1])
        elif node.output in wanted and isinstance(node.op, Dequantize | Movement | Pool):
            wanted.update(node.operands)
        elif node.output in wanted and node.output.dtype in BYTES:
            cuts.append(node.output)
    return cuts[::-1]


def _report(
    errors: Sequence[tuple[str, float]],
    tolerance: float,
    origin: Mapping[str, Any] | None = None,
    unchecked: Sequence[str] = (),
) -> Report:
    rows = [{"result": name, "error": error} for name, error in errors]
    passed = all(error <= tolerance for _, error in errors)
    lines = [
        format_table(rows) or "No kernel has a part in this model.",
        f"{'Within' if passed else 'Past'} the tolerance {tolerance:g}.",
    ]
    if origin:
        lines.append(
            "The first node that differs is {node!r}, a {operation} of shape {shape}, "
            "by {error:.1e}.".format_map(origin)
        )
    data = {"passed": passed, "tolerance": tolerance, "results": rows, "first difference": origin}
    lines += (f"Not checked: {line.strip()}" for line in unchecked)
    return Report("\n".join(lines), data | {"not checked": unchecked}, passed)
