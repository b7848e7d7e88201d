"""Replaces costly functions of one quantized tensor by tables.

A table keeps every rounding on the way, and gives the same integers on every processor.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import UINT8
from weldnn.core.functions import Trait, has_trait
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.quantized.codes import Conversion, Dequantize, Quantize
from weldnn.graph.ops.quantized.table import Lookup
from weldnn.graph.passes.rewrite import rewrite


class _Function(NamedTuple):
    codes: Value
    results: Array
    """For each low byte of the codes."""
    is_costly: bool = False
    steps: tuple[str, ...] = ()


def tabulate(graph: Graph) -> Graph:
    functions: dict[Value, _Function] = {}

    def rule(_: Graph, node: Node) -> Node | None:
        if isinstance(node.op, Dequantize) and (x := node.operands[0]) not in functions:
            codes = node.op.coding.low + (np.arange(256) - node.op.coding.low) % 256
            functions[x] = _Function(x, codes.astype(x.dtype))
        if function := _extended(node, functions):
            if not isinstance(node.op, Quantize):
                functions[node.output] = function
            elif function.is_costly:
                functions[node.output], low = function, node.op.coding.low
                table = constant_value((function.results.astype(int) - low).astype(UINT8))
                op, inputs = Lookup(low, node.output.dtype), (function.codes, table)
                return replace(node, op=op, inputs=inputs, fused=function.steps)
        return None

    return rewrite(graph, rule, Elementwise | Conversion)


def _extended(node: Node, functions: dict[Value, _Function]) -> _Function | None:
    """Its result as a function of some codes, if all else that it reads is single numbers."""
    known = [functions[value] for value in node.operands if value in functions]
    others = [value.data for value in node.operands if value not in functions]
    sources = {function.codes for function in known}
    if len(sources) != 1 or node.output.shape != known[0].codes.shape:
        return None
    if any(data is None or data.size != 1 for data in others):
        return None
    arrays = [functions[v].results if v in functions else np.ravel(v.data) for v in node.operands]  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        results = node.op.evaluate(*arrays)[0].astype(node.output.dtype)
    is_costly = any(function.is_costly for function in known)
    steps = tuple(dict.fromkeys(step for function in known for step in function.steps))
    if isinstance(node.op, Elementwise):
        is_costly |= not (node.op.function and has_trait(node.op.expression, Trait.CHEAP))
        steps += (node.op.label,)
    return _Function(known[0].codes, results, is_costly, steps)
