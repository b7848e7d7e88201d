"""The base of batch norm's operations, each of which is one sweep over its images."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import Span
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work
from weldnn.kernels.norm.sweep import Sweep, outgrows_cache
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import Storage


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


class SweepOp(BandOp):
    """An operation on images of one shape, their masks, and per-channel vectors."""

    @abstractmethod
    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        """Its steps. `whole` covers all pixels, and `parts` is the number of partial sums."""

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        batch, channels, *size = node.operands[0].shape
        whole = Sweep.over_pixels(batch * math.prod(size), channels, plan.target)
        parts = batch * banding.bands if banding else whole.parts
        before, step, after = self.sweep(plan, node, whole, parts)

        def steps(band: Band) -> list[Step]:
            results = {value: band.result(value) for value in images_among(node.outputs)}
            images = {value: band.source(value) for value in images_among(node.operands)} | results
            if not banding:
                streams = any(bypasses_cache(plan, region) for region in results.values())
                return [step(SweepPart(whole, images, Span(0, parts), streams))]
            pixels = math.prod(images[node.operands[0]].shape[1:-1])
            sweep = Sweep.over_images(batch, pixels, channels, plan.target)
            own = Span(band.number * batch, batch)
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


def check_shapes(
    x: Shape, *, vectors: Sequence[Shape | None] = (), images: Sequence[Shape | None] = ()
) -> None:
    if len(x) < 2:
        raise ArgumentError(f"x must have a batch and a channel axis, got shape {x}")
    for shapes, expected in (vectors, x[1:2]), (images, x):
        if wrong := [shape for shape in shapes if shape not in (None, expected)]:
            raise ArgumentError(f"beside x of shape {x}, expected {expected}, got {wrong[0]}")
