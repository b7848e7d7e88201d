"""Keeps quantized tensors as codes, in the type that the target multiplies most quickly.

Convolutions, and operations that only select elements, are made to work on those codes. Each of the
model's own values is still computed from them, for other readers, and is removed if it has none.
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
from weldnn.graph.ops.quantized.conv import ConvWithZeroPoints
from weldnn.graph.ops.resample import Resize
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.quantized.convs import IntegerConvs
from weldnn.graph.passes.rewrite import Rewriter, rewrite
from weldnn.kernels.gemm.dot import storage_type

QUANTIZED = Conversion | DequantizeWeight | ConvWithZeroPoints
_MOST_HOISTS = 8  # nodes that one quantization may move past, which bounds the recursion
_CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def run_on_integers(graph: Graph, plan: Lowering, constants: Constants) -> Graph:
    return rewrite(graph, _IntegerRule(plan, constants))


class _Coded(NamedTuple):
    """Codes in the storage type, and the real numbers that they stand for."""

    codes: Value
    coding: Coding


class _IntegerRule:
    """The rule of `run_on_integers`. It remembers the codes behind each value."""

    def __init__(self, plan: Lowering, constants: Constants) -> None:
        self._storage = storage_type(plan.target)
        self._convs = IntegerConvs(plan.target, constants)
        self._is_on = "integers" not in plan.disabled
        self._for_bytes: dict[Value, tuple[Value, int]] = {}
        """For each quantized tensor of the model: its codes, and what was added to get them."""
        self._for_reals: dict[Value, _Coded] = {}
        """For each dequantized tensor: its codes, and how to decode them."""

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
            case ConvWithZeroPoints():
                return self._convs.from_conv_integer(graph, node)
            case Quantize(coding) if self._is_on:
                stored = coding.stored_as(self._storage)
                codes = self._quantized(graph, x, stored)
                return self._define_bytes(node, codes, stored.zero - coding.zero)
            case Dequantize(coding) if self._is_on:
                if x not in self._for_bytes:
                    shift = coding.stored_as(self._storage).zero - coding.zero
                    self._for_bytes[x] = graph.add(_shift(x, shift, self._storage), x), shift
                codes, shift = self._for_bytes[x]
                return self._define_reals(node, _Coded(codes, coding.shifted(shift, self._storage)))
            case Conv() if x in self._for_reals:
                return self._convs.from_dequantized(graph, node, *self._for_reals[x])
        return self._moved_to_codes(graph, node)

    def _define_bytes(self, node: Node, codes: Value, shift: int) -> Node:
        """Remember the codes of a quantized result, and return the node that converts them back."""
        self._for_bytes[node.output] = codes, shift
        return replace(node, op=_shift(codes, -shift, node.output.dtype), inputs=(codes,))

    def _define_reals(self, node: Node, coded: _Coded) -> Node:
        """Remember the codes of a real result, and return the node that dequantizes them."""
        self._for_reals[node.output] = coded
        return replace(node, op=Dequantize(coded.coding), inputs=(coded.codes,))

    def _moved_to_codes(self, graph: Graph, node: Node) -> Node | None:
        """Run a node that only selects elements on the codes of its operands, if they match."""
        if all(value in self._for_bytes for value in node.operands):
            parts = [self._for_bytes[value] for value in node.operands]
            shifts = {shift for _, shift in parts}
            if len(shifts) == 1 and (op := _on_codes(node.op, *shifts, is_real=False)):
                codes = graph.add(op, *(codes for codes, _ in parts))
                return self._define_bytes(node, codes, *shifts)
        elif all(value in self._for_reals for value in node.operands):
            coded = [self._for_reals[value] for value in node.operands]
            codings = {coding for _, coding in coded}
            if len(codings) == 1 and (op := _on_codes(node.op, (coding := codings.pop()).zero)):
                codes = graph.add(op, *(codes for codes, _ in coded))
                return self._define_reals(node, _Coded(codes, coding))
        return None

    def _quantized(
        self, graph: Rewriter, x: Value, coding: Coding, hoists: int = _MOST_HOISTS
    ) -> Value:
        """The codes of `x`.

        Quantizing is monotonic, so it moves up past clamps and selections, toward a convolution
        that can fuse it.
        """
        coded = self._for_reals.get(x)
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
    """The low and the high bound, if the node only clamps its operand."""
    if not isinstance(function := function_of(node), Activation):
        return None
    name, parameters = function.name, function.parameters
    return parameters if name == "clip" and parameters[0] <= parameters[1] else _CLAMPS.get(name)


def _on_codes(op: Op, zero: int, *, is_real: bool = True) -> Op | None:
    """The operation on codes that equals `op`, if that only selects elements.

    `zero` is the code of 0. `is_real` says that `op` acts on real numbers, and not on bytes.
    """
    match op:
        case Reshape() | Transpose() | Slice() | Concat() | Resize(mode="nearest"):
            return op
        case Pool(counted=None) if not _may_see_only_padding(op.window):
            return op
        case Pad(fill=fill) if fill == 0 or not is_real:
            return replace(op, fill=fill + zero)
    return None


def _may_see_only_padding(window: Window) -> bool:
    """Whether a window can lie wholly in the padding, where its maximum would be no valid code."""
    axes = zip(window.kernel, window.dilation, window.before, window.after, strict=True)
    return any(pad >= (k if d == 1 else 1) for k, d, *pads in axes for pad in pads)


def _shift(x: Value, shift: int, dtype: DType) -> Op:
    """The operation that adds `shift` to the integers `x`, and converts them to `dtype`."""
    if (shift, dtype) == (0, x.dtype):
        return Reshape(x.shape)
    shifted = add(applied(cast(INT16), Operand(0)), float(shift))
    return Elementwise(applied(cast(dtype), shifted))
