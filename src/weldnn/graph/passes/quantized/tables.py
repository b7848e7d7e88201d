"""Replaces costly functions of one quantized tensor by tables.

A table keeps every rounding on the way, and gives the same integers on every processor.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.functions import Trait, has_trait
from weldnn.core.stored.derivations import derived, from_sizes
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.quantized.codes import Conversion, Dequantize, Quantize
from weldnn.graph.ops.quantized.table import TableLookup
from weldnn.graph.passes.rewrite import rewrite
from weldnn.reference.quantized import table_entries


class _Table(NamedTuple):
    """A tensor as a function of one quantized tensor, given by its 256 possible results."""

    codes: Value
    results: Array
    """Indexed by the low byte of a code."""
    is_costly: bool = False
    labels: tuple[str, ...] = ()
    """Those of the formulas that it stands for."""


def replace_by_tables(graph: Graph) -> Graph:
    tables: dict[Value, _Table] = {}

    def rule(_: Graph, node: Node) -> Node | None:
        if isinstance(node.op, Dequantize) and (x := node.operands[0]) not in tables:
            codes = node.op.coding.low + (np.arange(256) - node.op.coding.low) % 256
            tables[x] = _Table(x, from_sizes(codes.astype(x.dtype)))
        if table := _table_of(node, tables):
            if not isinstance(node.op, Quantize):
                tables[node.output] = table
            elif table.is_costly:
                tables[node.output], low = table, node.op.coding.low
                entries = constant_value(derived(table_entries, table.results, low))
                op, inputs = TableLookup(low, node.output.dtype), (table.codes, entries)
                return replace(node, op=op, inputs=inputs, fused=table.labels)
        return None

    return rewrite(graph, rule, Elementwise | Conversion)


def _table_of(node: Node, tables: dict[Value, _Table]) -> _Table | None:
    """The table of the node's result, if it reads only tables of one tensor, and scalars."""
    known = [tables[value] for value in node.operands if value in tables]
    others = [value.data for value in node.operands if value not in tables]
    sources = {table.codes for table in known}
    if len(sources) != 1 or node.output.shape != known[0].codes.shape:
        return None
    if any(data is None or data.size != 1 for data in others):
        return None
    arrays = [tables[v].results if v in tables else np.ravel(v.data) for v in node.operands]  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        results = derived(np.asarray, node.op.evaluate(*arrays)[0], node.output.dtype)
    is_costly = any(table.is_costly for table in known)
    labels = tuple(dict.fromkeys(label for table in known for label in table.labels))
    if isinstance(node.op, Elementwise):
        is_costly |= not (node.op.function and has_trait(node.op.expression, Trait.CHEAP))
        labels += (node.op.label,)
    return _Table(known[0].codes, results, is_costly, labels)
