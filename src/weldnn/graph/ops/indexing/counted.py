"""Operations whose result has a length that depends on the data.

The first output is padded to the longest possible result, and the second is the true length.
Kernels leave the padding unwritten.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import BOOL, INT64, DType
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.sizes.symbolic import at_most
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.indexing.running import nonzero_steps
from weldnn.kernels.indexing.suppression import suppression_steps
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, constant
from weldnn.runtime.regions import viewed


def _cleared(plan: Lowering, region: Region) -> list[Step]:
    return reorder_steps(constant(np.zeros((), np.int64)), region, plan.target)


@dataclass(frozen=True)
class NonZero(KernelOp):
    """A column of coordinates for each true element, in row-major order."""

    clears: bool = False
    """Whether to fill the padding with zeros, so that the whole output can serve as indices."""

    def shapes(self, mask: Shape) -> Sequence[Shape]:
        return [(len(mask), math.prod(mask)), (1,)]

    def dtypes(self, mask: DType) -> Sequence[DType]:
        if mask != BOOL:
            raise ArgumentTypeError(f"a condition must be bool, got {mask}")
        return [INT64]

    def evaluate(self, mask: Array) -> Sequence[Array]:
        found = np.argwhere(mask).T
        return [np.pad(found, [(0, 0), (0, mask.size - found.shape[1])]), np.array(found.shape[1:])]

    def lower(self, plan: Lowering, node: Node) -> None:
        (mask,), (padded, count) = node.operands, node.outputs
        dst, length = plan.write(padded, (0, 1)), plan.write(count, (0,))
        if 0 in mask.shape:
            steps = _cleared(plan, length)
        else:
            src = plan.read_as(mask, range(len(mask.shape)), dense=True)
            steps = _cleared(plan, dst) if self.clears else []
            steps += nonzero_steps(viewed(src, src.size), mask.shape, dst, length)
        plan.emit(node, self.label, steps)


@dataclass(frozen=True)
class NonMaxSuppression(KernelOp):
    """Gives a row of (image, class, box index) for each box that is kept.

    Of equal scores the earlier comes first. Inputs: boxes, scores.
    """

    most: int
    """The most boxes to keep for each class of each image."""
    most_overlap: float
    least_score: float | None = None
    """A score must be above this."""
    centred: bool = False
    """Whether a box is a centre and a size, instead of two opposite corners."""

    label = "non-max suppression"

    def shapes(self, boxes: Shape, scores: Shape) -> Sequence[Shape]:
        if len(scores) != 3 or boxes != (scores[0], scores[2], 4):
            raise ArgumentError(
                "boxes must be (batch, n, 4) and scores (batch, classes, n), "
                f"got {boxes} and {scores}"
            )
        if not 0 <= self.most_overlap <= 1 or math.isnan(self.least_score or 0):
            raise ArgumentError(
                "iou_threshold must be from 0 to 1 and score_threshold a number, "
                f"got {self.most_overlap} and {self.least_score}"
            )
        return [(scores[0] * scores[1] * at_most(self.most, scores[2]), 3), (1,)]

    def dtypes(self, boxes: DType, scores: DType) -> Sequence[DType]:
        super().dtypes(boxes, scores)
        return [INT64]

    def evaluate(self, boxes: Array, scores: Array) -> Sequence[Array]:
        """Computed in float32, as the kernel is, since rounding decides at the thresholds."""
        padded = np.zeros(self.shapes(boxes.shape, scores.shape)[0], np.int64)
        boxes, scores = boxes.astype(np.float32), scores.astype(np.float32)
        with np.errstate(all="ignore"):
            rows = [
                (image, kind, box)
                for image, kind in np.ndindex(scores.shape[:2])
                for box in self._kept(boxes[image], scores[image, kind])
            ]
        padded[: len(rows)] = np.reshape(rows, (-1, 3))
        return [padded, np.array([len(rows)])]

    def _kept(self, boxes: Array, scores: Array) -> Iterator[int]:
        a, b = boxes[:, :2], boxes[:, 2:]
        low, high = (a - b / 2, a + b / 2) if self.centred else (np.minimum(a, b), np.maximum(a, b))
        areas, left = (high - low).prod(1), np.argsort(-scores, kind="stable")
        if self.least_score is not None:
            left = left[scores[left] > self.least_score]
        for _ in range(self.most):
            if not left.size:
                return
            best, left = left[0], left[1:]
            yield best
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = sides.clip(0).prod(1)
            left = left[~(shared / (areas[left] + areas[best] - shared) > self.most_overlap)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (boxes, scores), (padded, count) = node.operands, node.outputs
        dst, length = plan.write(padded, (0, 1)), plan.write(count, (0,))
        if 0 in padded.shape:
            steps = _cleared(plan, length)
        else:
            inputs = plan.read(boxes), plan.read_as(scores, (0, 1, 2))
            thresholds = self.most_overlap, self.least_score
            steps = suppression_steps(
                *inputs, dst, length, thresholds, plan.target, centred=self.centred
            )
        plan.emit(node, self.label, steps)
