"""The base of the operations of all norms: each sweeps its images once."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import Span
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work
from weldnn.kernels.norm.sweep import Sweep, outgrows_cache
from weldnn.reference.norm import standardized_pixels
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import Storage

_ROW_ITEM = 1024  # elements: few, since one short sequence has to serve all threads


class SweepPart(NamedTuple):
    """The pixels that one step sweeps: a band of each image, or all of it, channels-last."""

    sweep: Sweep
    images: Mapping[Value, Region]
    sums: Span
    """Which of the partial sums this step writes."""
    streams: bool
    """Whether its result is to bypass the caches."""


class SweepSteps(NamedTuple):
    """An operation's steps: those that prepare, one for each `SweepPart`, and those that finish."""

    before: list[Step]
    step: Callable[[SweepPart], Step]
    after: list[Step]


@dataclass(frozen=True, kw_only=True)
class SweepOp(BandOp):
    """An operation on images of one shape, their masks, and per-channel vectors."""

    group_size: int = 0
    """The channels of one image that share statistics, or 0 for batch norm.

    Unless it is 0, the vectors have an entry for each channel of each image.
    """
    by_pixel: bool = False
    """Whether it is a layer norm, in which the channels of each pixel share statistics.

    Those are then an image, of means and inverse deviations. It takes the place of the vector of
    means, and the variance is None.
    """
    sums_pixels: ClassVar[bool] = False

    def vector_shape(self, x: Shape) -> Shape:
        return (x[0] * x[1],) if self.group_size else x[1:2]

    def check_shapes(
        self, x: Shape, *, vectors: Sequence[Shape | None] = (), images: Sequence[Shape | None] = ()
    ) -> None:
        if len(x) < 2:
            raise ArgumentError(f"x must have a batch and a channel axis, got shape {x}")
        for shapes, expected in (vectors, self.vector_shape(x)), (images, x):
            if wrong := [shape for shape in shapes if shape not in (None, expected)]:
                raise ArgumentError(f"beside x of shape {x}, expected {expected}, got {wrong[0]}")

    def as_batch(self, x: Array) -> Array:
        """For definitions: `x` with a channel for each entry of the vectors."""
        return x.reshape(1, -1, *x.shape[2:]) if self.group_size else x

    def as_batch_norm(
        self, x: Array, mean: Array, variance: Array, epsilon: float
    ) -> tuple[Array, Array, Array, float]:
        """For definitions: these operands as those of a batch norm that has the same result."""
        if self.by_pixel:
            return standardized_pixels(x, mean), np.zeros(1), np.ones(1), 0.0
        return self.as_batch(x), mean, variance, epsilon

    @abstractmethod
    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        """Its steps. `whole` covers all pixels, and `parts` is the number of partial sums."""

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        batch, channels, *size = node.operands[0].shape
        sharing = 1 if self.group_size else batch  # the images that share statistics
        whole = Sweep.over_pixels(sharing * math.prod(size), channels, plan.target)
        whole = whole.by_image(batch) if self.group_size else whole
        takes_rows = self.by_pixel and not self.sums_pixels
        whole = whole.with_whole_rows(_ROW_ITEM // channels + 1) if takes_rows else whole
        parts = sharing * banding.bands if banding else whole.parts
        before, step, after = self.sweep(plan, node, whole, parts)

        def steps(band: Band) -> list[Step]:
            results = {value: band.result(value) for value in images_among(node.outputs)}
            images = {value: band.source(value) for value in images_among(node.operands)} | results
            if not banding:
                streams = any(bypasses_cache(plan, region) for region in results.values())
                return [step(SweepPart(whole, images, Span(0, parts), streams))]
            pixels = math.prod(images[node.operands[0]].shape[1:-1])
            sweep = Sweep.over_images(batch, pixels, channels, plan.target)
            sweep = sweep.by_image(batch) if self.group_size else sweep
            sweep = sweep.with_whole_rows() if takes_rows else sweep
            own = Span(band.number * sharing, sharing)
            return [step(SweepPart(sweep, images, own, not band.streamed.isdisjoint(results)))]

        return Work(self.label, steps, before=before, after=after)


def bypasses_cache(plan: Lowering, result: Region) -> bool:
    """Whether to write `result` with streaming stores, which spare reading it in first.

    They need an alignment that only the arena is known to have.
    """
    is_large = outgrows_cache(result.nbytes, plan.target)
    return (
        is_large
        and result.dtype in (FLOAT32, BFLOAT16)
        and result.buffer.storage is Storage.TEMPORARY
    )


def images_among(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if len(value.shape) > 1]


def read_vectors(plan: Lowering, values: Sequence[Value | None]) -> list[Any]:
    return [value and plan.read_as(value, [0]) for value in values]
