"""The multiply-accumulate instructions that a microkernel can use."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weldnn.core.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from weldnn.core.target import Target
from weldnn.jit import Type, Value
from weldnn.jit.dots import dot_product


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each lane of a vector the products of a few pairs."""

    name: str
    inputs: DType
    weights: DType
    sums: DType
    terms: int = 1
    """The products that are added to each lane."""
    rate: float = 1.0
    """Its throughput, relative to an FMA's."""
    feature: str = ""
    """The processor feature that it needs."""
    widened: DType | None = None
    """The type to which narrower operands are converted first."""
    temporaries: int = 0
    """The registers that it needs beside its operands."""

    @property
    def suffix(self) -> str:
        """Its part in a schedule's name."""
        return "" if self is FMA else f", {self.name}"

    def emit(self, x: Value, w: Value, sums: Value) -> Value:
        """Return `sums` plus the products. The `terms` operands of each lane are adjacent."""
        if self.widened is not None:
            x, w = (operand.to(Type.of(self.widened)) for operand in (x, w))
        return dot_product(x, w, sums, feature=self.feature)


def _int16_dots(
    name: str, feature: str, terms: int, rate: float, temporaries: int
) -> Iterator[Dot]:
    """An int16 instruction for each pair of operand types. Widening bytes lowers its rate."""
    for inputs, input_share in (INT16, 1), (UINT8, 0.8), (INT8, 0.8):
        for weights, weight_share in (INT16, 1), (INT8, 0.92):
            slowed = rate * input_share * weight_share
            yield Dot(name, inputs, weights, INT32, terms, slowed, feature, INT16, temporaries)


_VNNI = "avx512vnni", "avxvnni"
FMA = Dot("fma", FLOAT32, FLOAT32, FLOAT32)
WIDENING_FMA = Dot("float16 weights", FLOAT32, FLOAT16, FLOAT32, widened=FLOAT32)
"""It gives the sums of `FMA`, from weights that float16 holds exactly."""
DOTS = [
    FMA,
    Dot("vdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, feature="avx512bf16"),
    Dot("bfdot", BFLOAT16, BFLOAT16, FLOAT32, 2, feature="bf16"),
    *(Dot("vpdpbusd", UINT8, INT8, INT32, 4, feature=feature) for feature in _VNNI),
    Dot("sdot", INT8, INT8, INT32, 4, feature="dotprod"),
    *(dot for feature in _VNNI for dot in _int16_dots("vpdpwssd", feature, 2, 1.0, 0)),
    *_int16_dots("smlal", "neon", 1, 1.0, 0),
    # pmaddubsw takes bytes directly, but saturates.
    *_int16_dots("pmaddwd", "sse2", 2, 0.77, 1),
]
"""The instructions on vectors, quickest first."""
MATRIX_DOTS = [
    Dot("tdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, feature="amx-bf16"),
    Dot("tdpbusd", UINT8, INT8, INT32, 4, feature="amx-int8"),
]
"""AMX's instructions, each of which does the work of 256 on vectors. See `kernels/amx/`."""


def offered_dots(target: Target) -> list[Dot]:
    dots = [dot for dot in DOTS if not dot.feature or target.offers(dot.feature)]
    return [dot for dot in dots if dot.inputs != BFLOAT16 or target.costs.has_quick_bfloat16]


def fitting_dots(inputs: DType, weights: DType, target: Target) -> list[Dot]:
    """The quickest instruction for these inputs, once for each type that can hold the weights."""
    dots = [
        d for d in offered_dots(target) if d.inputs == inputs and np.can_cast(weights, d.weights)
    ]
    return [dot for dot in dots if (dot.name, dot.feature) == (dots[0].name, dots[0].feature)]


def matrix_dot(inputs: DType, weights: DType, target: Target) -> Dot | None:
    offered = (dot for dot in MATRIX_DOTS if target.offers(dot.feature))
    return next((dot for dot in offered if (dot.inputs, dot.weights) == (inputs, weights)), None)


def storage_type(target: Target) -> DType:
    """The type in which quantized activations are multiplied most quickly."""
    return next(dot.inputs for dot in offered_dots(target) if dot.sums == INT32)
