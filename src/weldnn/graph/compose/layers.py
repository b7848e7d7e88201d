"""Matrix products, look-ups, softmax, and layers for images: (batch, channels, *spatial)."""

import math
from collections.abc import Sequence

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import ArgumentError, check_choice
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import Padding, PerAxis, make_window, whole_number
from weldnn.graph.compose.basics import Basics, axis_of
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.indexing.addressed import Addressing, Gather
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Reshape, Transpose
from weldnn.graph.ops.pool import make_pool
from weldnn.graph.ops.quantized.codes import DequantizeWeight, dequantizing
from weldnn.graph.ops.resample import MAX_RESAMPLED, Resize, Take
from weldnn.graph.ops.softmax import Softmax

MOST_SPATIAL_AXES = 3

LARGE_TABLE = 2**16
"""From so many elements on, a table is gathered from in the type that the model has it in."""


class Layers(Basics):
    """Layers of `Composer`. A padding is "same", "valid", or numbers as for `weldnn.conv`."""

    def dense(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """`x @ weight.T + bias`, over the last axis of `x`."""
        if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
            raise ArgumentError(
                f"weight must be (out, in), where in is the last axis of x; got {weight.shape} "
                f"for x of shape {x.shape}"
            )
        *lead, depth = x.shape
        rows = self.reshape(x, (math.prod(lead), depth))
        y = self.add(Conv(make_window((), 1)), rows, weight, bias)
        return self.reshape(y, (*lead, weight.shape[0]))

    def matmul(self, a: Value, b: Value) -> Value:
        """`a @ b`, by NumPy's rules."""
        if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
            raise ArgumentError(
                f"b must have as many rows as a has columns, got {a.shape} and {b.shape}"
            )
        if len(b.shape) == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, [1])), [-1])
        if len(b.shape) == 2 and 0 not in b.shape and self.is_constant(b):
            return self.dense(a, self.swap_axes(b))
        if len(a.shape) == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, [0]), b), [-2])
        return self.add(MatMul(), a, b)

    def is_constant(self, x: Value) -> bool:
        """Whether it is a constant, perhaps reshaped, transposed or dequantized."""
        while (node := self.graph.producer(x)) and isinstance(node.op, Reshape | Transpose):
            x = node.operands[0]
        return x.data is not None or bool(node and isinstance(node.op, DequantizeWeight))

    def gather(self, x: Value, indices: Value, axis: int = 0) -> Value:
        """`np.take`, as in an embedding. An index out of range raises, if need be in the run."""
        rank = len(x.shape)
        axis = axis_of(axis, rank)
        if indices.data is not None and indices.data.size <= MAX_RESAMPLED:
            size, picks = x.shape[axis], indices.data.ravel().tolist()
            shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
            if len(picks) == 1 and -size <= picks[0] < size:
                return self.reshape(self.select(x, axis, picks[0]), shape)
            if x.dtype == FLOAT32 and x.data is None:
                return self.reshape(self.add(Take(axis, tuple(picks)), x), shape)
        node = self.graph.producer(x) if indices.data is None else None
        is_quantized = node and isinstance(node.op, DequantizeWeight)
        if node and is_quantized and x.shape[axis] > 1 and math.prod(x.shape) >= LARGE_TABLE:
            parts = [self._gather_broadcast(v, indices, axis, rank) for v in node.operands]
            return self.formula(dequantizing(has_zero=True), *parts)
        walked = (*range(axis), *[None] * len(indices.shape), *range(axis + 1, rank))
        return self.add(Gather(Addressing((axis,), walked, axis)), x, self.unsqueeze(indices, [-1]))

    def _gather_broadcast(self, x: Value, indices: Value, axis: int, rank: int) -> Value:
        """Gather from an operand that broadcasts to a table of this rank."""
        shape = (1,) * (rank - len(x.shape)) + x.shape
        if shape[axis] > 1:
            return self.gather(self.reshape(x, shape), indices, axis)
        return self.reshape(x, (*shape[:axis], *(1 for _ in indices.shape), *shape[axis + 1 :]))

    def softmax(self, x: Value, axis: int = -1, log: bool = False) -> Value:
        return self.add(Softmax(axis_of(axis, len(x.shape)), log), x)

    def conv(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """Convolution. `weight` is (out, in / groups, *kernel)."""
        window = make_window(image_size(x), kernel_size(x, weight), stride, padding, dilation)
        return self.add(Conv(window, whole_number("groups", groups, least=1)), x, weight, bias)

    def conv_transpose(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        groups: int = 1,
    ) -> Value:
        """Transposed convolution. `weight` is (in, out / groups, *kernel)."""
        sizes = image_size(x), kernel_size(x, weight)
        window = make_transposed_window(*sizes, stride, padding, dilation, output_padding)
        op = ConvTranspose(window, whole_number("groups", groups, least=1))
        return self.add(op, x, weight, bias)

    def pool(
        self,
        x: Value,
        kernel: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        **options: bool,
    ) -> Value:
        """Max or average pooling, with `make_pool`'s options. The default stride is the kernel."""
        stride = kernel if stride is None else stride
        window = make_window(image_size(x), kernel, stride, padding, dilation, may_overhang=True)
        return self.add(make_pool(window, **options), x)

    def resize(
        self, x: Value, size: Sequence[int], mode: str, coordinates: str, factors: Sequence[float]
    ) -> Value:
        """Resize the spatial axes by one of `COORDINATES`. `factors` override the sizes' ratios."""
        scales = (1.0, 1.0, *factors) if factors else None
        return self.add(Resize((*x.shape[:2], *size), mode, coordinates, scales=scales), x)

    def depth_to_space(self, x: Value, block: int, mode: str = "DCR") -> Value:
        """Move channels into squares of pixels, in ONNX's modes. "CRD" is a pixel shuffle."""
        split = _block_axes(x, block, mode)
        batch, channels, height, width = x.shape
        if channels % block**2:
            raise ArgumentError(
                f"x must have a multiple of {block**2} channels, got shape {x.shape}"
            )
        shape = (batch, channels // block**2, height, block, width, block)
        blocks = self.reshape(x, (shape[axis] for axis in split))
        moved = self.transpose(blocks, map(split.index, range(6)))
        return self.reshape(moved, (*shape[:2], height * block, width * block))

    def space_to_depth(self, x: Value, block: int, mode: str = "DCR") -> Value:
        """The inverse of `depth_to_space`."""
        split = _block_axes(x, block, mode)
        batch, channels, height, width = x.shape
        if height % block or width % block:
            raise ArgumentError(
                f"x must have sizes that are multiples of {block}, got shape {x.shape}"
            )
        rows, columns = height // block, width // block
        moved = self.transpose(
            self.reshape(x, (batch, channels, rows, block, columns, block)), split
        )
        return self.reshape(moved, (batch, channels * block**2, rows, columns))


def image_size(x: Value) -> Shape:
    if not 1 <= len(x.shape) - 2 <= MOST_SPATIAL_AXES:
        raise ArgumentError(
            f"x must be (batch, channels, *spatial) with 1 to 3 spatial axes, got shape {x.shape}"
        )
    return x.shape[2:]


def kernel_size(x: Value, weight: Value) -> Shape:
    if len(weight.shape) != len(x.shape):
        raise ArgumentError(
            f"weight must have {len(x.shape)} axes, as x has, got shape {weight.shape}"
        )
    return weight.shape[2:]


def _block_axes(x: Value, block: int, mode: str) -> Shape:
    """The order of (batch, channel, row, row in block, column, ...) when blocks are channels."""
    whole_number("block", block, least=1)
    check_choice("mode", mode, ("DCR", "CRD"))
    if len(x.shape) != 4:
        raise ArgumentError(f"x must be (batch, channels, height, width), got shape {x.shape}")
    return (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
