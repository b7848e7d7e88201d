"""Arithmetic in the forms that have no kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT64
from weldnn.core.errors import ModelError
from weldnn.core.window import make_window
from weldnn.graph.compose import axis_of
from weldnn.graph.ops.softmax import Softmax
from weldnn.onnx.fallback.stand_ins import widened
from weldnn.onnx.read.tensors import element_type
from weldnn.onnx.size_guard import guard_size

Modifier = Callable[[Array], Sequence[Array]]


def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    return np.full(shape, np.float32(0) if value is None else value.reshape(()))


def matmul(a: Array, b: Array) -> Array:
    """Integers stay exact, and wrap."""
    guard_size(
        [*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]]
    )
    return np.asarray(widened(a) @ widened(b))


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Array:
    def times(x: Array, factor: float) -> Array:
        """Multiply by a factor. Integers stay exact if it is a whole number."""
        is_whole = x.dtype.kind in "iu" and factor.is_integer()
        return x * np.array(int(factor)).astype(x.dtype) if is_whole else x * factor

    if b.ndim != 2:
        raise ModelError(f"B must be a matrix, got shape {b.shape}")
    y = times(matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    return y + times(np.broadcast_to(widened(c), y.shape), beta) if c is not None and beta else y


def columns_to_image(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    size, rank = image_shape.tolist(), image_shape.size
    padding = [*zip(pads[:rank], pads[rank:], strict=True)] or 0
    window = make_window(size, block_shape.tolist(), strides or 1, padding, dilations or 1)
    if x.ndim != 3 or x.shape[1] % window.taps or x.shape[2] != math.prod(window.output):
        raise ModelError(f"shape {x.shape} does not hold {window.output} blocks of {window.kernel}")
    if x.dtype == object:
        raise ModelError("strings cannot be added up")
    lead = len(x), x.shape[1] // window.taps
    guard_size(shape := (*lead, *np.sum([size, window.before, window.after], 0)))
    blocks = widened(x).reshape(*lead, *window.kernel, *window.output)
    y = np.zeros(shape, blocks.dtype)
    for tap in np.ndindex(*window.kernel):
        axes = zip(tap, window.dilation, window.stride, window.output, strict=True)
        y[:, :, *(slice(t * d, t * d + n * s, s) for t, d, s, n in axes)] += blocks[:, :, *tap]
    return y[:, :, *(slice(b, b + n) for b, n in zip(window.before, size, strict=True))]


def mean_variance_norm(x: Array, *, axes: list[int], epsilon: float = 1e-9) -> Array:
    x, over = x.astype(FLOAT64), tuple(axes) or None
    if not x.size:
        return x
    return np.asarray((x - x.mean(over, keepdims=True)) / (x.std(over, keepdims=True) + epsilon))


class Dropout:
    """Each run draws a new mask. With a seed, the first is the one that onnx's tests expect."""

    def __init__(self, *, ratio: float = 0.5, seed: int | None = None) -> None:
        self._random = None if seed is None else np.random.RandomState(seed % 2**32)

    def __call__(
        self, x: Array, ratio: Array | None = None, training_mode: Array | None = None
    ) -> tuple[Array, Array]:
        if training_mode is None or not training_mode.item():
            return x, np.ones(x.shape, bool)
        if not 0 <= (dropped := 0.5 if ratio is None else float(ratio.item())) < 1:
            raise ModelError(f"ratio must be from 0 up to 1, got {dropped}")
        mask = np.asarray((self._random or np.random.default_rng()).random(x.shape) >= dropped)
        return widened(x) * mask / (1 - dropped), mask


def dft(
    x: Array,
    dft_length: Array | None = None,
    given_axis: Array | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: int = -2,
) -> Array:
    """The axis is an attribute before opset 20, and an input from then on."""
    along = axis_of(axis if given_axis is None else given_axis.item(), x.ndim)
    if along == x.ndim - 1:
        raise ModelError("axis must not be the last, which holds the parts of complex numbers")
    allowed = [2 if inverse else 1] if onesided else [1, 2]
    if x.shape[-1] not in allowed:
        sizes = " or ".join(map(str, allowed))
        raise ModelError(f"its last axis must have size {sizes}, got {x.shape[-1]}")
    length = None if dft_length is None else dft_length.item()
    guard_size([*x.shape[:along], length or x.shape[along], *x.shape[along + 1 :]])
    signal = np.ascontiguousarray(x, FLOAT64).view(np.complex128 if x.shape[-1] == 2 else FLOAT64)
    transforms: Any = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))
    y = transforms[bool(inverse)][bool(onesided)](signal, length, along)
    return np.ascontiguousarray(y).view(FLOAT64)


def stft(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    if signal.ndim not in {2, 3}:
        raise ModelError(f"signal must be (batch, samples, 1 or 2), got shape {signal.shape}")
    natural = signal.shape[1] if window is None else window.size
    length, step = natural if frame_length is None else frame_length.item(), frame_step.item()
    if step < 1:
        raise ModelError(f"frame_step must be positive, got {step}")
    frames = sliding_window_view(np.atleast_3d(signal), length, 1)[:, ::step].swapaxes(2, 3)
    guard_size(frames.shape)
    if window is not None:
        frames = frames.astype(FLOAT64) * window.astype(FLOAT64).reshape(length, 1)
    return dft(frames, inverse=0, onesided=onesided)


def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Modifier | None = None,
    scale: float | None = None,
    score_mod: Modifier | None = None,
    softmax_precision: int | None = None,
) -> Array:
    """FlexAttention. `score_mod` and `prob_mod` are subgraphs, run in `softmax_precision`."""
    if not (q.ndim == k.ndim == v.ndim == 4) or q.shape[1] % max(k.shape[1], 1):
        raise ModelError(f"Q {q.shape}, K {k.shape} and V {v.shape} differ in axes or heads")
    dtype = element_type(softmax_precision) if softmax_precision else widened(q).dtype
    keys, values = (x.astype(FLOAT64).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))

    def modified(x: Array, modifier: Modifier | None) -> Array:
        return modifier(x.astype(dtype))[0].astype(FLOAT64) if modifier else x

    scores = matmul(q, keys.mT) * (q.shape[3] ** -0.5 if scale is None else scale)
    (weights,) = Softmax(3).evaluate(modified(scores, score_mod))
    return matmul(modified(weights, prob_mod), values)
