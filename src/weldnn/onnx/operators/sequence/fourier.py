"""DFT and STFT, as dense layers with a constant basis."""

import math

from weldnn.core.errors import ModelError
from weldnn.graph.compose import axis_of
from weldnn.graph.ir import Value
from weldnn.graph.ops.movement import Transpose
from weldnn.graph.ops.sequence.fourier import FourierBasis, Frames
from weldnn.onnx.operators.registry import Declined, Ints, Scope, one_number, translates

_FIRST_OPSET_WITH_LAST_SIGNAL_AXIS = 20
_LARGEST_BASIS = 2**25  # elements: those of 4,096 real samples


@translates("DFT")
def dft(
    g: Scope,
    x: Value,
    dft_length: Ints = None,
    axis: Ints | int = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    rank, default = len(x.shape), 1 if g.opset < _FIRST_OPSET_WITH_LAST_SIGNAL_AXIS else -2
    along = axis_of(axis if isinstance(axis, int) else one_number("axis", axis, default), rank)
    if along == rank - 1:
        raise ModelError("axis must not be the last, which holds the parts of complex numbers")
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    last = Transpose((*(a for a in range(rank - 1) if a != along), along, rank - 1))
    length = one_number("dft_length", dft_length, natural)
    if dft_length is None and length == 0:
        parts = 1 if inverse and onesided else 2
        return g.full((*x.shape[:along], 0, *x.shape[along + 1 : -1], parts), 0)
    return g.add(last.inverse, _transform(g, g.add(last, x), length, bool(inverse), bool(onesided)))


@translates("STFT")
def stft(
    g: Scope,
    signal: Value,
    frame_step: Ints,
    window: Value | None = None,
    frame_length: Ints = None,
    *,
    onesided: int = 1,
) -> Value:
    """Exporters leave out the last axis of a real signal, and ONNX Runtime lets them."""
    if len(signal.shape) not in {2, 3}:
        raise ModelError(f"signal must be (batch, samples, 1 or 2), got shape {signal.shape}")
    signal = g.reshape(signal, (*signal.shape, 1)[:3])
    natural = math.prod(window.shape) if window else signal.shape[1]
    length = one_number("frame_length", frame_length, natural)
    frames = g.add(Frames(length, one_number("frame_step", frame_step, 0)), signal)
    if window:
        if window.shape != (length,):
            raise ModelError(f"window must have shape {(length,)}, got {window.shape}")
        frames = g.apply("multiply", frames, g.reshape(window, (length, 1)))
    return _transform(g, frames, length, is_inverse=False, is_onesided=bool(onesided))


def _transform(g: Scope, x: Value, length: int, is_inverse: bool, is_onesided: bool) -> Value:
    """The transform of (..., sample, real and imaginary part). Missing samples count as zeros."""
    lead = x.shape[:-2]
    length, samples, parts = map(int, (length, *x.shape[-2:]))  # the basis is made when planning
    allowed = [2 if is_inverse else 1] if is_onesided else [1, 2]
    if parts not in allowed:
        raise ModelError(
            f"its last axis must have size {' or '.join(map(str, allowed))}, got {parts}"
        )
    if length < 1:
        raise ModelError(f"the transform's length must be positive, got {length}")
    bins = length // 2 + 1 if is_onesided else length
    used = min(samples, bins if is_inverse else length)
    outputs = (length, 1 if is_onesided else 2) if is_inverse else (bins, 2)
    if math.prod(outputs) * max(used, 1) * parts > _LARGEST_BASIS:
        raise Declined(f"no kernel for a transform of length {length:,}")
    rows = g.reshape(g.narrow(x, -2, 0, used), (*lead, used * parts))
    basis = g.add(FourierBasis(length, outputs, (used, parts), is_inverse))
    return g.reshape(g.dense(rows, basis), (*lead, *outputs))
