"""Products and embeddings whose weights take a few bits each, with a scale for each block."""

import numpy as np
from onnx import TensorProto

from weldnn.core.errors import ModelError
from weldnn.core.integers import ceil_div
from weldnn.graph.compose import axis_of
from weldnn.onnx.read.contrib.writer import Writer, expands, require

_FP4 = [sign * n / 192 for sign in (1, -1) for n in (0, 1, 128, 192, 64, 96, 32, 48)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
"""The quantiles of Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs" (2023)."""
_WIDTHS = 2, 4, 8
_WIDENED: dict[int, int] = {
    TensorProto.INT4: TensorProto.INT8,
    TensorProto.UINT4: TensorProto.UINT8,
    TensorProto.UINT8: TensorProto.UINT8,
}


@expands("MatMulNBits")
def matmul_n_bits(
    w: Writer,
    a: str,
    b: str,
    scale: str,
    zero: str = "",
    block_of_row: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> list[str]:
    """A float product, which meets every `accuracy_level`. Weights are dequantized once."""
    require("weight_prepacked", weight_prepacked, 0)
    require("bits", bits, *_WIDTHS)
    _check_sizes(K=K, N=N, block_size=block_size)
    blocks = ceil_div(K, block_size)
    codes = w("Reshape", _unpacked(w, b, bits), [N, blocks * block_size])
    scale = w("Reshape", scale, [N, blocks])
    is_fractional = bool(zero) and w.declared(zero).element_type != TensorProto.UINT8
    if is_fractional:
        zero = w("Reshape", zero, [N, blocks])
    elif zero:
        zero = w("Slice", _unpacked(w, w("Reshape", zero, [N, -1]), bits), [0], [blocks], [1])
    else:
        zero = w("Expand", _middle_code(bits), [N, blocks])
    if is_fractional or block_of_row or K % block_size:
        picks = w("Slice", block_of_row or w("Div", w("Range", 0, K, 1), block_size), [0], [K])
        scale, zero = (w("Gather", x, picks, axis=1) for x in (scale, w("CastLike", zero, scale)))
        codes = w("CastLike", w("Slice", codes, [0], [K], [1]), scale)
        weight = w("Mul", w("Sub", codes, zero), scale)
    else:  # the usual form, which stays bytes until it is planned, and so loads in less memory
        coding = (w("Reshape", x, [-1]) for x in (scale, zero))
        weight = w("DequantizeLinear", w("Reshape", codes, [-1, block_size]), *coding, axis=0)
        weight = w("Reshape", weight, [N, K])
    return [w.add(w("MatMul", a, w("Transpose", weight)), bias)]


@expands("MatMulBnb4")
def matmul_bits_and_bytes(
    w: Writer,
    a: str,
    b: str,
    scale: str,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> list[str]:
    """Each byte picks two numbers from a table, by its high half first. Blocks run across rows."""
    require("transB", transB, 1)
    require("quant_type", quant_type, 0, 1)
    _check_sizes(K=K, N=N, block_size=block_size)
    pairs = np.take(_NF4 if quant_type else _FP4, np.stack(np.divmod(np.arange(256), 16), 1))
    picks = w("Cast", w("Reshape", b, [ceil_div(N * K, 2)]), to=TensorProto.INT32)
    picks = w("Pad", picks, [0, -(N * K) % block_size // 2])
    units = w("Reshape", w("Gather", w.number(pairs, scale), picks), [-1, block_size])
    blocks = w("Mul", units, w("Reshape", scale, [ceil_div(N * K, block_size), 1]))
    weight = w("Reshape", w("Slice", w("Reshape", blocks, [-1]), [0], [N * K]), [N, K])
    return [w("MatMul", a, w("Transpose", weight))]


@expands("GatherBlockQuantized")
def gather_block_quantized(
    w: Writer,
    table: str,
    indices: str,
    scale: str,
    zero: str = "",
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> list[str]:
    """Only the rows that are picked get dequantized. An index out of range gives zeros."""
    require("bits", bits, *_WIDTHS)
    _check_sizes(block_size=block_size)
    element_type, rank = w.declared(table)
    if element_type not in _WIDENED:
        raise ModelError(f"weldnn does not support its {TensorProto.DataType.Name(element_type)}")
    axis, block_axis = axis_of(gather_axis, rank), axis_of(quantize_axis, rank)
    is_packed = element_type == TensorProto.UINT8
    if is_packed and not axis < block_axis == rank - 1:
        raise ModelError("bytes must be quantized along their last axis, and not gathered along it")
    table, zero = (x and w("Cast", x, to=_WIDENED[element_type]) for x in (table, zero))
    flat, count = w("Cast", w("Reshape", indices, [-1]), to=TensorProto.INT64), w.size(table, axis)
    is_inside = w("And", w("Less", flat, count), w("GreaterOrEqual", flat, w("Neg", count)))
    picks = w("Where", is_inside, flat, 0)

    def picked(x: str) -> str:
        return x and w("Gather", x, picks, axis=axis)

    def real(codes: str, scale: str, zero: str) -> str:
        if is_packed:
            codes = _unpacked(w, codes, bits)
            zero = zero and w("Slice", _unpacked(w, zero, bits), [0], w.size(scale, -1), [-1])
            zero = zero or w("Expand", _middle_code(bits), w("Shape", scale))
        return w("DequantizeLinear", codes, scale, zero, axis=block_axis, block_size=block_size)

    parts = table, scale, zero
    y = picked(real(*parts)) if axis == block_axis else real(*map(picked, parts))
    is_inside = w("Reshape", is_inside, [-1, *[1] * (rank - 1 - axis)])
    sizes = w("Shape", y, end=axis), w("Shape", indices), w("Shape", y, start=axis + 1)
    y = w("Where", is_inside, y, w.number(0, scale))
    return [w("Reshape", y, w("Concat", *sizes, axis=0), allowzero=1)]


def _unpacked(w: Writer, packed: str, bits: int) -> str:
    """A byte for each code along the last axis. The lowest bits of a packed byte come first."""
    if bits == 8:
        return packed
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    shifted = w("BitShift", w("Unsqueeze", packed, [-1]), shifts, direction="RIGHT")
    shape = w("Concat", w("Shape", packed, end=-1), w("Mul", w.size(packed, -1), 8 // bits), axis=0)
    return w("Reshape", w("BitwiseAnd", shifted, np.uint8(2**bits - 1)), shape, allowzero=1)


def _middle_code(bits: int) -> np.uint8:
    """The default zero point."""
    return np.uint8(1 << bits - 1)


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ModelError(f"{name} must be at least 1, got {size}")
