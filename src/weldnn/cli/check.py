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
from weldnn.graph.ops.indexing.counted import NonZero, Suppress
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Movement
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.quantized.codes import Conversion, Dequantize
from weldnn.graph.ops.quantized.conv import ConvInteger
from weldnn.graph.plan.plan import Plan

_LAYERS = Convolution, ConvInteger, MatMul
_ROUNDINGS = {"round_to_float16": FLOAT16_TOLERANCE, "round_to_bfloat16": BFLOAT16_TOLERANCE}
_COUNTED_AXES: dict[type, int] = {NonZero: 1, Suppress: 0}


def check(job: Job, tolerance: float | None) -> Report:
    disabled = frozenset(job.disable)
    if tolerance is None and job.precision == "bfloat16":
        tolerance = BFLOAT16_TOLERANCE
    if replay := job.replay():
        results = zip(replay.expected().items(), replay.prepare(disabled)(), strict=True)
        errors = [(name, relative_error(found, expected)) for (name, expected), found in results]
        return _report(errors, LAYER_TOLERANCE if tolerance is None else tolerance)
    model, feeds = job.load()
    parts, errors, culprit = model._parts(feeds), [], None
    if tolerance is None:
        nodes = (node for part in parts for node in part.graph.nodes)
        tolerance = max(map(_tolerance_after, nodes), default=NETWORK_TOLERANCE)
    for part in parts:
        with np.errstate(all="ignore"):
            reference = part.graph.evaluate(*part.inputs)
        if any(map(_is_quantized, part.graph.nodes)):
            layers = _layer_errors(part, reference, disabled)
            errors += [(row["node"], row["error"]) for row in layers]
            culprit = culprit or next((row for row in layers if row["error"] > tolerance), None)
            continue
        own = _errors(part.graph, part.plan.run(*part.inputs), reference)
        errors += zip((value.name for value in part.graph.outputs), own, strict=True)
        if culprit is None and max(own, default=0) > tolerance:
            culprit = _first_difference(part, reference, disabled, tolerance)
    return _report(errors, tolerance, culprit, [line for part in parts for line in part.fallbacks])


def _is_quantized(node: Node) -> bool:
    """With scales from the data, or one for each channel, a conversion is a formula."""
    return isinstance(node.op, ConvInteger | Conversion) or "nearest_within" in node.op.label


def _tolerance_after(node: Node) -> float:
    """Where a model asks for 16 bits, a value near a tie may round either way."""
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


def _first_difference(
    part: Part, reference: Mapping[Value, Array], disabled: frozenset[str], tolerance: float
) -> dict[str, Any] | None:
    """Bisects over the graph's beginnings. Asking for every value at once would undo fusions."""
    graph = part.graph
    strides = [tuple(step // x.itemsize for step in x.strides) for x in part.inputs]

    def error_after(last: int) -> float:
        start = _beginning(graph, last + 1)
        plan = Plan(start, disabled=disabled, input_strides=strides)
        return max(_errors(start, plan.run(*part.inputs), reference), default=0)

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


def _beginning(graph: Graph, nodes: int) -> Graph:
    """The first nodes. Its outputs are all that the rest would read, so no error is left behind."""
    later = graph.with_nodes(graph.nodes[nodes:]).use_counts()
    start = graph.nodes[:nodes]
    return Graph(graph.inputs, start, [v for node in start for v in node.outputs if v in later])


def _layer_errors(
    part: Part, reference: Mapping[Value, Array], disabled: frozenset[str]
) -> list[dict[str, Any]]:
    """Every layer of a quantized graph gets the reference's codes, and its own are compared.

    A value at a tie may round either way, and that one step would spread through all later layers.
    Within a layer it stays rare, so an error is the mean difference, over the largest value.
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
    for value, found in zip(cut.outputs, Plan(cut, disabled=disabled).run(*inputs), strict=True):
        maker, expected = layers.get(value) or graph.producer(value), reference[value].astype(float)
        largest = 255 if value.dtype in BYTES else abs(expected).max(initial=0) or 1
        tie = 1 if value.dtype in BYTES else 0  # one would count for much in a small tensor
        error = max(abs(found - expected).sum() - tie, 0) / max(found.size, 1) / largest
        rows.append(
            {
                "node": (maker and maker.name) or value.name,
                "operation": maker.op.label if maker else "input",
                "shape": value.shape,
                "error": float(error) if np.isfinite(error) else relative_error(found, expected),
            }
        )
    return rows


def _layer_inputs(graph: Graph) -> list[Value]:
    """The computed bytes that layers multiply, in order."""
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
    culprit: Mapping[str, Any] | None = None,
    unchecked: Sequence[str] = (),
) -> Report:
    rows = [{"result": name, "error": error} for name, error in errors]
    passed = all(error <= tolerance for _, error in errors)
    lines = [
        format_table(rows) or "No kernel has a part in this model.",
        f"{'Within' if passed else 'Past'} the tolerance {tolerance:g}.",
    ]
    if culprit:
        lines.append(
            "The first node that differs is {node!r}, a {operation} of shape {shape}, "
            "by {error:.1e}.".format_map(culprit)
        )
    data = {"passed": passed, "tolerance": tolerance, "results": rows, "first difference": culprit}
    lines += (f"Not checked: {line.strip()}" for line in unchecked)
    return Report("\n".join(lines), data | {"not checked": unchecked}, passed)
