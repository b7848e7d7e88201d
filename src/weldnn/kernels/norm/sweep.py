"""Cuts a normalization into work items.

Tensors are regions with their axes in memory order. Vectors are dense, with one entry per channel.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.sizes.symbolic import at_least, at_most, common_factor, known, typical
from weldnn.core.target import LINE_FLOATS, Target
from weldnn.kernels.norm.mask import Mask
from weldnn.kernels.norm.totals import SLOTS
from weldnn.kernels.norm.walk import DEPTH, ItemShape, SweepKind
from weldnn.runtime import Region, Step, fuse, temporary

# These decide the order of additions, so they are the same for every processor.
_ITEM = 16384
"""Elements in a work item, where the tensor allows."""
_RUN = 1024
"""Adjacent elements that a work item wants, for the hardware to prefetch them."""
_FEWEST_ROWS = 128
_MOST_PARTS = 256

_NARROWEST_STREAM = 4


@dataclass(frozen=True)
class Sweep:
    """How the kernels see a tensor, as [group, row, column], and how it is cut into work items."""

    shape: Shape
    channels: int
    kind: SweepKind
    item: ItemShape
    target: Target

    @staticmethod
    def over_pixels(pixels: int, channels: int, target: Target) -> "Sweep":
        """For channels-last regions whose pixels, those of all images, have one pitch."""
        one = Sweep.over_images(1, pixels, channels, target)
        # Each part costs a merge, which is worth about as much as twenty rows.
        wanted = at_most(at_least(pixels // 8, _FEWEST_ROWS), 4 * _FEWEST_ROWS)
        most = at_least(at_least(wanted, _ITEM // one.item.columns), pixels // _MOST_PARTS)
        return replace(one, item=one.item._replace(rows=round_up(even_share(pixels, most), DEPTH)))

    @staticmethod
    def over_images(batch: int, pixels: int, channels: int, target: Target) -> "Sweep":
        """For channels-last regions. Each image is one part, and the items go image by image."""
        kind = _sweep_kind(0, channels, target)
        item = ItemShape(1, pixels, round_up(even_share(channels, SLOTS), kind.block))
        return Sweep((batch, pixels, channels), channels, kind, item, target)

    @staticmethod
    def over_blocks(batch: int, channels: int, pixels: int, block: int, target: Target) -> "Sweep":
        """For dense regions of [batch, channels / block, pixels, block]."""
        groups, length = ceil_div(channels, block), pixels * block
        kind = _sweep_kind(block, length, target)
        size = max(_ITEM, batch * length // _MOST_PARTS)
        columns = round_up(even_share(length, size), kind.block)
        together = min(groups, ceil_div(_RUN, length), SLOTS // kind.span)
        rows = even_share(batch, max(size // columns, 1))
        return Sweep(
            (groups, batch, length), channels, kind, ItemShape(together, rows, columns), target
        )

    def by_image(self, batch: int) -> "Sweep":
        """This channels-last sweep for `batch` images, each with statistics of its own."""
        _, pixels, columns = self.shape
        kind = self.kind._replace(by_image=True)
        return replace(self, shape=(batch, pixels, columns), channels=batch * columns, kind=kind)

    def with_whole_rows(self, rows: int | None = None) -> "Sweep":
        """This channels-last sweep with all of a row in one item, and perhaps with other `rows`."""
        columns = round_up(self.shape[2], self.kind.block)
        return replace(self, item=ItemShape(1, rows or self.item.rows, columns))

    @property
    def channel_size(self) -> int:
        """The elements that are summed for each channel."""
        if self.kind.by_image:
            return self.shape[1]
        return math.prod(self.shape) // self.padded_channels

    @property
    def padded_channels(self) -> int:
        return round_up(self.channels, self.kind.period or 1)

    @property
    def bundle(self) -> int:
        """Channels in a work item."""
        return self.item.groups * self.kind.period or self.item.columns

    @property
    def merged_at_once(self) -> int:
        """The channels in a work item that merges the parts. It affects no order of sums."""
        if self._has_bundles_for_all:
            return self.bundle
        share = ceil_div(typical(self.padded_channels), self.target.threads)
        return min(self.bundle, round_up(share, LINE_FLOATS))

    @property
    def bundles(self) -> int:
        return ceil_div(self.padded_channels, self.bundle)

    @property
    def parts(self) -> int:
        """The number of work items that share a channel, each with its own partial sums."""
        if self.kind.by_image:
            return ceil_div(self.shape[1], self.item.rows)
        return math.prod(map(ceil_div, self.shape, self.item)) // self.bundles

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    def new_partials(self, sums: int, parts: int | None = None) -> Region:
        """Memory for each part's results: three moments forward, or two sums backward."""
        return temporary(
            (self.parts if parts is None else parts, sums, self.padded_channels), np.float64
        )

    def new_table(self) -> Region:
        """Memory for the per-channel coefficients of either direction."""
        return temporary((4, self.padded_channels), FLOAT32)

    def chain(self, steps: list[Step]) -> list[Step]:
        """Fuse the steps, if each thread can take its own channels through all of them in cache."""
        return [fuse([steps], self.bundles)] if self._has_bundles_for_all else steps

    @property
    def _has_bundles_for_all(self) -> bool:
        return typical(self.bundles) >= 4 * self.target.threads or known(self.parts) == 1

    @property
    def goes_backwards(self) -> bool:
        return outgrows_cache(self.nbytes, self.target) and not self._has_bundles_for_all

    def streamed_lanes(self, outputs: list[Region | None], inputs: list[Region | None]) -> int:
        """The lanes of the widest non-temporal store that all rows are aligned for, or 0."""
        written = [self.shaped(region) for region in outputs if region]
        in_place = {region.buffer for region in inputs if region} & {r.buffer for r in written}
        steps = [step for region in written for step in (region.offset, *region.strides[:2])]
        lanes = common_factor(self.kind.width, *steps)
        return lanes if not in_place and lanes >= _NARROWEST_STREAM else 0

    def kind_for(self, *tensors: Region) -> SweepKind:
        pitch = max(typical(self.shaped(tensor).strides[1]) for tensor in tensors)
        dense = not self.kind.period and pitch <= self.item.columns
        return self.kind._replace(dense=dense, cache=self.kind.cache if dense else 2)

    def shaped(self, tensor: Region) -> Region:
        groups, rows, columns = self.shape
        view = tensor.reshape(*((rows, groups, columns) if self.kind.period else self.shape))
        assert view is not None, "the pixels must have one pitch"
        view = view.transpose(1, 0, 2) if self.kind.period else view
        assert view.has_adjacent_last_axis
        axes = zip(view.shape, view.strides, strict=True)
        strides = [0 if known(n) == 1 else stride for n, stride in axes]
        return view.restrided(self.shape, (*strides[:2], 1))

    def shaped_mask(self, mask: Region) -> Mask[Region]:
        """View `mask`, which is uint8 with each row padded to a byte, as a `Mask`."""
        view = self.by_row(mask, ceil_div(self.shape[2], 8))
        return Mask(view, view[:, :, -1])

    def by_row(self, region: Region, length: int) -> Region:
        """View a region that has `length` entries for each row as [group, row, entry]."""
        view = region.reshape(*self.shape[:2], length)
        assert view is not None, "the pixels must have one pitch"
        return view

    def per_item(self, step: Step) -> Step:
        items = math.prod(map(ceil_div, self.shape, self.item))
        return step.over(items, cycles=50 + math.prod(self.shape) / items / 4)

    def per_merge(self, step: Step, partials: Region | None) -> Step:
        parts = partials.shape[0] if partials else 0
        items = ceil_div(self.padded_channels, self.merged_at_once)
        return step.over(items, cycles=self.merged_at_once * (5 + parts))


def outgrows_cache(nbytes: int, target: Target) -> bool:
    """Whether a training step's four tensors of this size (x, y, dx and dy) exceed L3."""
    return 4 * typical(nbytes) > target.l3


def _sweep_kind(period: int, length: int, target: Target) -> SweepKind:
    cache = 1 if target.costs.streams_into_l1 and not period else 2
    kind = SweepKind(period, max(target.lanes, 8), cache=cache)
    return kind._replace(rest=length % kind.block)
