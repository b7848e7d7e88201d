"""Keeps quantized tensors as codes, in the type that the target multiplies most quickly.

Convolutions, and operations that only select elements, are made to work on those codes. Every value
keeps a definition, for any reader that wants it as the model wrote it. Most are then unused.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from weldnn.core.activation import Activation
from weldnn.core.dtype import INT16, DType
from weldnn.core.expression import (
    Operand,
    add,
    applied,
    cast,
)
from weldnn.core.window import Window
from weldnn.graph.ir import Graph, Node, Op, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.elementwise import Elementwise, function_of
from weldnn.graph.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.quantized.codes import (
    Coding,
    Conversion,
    Dequantize,
    DequantizeWeight,
    Quantize,
    dequantizing,
)
from weldnn.graph.ops.quantized.conv import ConvInteger
from weldnn.graph.ops.resample import Resize
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.quantized.convs import IntegerConvs
from weldnn.graph.passes.rewrite import Rewriter, rewrite
from weldnn.kernels.gemm.dot import storage_type

QUANTIZED = Conversion | DequantizeWeight | ConvInteger
_MOST_HOISTS = 8  # of one quantization, so that a long line of views costs no depth
_CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def run_on_integers(graph: Graph, plan: Lowering, constants: Constants) -> Graph:
    return rewrite(graph, _IntegerRule(plan, constants))


class _Coded(NamedTuple):
    codes: Value
    coding: Coding


class _IntegerRule:
    def __init__(self, plan: Lowering, constants: Constants) -> None:
        self._storage = storage_type(plan.target)
        self._convs = IntegerConvs(plan.target, constants)
        self._is_on = "integers" not in plan.disabled
        self._stored: dict[Value, tuple[Value, int]] = {}
        """For the model's bytes: the codes, and by how much those are larger."""
        self._coded: dict[Value, _Coded] = {}
        """For its real numbers."""

    def __call__(self, graph: Rewriter, node: Node) -> Node | None:
        first, replacement = len(graph.nodes), self._replacement(graph, node)
        for added in graph.nodes[first:]:
            added.name = added.name or node.name
        return replacement

    def _replacement(self, graph: Rewriter, node: Node) -> Node | None:
        x = node.operands[0] if node.operands else node.output
        match node.op:
            case DequantizeWeight():
                return replace(node, op=Elementwise(dequantizing(has_zero=True)))
            case ConvInteger():
                return self._convs.of_bytes(graph, node)
            case Quantize(coding) if self._is_on:
                stored = coding.stored_as(self._storage)
                codes = self._quantized(graph, x, stored)
                return self._define_bytes(node, codes, stored.zero - coding.zero)
            case Dequantize(coding) if self._is_on:
                if x not in self._stored:
                    shift = coding.stored_as(self._storage).zero - coding.zero
                    self._stored[x] = graph.add(_shift(x, shift, self._storage), x), shift
                codes, shift = self._stored[x]
                return self._define_reals(node, _Coded(codes, coding.shifted(shift, self._storage)))
            case Conv() if x in self._coded:
                return self._convs.of_codes(graph, node, *self._coded[x])
        return self._select_among_codes(graph, node)

    def _define_bytes(self, node: Node, codes: Value, shift: int) -> Node:
        self._stored[node.output] = codes, shift
        return replace(node, op=_shift(codes, -shift, node.output.dtype), inputs=(codes,))

    def _define_reals(self, node: Node, coded: _Coded) -> Node:
        self._coded[node.output] = coded
        return replace(node, op=Dequantize(coded.coding), inputs=(coded.codes,))

    def _select_among_codes(self, graph: Graph, node: Node) -> Node | None:
        if all(value in self._stored for value in node.operands):
            parts = [self._stored[value] for value in node.operands]
            shifts = {shift for _, shift in parts}
            if len(shifts) == 1 and (op := _on_codes(node.op, *shifts, is_real=False)):
                codes = graph.add(op, *(codes for codes, _ in parts))
                return self._define_bytes(node, codes, *shifts)
        elif all(value in self._coded for value in node.operands):
            coded = [self._coded[value] for value in node.operands]
            codings = {coding for _, coding in coded}
            if len(codings) == 1 and (op := _on_codes(node.op, (coding := codings.pop()).zero)):
                codes = graph.add(op, *(codes for codes, _ in coded))
                return self._define_reals(node, _Coded(codes, coding))
        return None

    def _quantized(
        self, graph: Rewriter, x: Value, coding: Coding, hoists: int = _MOST_HOISTS
    ) -> Value:
        """Rounding keeps order, so it moves up past clamps and selections, toward a convolution."""
        coded = self._coded.get(x)
        if coded and coded.coding == coding:
            return coded.codes
        node = graph.original.fusable_producer(x) if hoists else None
        if node and (bounds := _clamp_of(node)):
            return self._quantized(graph, node.operands[0], coding.clamped(*bounds), hoists - 1)
        if coded:
            resize = graph.producer(coded.codes)
            if node and resize and isinstance(resize.op, Resize):
                small = graph.add(Dequantize(coded.coding), *resize.operands)
                return graph.add(resize.op, graph.add(Quantize(coding), small))
        elif node and not isinstance(node.op, Slice):
            fill = min(max(coding.zero, coding.low), coding.high)
            if op := _on_codes(node.op, fill):
                parts = [self._quantized(graph, part, coding, hoists - 1) for part in node.operands]
                return graph.add(op, *parts)
        return graph.add(Quantize(coding), x)


def _clamp_of(node: Node) -> tuple[float, ...] | None:
    if not isinstance(function := function_of(node), Activation):
        return None
    name, parameters = function.name, function.parameters
    return parameters if name == "clip" and parameters[0] <= parameters[1] else _CLAMPS.get(name)


def _on_codes(op: Op, zero: int, *, is_real: bool = True) -> Op | None:
    """The same on codes, if it only selects elements. `zero` is the code of 0."""
    match op:
        case Reshape() | Transpose() | Slice() | Concat() | Resize(mode="nearest"):
            return op
        case Pool(counted=None) if not _may_see_only_padding(op.window):
            return op
        case Pad(fill=fill) if fill == 0 or not is_real:
            return replace(op, fill=fill + zero)
    return None


def _may_see_only_padding(window: Window) -> bool:
    """Its maximum would be the lowest number of the storage's type, which is no code."""
    axes = zip(window.kernel, window.dilation, window.before, window.after, strict=True)
    return any(pad >= (k if d == 1 else 1) for k, d, *pads in axes for pad in pads)


def _shift(x: Value, shift: int, dtype: DType) -> Op:
    if (shift, dtype) == (0, x.dtype):
        return Reshape(x.shape)
    shifted = add(applied(cast(INT16), Operand(0)), float(shift))
    return Elementwise(applied(cast(dtype), shifted))
