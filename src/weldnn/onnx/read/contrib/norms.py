"""Layer norms, with the sums and the embeddings before them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from weldnn.core.errors import ModelError
from weldnn.onnx.read.contrib.writer import Writer, expands


@expands("LayerNormalization", domain="")
def layer_norm(w: Writer, x: str, scale: str, shift: str = "", **attributes: Any) -> list[str]:
    """ONNX Runtime writes it into files whose opset is too old to have it."""
    return w.several(3, "LayerNormalization", x, scale, shift, **attributes)


@expands("SimplifiedLayerNormalization", domain="")
def rms_norm(
    w: Writer, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[str]:
    """The second output is the inverse of the root mean square."""
    y = w("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    axes = w("Range", axis, 0 if axis < 0 else w.rank(x), 1)
    wide = w("Cast", x, to=stash_type)
    squares = w("ReduceMean", w("Mul", wide, wide), axes)
    return [y, w("Reciprocal", w("Sqrt", w("Add", squares, w.number(epsilon, wide))))]


@expands("SkipLayerNormalization")
def skip_layer_norm(
    w: Writer,
    x: str,
    skip: str,
    scale: str,
    shift: str = "",
    bias: str = "",
    *,
    epsilon: float = 1e-12,
) -> list[str]:
    """The norm, its mean, its inverse deviation, and the sum that it normalized."""
    total = w("Add", w.add(x, bias), skip)
    return [*layer_norm(w, total, scale, shift, epsilon=epsilon), total]


@expands("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    w: Writer, x: str, skip: str, scale: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    """Its outputs are those of `skip_layer_norm`, with a mean of zero."""
    total = w("Add", w.add(x, bias), skip)
    y, gain = rms_norm(w, total, scale, epsilon=epsilon)
    return [y, w("Expand", np.float32(0), w("Shape", gain)), gain, total]


@expands("EmbedLayerNormalization")
def embed_layer_norm(
    w: Writer,
    input_ids: str,
    segment_ids: str,
    words: str,
    positions: str,
    segments: str,
    scale: str,
    shift: str,
    mask: str = "",
    position_ids: str = "",
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[str]:
    rows = _look_up(w, (words, positions, segments), input_ids, position_ids, segment_ids)
    return _normalize_embeddings(w, rows, scale, shift, mask, epsilon)


@expands("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    w: Writer,
    input_ids: str,
    segment_ids: str,
    words: str,
    positions: str,
    segments: str,
    scale: str,
    shift: str,
    mask: str,
    *coding: str,
    epsilon: float = 1e-12,
) -> list[str]:
    """`coding` is the scales of the five tensors from `words` on, and then their zero points."""
    if len(coding) != 10:
        raise ModelError(f"it takes 18 inputs, got {8 + len(coding)}")
    codes = *_look_up(w, (words, positions, segments), input_ids, "", segment_ids), scale, shift
    *rows, scale, shift = (
        x and w("DequantizeLinear", x, *coding[i::5]) for i, x in enumerate(codes)
    )
    return _normalize_embeddings(w, rows, scale, shift, mask, epsilon)[:2]


def _look_up(w: Writer, tables: Sequence[str], *ids: str) -> list[str]:
    """Each token's row in the tables of words, positions and segments, by the ids for each."""
    words, positions, segments = ids
    positions = positions or w("Range", 0, w("Squeeze", w.size(words, 1)), 1)
    pairs = zip(tables, (words, positions, segments), strict=True)
    return [indices and w("Gather", table, indices) for table, indices in pairs]


def _normalize_embeddings(
    w: Writer, rows: list[str], scale: str, shift: str, mask: str, epsilon: float
) -> list[str]:
    """The norm of the sum, each sequence's count of tokens (0 without a mask), and the sum."""
    total = reduce(w.add, rows)
    if mask:
        ones = w("Cast", w("Equal", mask, np.int32(1)), to=TensorProto.INT32)
        lengths = w("ReduceSum", ones, [1], keepdims=0)
    else:
        lengths = w("Expand", np.int32(0), w.size(total, 0))
    return [w("LayerNormalization", total, scale, shift, epsilon=epsilon), lengths, total]
