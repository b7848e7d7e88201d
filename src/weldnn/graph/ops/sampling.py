"""Reading images at positions that come from the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import INT64, DType
from weldnn.core.errors import ArgumentError, ArgumentTypeError, check_choice
from weldnn.core.sampling import BoxPooling, Interpolation
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import check_fillable
from weldnn.kernels.sampling.boxes import pool_boxes_step
from weldnn.kernels.sampling.points import sample_step
from weldnn.reference.sampling import pool_boxes, sample

_BAD_IMAGE = "a box must name an image of the batch, got"


@dataclass(frozen=True)
class Sample(KernelOp):
    """Interpolates images at given points. The result is (batch, channels, points).

    Inputs: an image, its points as (batch, points, spatial axes), and optionally a gain for each.
    """

    how: Interpolation

    @property
    def label(self) -> str:
        return f"sample {self.how.mode}"

    def shapes(self, x: Shape, points: Shape, gain: Shape | None = None) -> Sequence[Shape]:
        check_choice("mode", self.how.mode, ("nearest", "linear", "cubic"))
        check_choice("padding", self.how.padding, ("zeros", "border", "reflection"))
        if len(x) < 3 or len(points) != 3 or (points[0], points[2]) != (x[0], len(x) - 2):
            raise ArgumentError(f"points must be (batch, n, spatial axes) of {x}, got {points}")
        if gain is not None and gain != points[:2]:
            raise ArgumentError(f"gain must have shape {points[:2]}, got {gain}")
        return [check_fillable(x, (*x[:2], points[1]))]

    def evaluate(self, x: Array, points: Array, gain: Array | None = None) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            return [sample(x, points, self.how) * (1 if gain is None else gain[:, None])]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x, points, *gain), y = node.operands, node.output
        if by_channels := 2 * x.shape[1] >= plan.target.lanes:
            src, dst = plan.read_image(x), plan.write_image(y)
        else:
            src, dst = plan.read(x).move_axis(1, -1), plan.write(y, range(3)).move_axis(1, -1)
        lists = [plan.read(points).move_axis(-1, 0)[axis] for axis in range(src.rank - 2)]
        lists += map(plan.read, gain)
        step = sample_step(src, lists, dst, self.how, by_channels=by_channels)
        plan.emit(node, self.label, [step], flops=dst.size)


@dataclass(frozen=True)
class PoolBoxes(KernelOp):
    """ROI pooling, to (boxes, channels, *bins). Inputs: images, boxes, and each box's image."""

    bins: Shape
    how: BoxPooling

    label = "pool boxes"

    def shapes(self, x: Shape, boxes: Shape, images: Shape) -> Sequence[Shape]:
        if len(x) != 4 or len(images) != 1 or boxes != (*images, 4):
            raise ArgumentError(
                "the inputs must be (batch, channels, height, width), (boxes, 4) and (boxes,), "
                f"got {x}, {boxes} and {images}"
            )
        if min(self.bins) < 1 or self.how.samples < 0:
            raise ArgumentError(
                f"bins count from 1 and samples from 0, got {self.bins} and {self.how.samples}"
            )
        return [check_fillable(x, (*images, x[1], *self.bins))]

    def dtypes(self, x: DType, boxes: DType, images: DType) -> Sequence[DType]:
        if images != INT64:
            raise ArgumentTypeError(f"the boxes' images must be int64, got {images}")
        return super().dtypes(x, boxes)

    def evaluate(self, x: Array, boxes: Array, images: Array) -> Sequence[Array]:
        if (outside := images[(images < 0) | (images >= len(x))]).size:
            raise ArgumentError(f"{_BAD_IMAGE} {outside[0]}")
        with np.errstate(all="ignore"):
            return [pool_boxes(x, boxes, images, self.bins, self.how)]

    def lower(self, plan: Lowering, node: Node) -> None:
        x, boxes, images = node.operands
        src, dst = plan.read_image(x), plan.write_image(node.output)
        fault = plan.fault(f"node {node.name!r}: {_BAD_IMAGE}")
        step = pool_boxes_step(src, plan.read(boxes), plan.read(images), dst, fault, self.how)
        plan.emit(node, self.label, [step], flops=dst.size)
