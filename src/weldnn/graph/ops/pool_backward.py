"""The gradients of pooling. Each `window` and `counted` is that of the forward `Pool`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import INT32, UINT8, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.window import Window
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work
from weldnn.graph.ops.pool import Pool
from weldnn.kernels.common.pooling import typical_cells
from weldnn.kernels.pool.gradient import choosing_pool_step, pool_gradient_step
from weldnn.reference.gradients import average_pool_gradient, max_pool_choices, max_pool_gradient
from weldnn.reference.pool import max_pool
from weldnn.runtime import Step


@dataclass(frozen=True)
class MaxPoolWithChoices(BandOp):
    """A max pool for training. Outputs: the maxima, and the tap that each one came from."""

    window: Window

    label = "max pool"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        return [*Pool(self.window).shapes(x)] * 2

    def dtypes(self, x: DType) -> Sequence[DType]:
        return [*super().dtypes(x), UINT8 if self.window.taps <= 256 else INT32]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return max_pool(x, self.window), max_pool_choices(x, self.window)

    def band_window(self, node: Node) -> Window | None:
        return self.window

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        def steps(band: Band) -> list[Step]:
            x, (y, choices) = band.source(node.operands[0]), map(band.result, node.outputs)
            return [choosing_pool_step(x, y, choices, band.window or self.window, plan.target)]

        return Work(self.label, steps, math.prod(node.output.shape) * typical_cells(self.window))


@dataclass(frozen=True)
class PoolGradient(BandOp):
    """The gradient of a pool's input. Inputs: dy and, for a max pool, the taps that it chose."""

    window: Window
    counted: Window | None = None
    flows_backward = True

    @property
    def label(self) -> str:
        return "average pool gradient" if self.counted else "max pool gradient"

    def shapes(self, dy: Shape, choices: Shape | None = None) -> Sequence[Shape]:
        if len(dy) < 3 or dy[2:] != self.window.output:
            raise ArgumentError(f"dy must be images of size {self.window.output}, got shape {dy}")
        if choices != (expected := None if self.counted else dy):
            raise ArgumentError(f"choices must be {expected}, got {choices}")
        return [(*dy[:2], *self.window.size)]

    def dtypes(self, dy: DType, choices: DType | None = None) -> Sequence[DType]:
        return super().dtypes(dy)

    def evaluate(self, dy: Array, choices: Array | None = None) -> Sequence[Array]:
        if self.counted:
            return [average_pool_gradient(dy, self.window, self.counted)]
        assert choices is not None
        return [max_pool_gradient(dy, choices, self.window)]

    def band_window(self, node: Node) -> Window | None:
        return None if self.counted else self.window

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        def steps(band: Band) -> list[Step]:
            (dy, *choices), dx = map(band.source, node.operands), band.result(node.output)
            window = band.window or self.window
            return [pool_gradient_step(dy, self.counted or choices[0], dx, window, plan.target)]

        flops = math.prod(node.operands[0].shape) * typical_cells(self.window)
        return Work(self.label, steps, flops)
