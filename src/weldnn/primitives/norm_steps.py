"""Batch normalization as steps over regions, whole or piece by piece.

Tensors are regions in their order in memory. Vectors have one adjacent entry a channel.
"""

import math
from dataclasses import dataclass

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import Target
from weldnn.kernels import norm_backward, norm_forward
from weldnn.kernels.norm_mask import Mask
from weldnn.kernels.norm_sweep import DEPTH, SLOTS, Cut, Form
from weldnn.primitives.reorder import reorder_steps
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
    """How the kernels see a tensor, as [group, row, column], and how they cut it into items."""

    shape: Shape
    channels: int
    form: Form
    cut: Cut
    target: Target

    @staticmethod
    def over_pixels(pixels: int, channels: int, target: Target) -> "Sweep":
        """For channels-last regions whose pixels, those of all images, have one pitch."""
        form = _form(0, channels, target)
        columns = round_up(even_share(channels, SLOTS), form.block)
        # Each part costs a merge, which is worth about as much as twenty rows.
        wanted = min(max(pixels // 8, _FEWEST_ROWS), 4 * _FEWEST_ROWS)
        rows = even_share(pixels, max(wanted, _ITEM // columns, pixels // _MOST_PARTS))
        cut = Cut(1, round_up(rows, DEPTH), columns)
        return Sweep((1, pixels, channels), channels, form, cut, target)

    @staticmethod
    def over_blocks(batch: int, channels: int, pixels: int, block: int, target: Target) -> "Sweep":
        """For dense regions of [batch, channels / block, pixels, block]."""
        groups, length = ceil_div(channels, block), pixels * block
        form = _form(block, length, target)
        size = max(_ITEM, batch * length // _MOST_PARTS)
        columns = round_up(even_share(length, size), form.block)
        together = min(groups, ceil_div(_RUN, length), SLOTS // form.span)
        rows = even_share(batch, max(size // columns, 1))
        return Sweep((groups, batch, length), channels, form, Cut(together, rows, columns), target)

    @property
    def padded_channels(self) -> int:
        return round_up(self.channels, self.form.period or 1)

    @property
    def bundle(self) -> int:
        """Channels in a work item."""
        return self.cut.groups * self.form.period or self.cut.columns

    @property
    def bundles(self) -> int:
        return ceil_div(self.padded_channels, self.bundle)

    @property
    def parts(self) -> int:
        """Work items that share a channel."""
        return math.prod(map(ceil_div, self.shape, self.cut)) // self.bundles

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    def new_partials(self, sums: int = 3) -> Region:
        """Room for what each part finds: three moments forward, two sums backward."""
        return temporary((self.parts, sums, self.padded_channels), np.float64)

    def new_table(self) -> Region:
        """Room for the coefficients of either direction."""
        return temporary((4, self.padded_channels))

    @property
    def mask_shape(self) -> Shape:
        """The shape of a uint8 region that holds the mask, with each row padded to a byte."""
        return (*self.shape[:2], ceil_div(self.shape[2], 8))

    def moments_step(self, x: Region, moments: Region) -> Step:
        return self._per_item(
            norm_forward.take_moments(self._fold(x), moments, self.cut, form=self._form_of(x))
        )

    def coefficients_step(
        self,
        moments: Region | None,
        mean: Region,
        variance: Region,
        scale: Region | None,
        shift: Region | None,
        table: Region,
        epsilon: float,
    ) -> Step:
        """Merge `moments`, of any number of parts, into `mean` and `variance`; or read those."""
        step = norm_forward.find_coefficients(
            moments, mean, variance, scale, shift, table, float(epsilon), self.bundle
        )
        return self._per_bundle(step, moments)

    def normalize_step(
        self,
        x: Region,
        y: Region,
        table: Region,
        *,
        add: Region | None = None,
        activation: Activation | None = None,
        mask: Region | Mask[Region] | None = None,
        may_stream: bool = False,
    ) -> Step:
        """`may_stream` says that the buffer of `y` starts on a cache line."""
        step = norm_forward.normalize(
            self._fold(x),
            add and self._fold(add),
            self._fold(y),
            self._as_mask(mask),
            table,
            self.cut,
            form=self.form,
            activation=activation,
            streams=self._streamed_lanes([y], [x, add]) if may_stream else 0,
            backwards=self._goes_backwards,
        )
        return self._per_item(step)

    def sums_step(
        self,
        dy: Region,
        x: Region,
        mean: Region,
        sums: Region,
        *,
        activation: Activation | None = None,
        mask: Region | Mask[Region] | None = None,
    ) -> Step:
        """`mean` has an entry for each padded channel."""
        tensors = self._fold(dy), self._fold(x), self._as_mask(mask)
        return self._per_item(
            norm_backward.take_sums(
                *tensors, mean, sums, self.cut, form=self._form_of(dy, x), activation=activation
            )
        )

    def gradient_coefficients_step(
        self,
        sums: Region | None,
        mean: Region,
        variance: Region,
        scale: Region | None,
        dscale: Region | None,
        dshift: Region | None,
        table: Region | None,
        epsilon: float,
    ) -> Step:
        size = math.prod(self.shape) // self.padded_channels
        step = norm_backward.find_gradient_coefficients(
            sums, mean, variance, scale, dscale, dshift, table, float(epsilon), size, self.bundle
        )
        return self._per_bundle(step, sums)

    def gradient_step(
        self,
        dy: Region,
        x: Region | None,
        dx: Region,
        table: Region,
        *,
        dadd: Region | None = None,
        activation: Activation | None = None,
        mask: Region | Mask[Region] | None = None,
        may_stream: bool = False,
    ) -> Step:
        """Without `x`, the statistics are constants."""
        step = norm_backward.apply_gradient(
            self._fold(dy),
            x and self._fold(x),
            self._as_mask(mask),
            self._fold(dx),
            dadd and self._fold(dadd),
            table,
            self.cut,
            form=self.form,
            activation=activation,
            streams=self._streamed_lanes([dx, dadd], [dy, x]) if may_stream else 0,
            backwards=self._goes_backwards,
        )
        return self._per_item(step)

    def mask_step(self, dy: Region, mask: Region, dx: Region, activation: Activation) -> Step:
        tensors = self._fold(dy), self._as_mask(mask), self._fold(dx)
        return self._per_item(
            norm_backward.apply_mask(*tensors, self.cut, form=self.form, activation=activation)
        )

    def chain(self, steps: list[Step]) -> list[Step]:
        """Let one thread take a bundle of channels through all the steps, while it is cached."""
        return [fuse([steps], self.bundles)] if self._has_bundles_for_all else steps

    @property
    def _has_bundles_for_all(self) -> bool:
        return self.bundles >= 4 * self.target.cores or self.parts == 1

    @property
    def _goes_backwards(self) -> bool:
        return outgrows_cache(self.nbytes, self.target) and not self._has_bundles_for_all

    def _streamed_lanes(self, outputs: list[Region | None], inputs: list[Region | None]) -> int:
        """The widest store past the caches that every row is aligned for, or 0 for none."""
        written = [self._fold(region) for region in outputs if region]
        in_place = {region.buffer for region in inputs if region} & {r.buffer for r in written}
        steps = [step for region in written for step in (region.offset, *region.strides[:2])]
        lanes = math.gcd(self.form.width, *steps)
        is_worthwhile = outgrows_cache(self.nbytes, self.target) and not in_place
        return lanes if is_worthwhile and lanes >= _NARROWEST_STREAM else 0

    def _form_of(self, *tensors: Region) -> Form:
        pitch = max(self._fold(tensor).strides[1] for tensor in tensors)
        return self.form._replace(dense=not self.form.period and pitch <= self.cut.columns)

    def _fold(self, tensor: Region) -> Region:
        groups, rows, columns = self.shape
        folded = tensor.reshape(rows, groups, columns)
        assert folded is not None, "the pixels must have one pitch"
        assert folded.has_adjacent_last_axis
        strides = [0 if n == 1 else s for n, s in zip(folded.shape, folded.strides, strict=True)]
        return folded.restrided(self.shape, (strides[1], strides[0], 1))

    @staticmethod
    def _as_mask(mask: Region | Mask[Region] | None) -> Mask[Region] | None:
        return Mask(mask, mask[:, :, -1]) if isinstance(mask, Region) else mask

    def _per_item(self, step: Step) -> Step:
        items = self.bundles * self.parts
        return step.over(items, cycles=50 + math.prod(self.shape) / items / 4)

    def _per_bundle(self, step: Step, partials: Region | None) -> Step:
        parts = partials.shape[0] if partials else 0
        return step.over(self.bundles, cycles=self.bundle * (5 + parts))


def forward_steps(
    sweep: Sweep,
    x: Region,
    y: Region,
    mean: Region,
    variance: Region,
    scale: Region | None,
    shift: Region | None,
    epsilon: float,
    *,
    global_statistics: bool = False,
    add: Region | None = None,
    activation: Activation | None = None,
    mask: Region | Mask[Region] | None = None,
    may_stream: bool = False,
) -> list[Step]:
    """`mean` and `variance` are read with `global_statistics`, and written otherwise."""
    table, moments = sweep.new_table(), None if global_statistics else sweep.new_partials(3)
    steps = [
        sweep.coefficients_step(moments, mean, variance, scale, shift, table, epsilon),
        sweep.normalize_step(
            x, y, table, add=add, activation=activation, mask=mask, may_stream=may_stream
        ),
    ]
    return sweep.chain([sweep.moments_step(x, moments), *steps]) if moments else steps


def backward_steps(
    sweep: Sweep,
    dy: Region,
    x: Region,
    dx: Region,
    mean: Region,
    variance: Region,
    scale: Region | None,
    dscale: Region | None,
    dshift: Region | None,
    epsilon: float,
    *,
    global_statistics: bool = False,
    dadd: Region | None = None,
    activation: Activation | None = None,
    mask: Region | Mask[Region] | None = None,
    may_stream: bool = False,
) -> list[Step]:
    """`activation` and `mask` come together, as the forward pass had them."""
    table = sweep.new_table()
    sums = sweep.new_partials(2) if dscale or dshift or not global_statistics else None
    steps = [
        sweep.gradient_coefficients_step(
            sums, mean, variance, scale, dscale, dshift, table, epsilon
        ),
        sweep.gradient_step(
            dy,
            None if global_statistics else x,
            dx,
            table,
            dadd=dadd,
            activation=activation,
            mask=mask,
            may_stream=may_stream,
        ),
    ]
    if sums is None:
        return steps
    centers, padding = mean, []
    if sweep.padded_channels > sweep.channels:
        centers = temporary((sweep.padded_channels,))
        padding = reorder_steps(mean, centers[: sweep.channels], sweep.target)
    summing = sweep.sums_step(dy, x, centers, sums, activation=activation, mask=mask)
    return padding + sweep.chain([summing, *steps])


def outgrows_cache(nbytes: int, target: Target) -> bool:
    """A training step has four tensors of this size: x, y and their gradients."""
    return 4 * nbytes > target.l3


def _form(period: int, length: int, target: Target) -> Form:
    form = Form(period, max(target.lanes, 8))
    return form._replace(rest=length % form.block)
