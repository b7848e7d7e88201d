"""Runs several layers depth-first, band by band, so that what lies between them stays in L2.

An image is cut into a few segments of rows, each one work item. A segment goes down in bands. The
rows that one band leaves for the next are moved to the top of their buffer, not computed again.
This is the sliding window of Ragan-Kelley et al., "Halide" (2013).

A band's rows are a formula of its number, so one set of steps serves all bands in a native loop.
Only the few bands of a small, fixed image get steps of their own, whose kernels fit them exactly.
"""

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.expression import Operand
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import Span, at_least, at_most, is_open, known
from weldnn.core.sizes.trace import GuardInLoop
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.graph.fusion.group import Group
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering, channels_last
from weldnn.graph.ops.banded import Band, Work, band_op, rows_of
from weldnn.graph.ops.elementwise import aligned
from weldnn.kernels.pointwise.elementwise import elementwise_steps
from weldnn.runtime import Region, Step, scratch
from weldnn.runtime.loops import repeated

_LEAST_BAND_PIXELS = 48  # fewer would fill too few microtiles
_LEAST_SEGMENT_ROWS = 32


class Chain(Group):
    """A sequence of image operations, each the only reader of the one before."""

    def lower(self, plan: Lowering, node: Node) -> None:
        links = [_Link.of(plan, member) for member in self.members.nodes]
        src = links[0].work.read(plan, links[0].source)
        try:
            step = _Bands(links, src, plan.write_image(node.output), plan.target).step()
        except GuardInLoop:
            for member in self.members.nodes:
                band_op(member).lower(plan, member)
                plan.add_note("no chain: its kernel depends on the height of each band")
        else:
            name = " → ".join(link.work.name for link in links)
            plan.emit(node, name, [step], flops=sum(link.work.flops for link in links))


class _Link(NamedTuple):
    """One operation of a chain, with the image that it gets and the one that it hands on."""

    plan: Lowering
    work: Work
    window: Window
    source: Value
    result: Value

    @staticmethod
    def of(plan: Lowering, node: Node) -> "_Link":
        op = band_op(node)
        window = op.band_window(node)
        assert window
        return _Link(plan, op.work(plan, node), window, op.main_input(node), node.output)

    @property
    def row_shape(self) -> Shape:
        return (*self.window.output[1:], self.result.shape[1])

    def aligned_rows(self, rows: Span) -> Span:
        """These rows, extended to multiples of `Work.grain`."""
        if (grain := self.work.grain) == 1:
            return rows
        start, stop = rows.start // grain * grain, round_up(rows.stop, grain)
        return Span(start, at_least(at_most(stop, self.window.output[0]) - start, 1))

    def steps(self, src: Region, dst: Region, window: Window, rows: Span) -> list[Step]:
        """The steps that compute these rows of the result, from `src` into `dst`."""

        def find(value: Value, _: Span | None) -> Region:
            if value in {self.source, self.result}:
                return src if value is self.source else dst
            shape = self.result.shape
            side = aligned(self.plan, value, shape, channels_last(len(shape)))
            return rows_of(side.broadcast_to(shape).move_axis(1, -1), rows)

        return self.work.steps(Band(find, window, writes=rows, rounds=dst.shape[0]))


class _Place(NamedTuple):
    """The rows of one link's result that a band has in its buffer, and those that it computes."""

    held: Span
    new: Span


class _Bands:
    """Cuts a chain's images into segments, and those into bands."""

    def __init__(self, links: Sequence[_Link], src: Region, dst: Region, target: Target) -> None:
        self._links, self._src, self._dst = links, src, dst
        batch, height = dst.shape[:2]
        self._rows = _band_rows(links, target)
        self._capacities = _rows_held(links, self._rows)
        self._buffers = [
            scratch((count, *link.row_shape), link.result.dtype).new_axis(0, batch)
            for link, count in zip(links[:-1], self._capacities, strict=False)
        ]
        # Two segments for each thread leave work to steal, at the price of more halos.
        each = at_most(at_least(batch * height // (target.threads * _LEAST_SEGMENT_ROWS), 1), 2)
        grains = ceil_div(height, links[-1].work.grain)
        self._segments = at_most(ceil_div(target.threads * each, batch), grains)

    def step(self) -> Step:
        def bands(segment: int) -> int:
            return self._band_count(self._segment(segment))

        batch, height = self._dst.shape[:2]
        is_fixed = not is_open([height, self._rows])
        return repeated(self._steps, bands, self._segments, batch, is_fixed=is_fixed)

    def _segment(self, number: int) -> Span:
        return self._part(Span(0, self._dst.shape[1]), number, self._segments)

    def _band_count(self, segment: Span) -> int:
        grains = ceil_div(segment.length, self._links[-1].work.grain)
        return at_least(at_most(ceil_div(segment.length, self._rows), grains), 1)

    def _part(self, rows: Span, number: int, count: int) -> Span:
        """One of `count` parts of about one length, which are cut at multiples of the grain."""
        grain = self._links[-1].work.grain
        start, stop = (
            ceil_div(rows.length, grain) * n // count * grain for n in (number, number + 1)
        )
        return Span(rows.start + start, at_least(at_most(stop, rows.length) - start, 1))

    def _places(self, segment: Span, number: int) -> list[_Place]:
        """For each link. The band before, if there is one, has computed all above this one."""
        rows = self._part(segment, number, self._band_count(segment))
        rows = rows._replace(length=at_most(rows.length, self._capacities[-1]))
        places, last_done = [_Place(rows, rows)], Span(at_least(rows.start - 1, 0), 1)
        pairs = [*zip(pairwise(self._links), self._capacities, strict=False)]
        for (writer, reader), capacity in reversed(pairs):
            held = writer.aligned_rows(reader.window.band(places[0].new)[0])
            held = new = held._replace(length=at_most(held.length, capacity))
            done = writer.aligned_rows(reader.window.band(last_done)[0]).stop
            last_done, grain = Span(done - 1, 1), writer.work.grain
            if grain > 1 or reader.window.reach[0] > reader.window.stride[0]:
                # The last rows are computed in any case, so that no step is empty.
                kept = at_most(
                    at_most(number, 1) * done - held.start, (held.length - 1) // grain * grain
                )
                kept = at_least(kept, 0)
                new = Span(held.start + kept, at_least(held.length - kept, 1))
            places.insert(0, _Place(held, new))
        return places

    def _steps(self, segment: int, band: int) -> list[Step]:
        """The steps of one band, which compute each link's new rows in turn."""
        rows, steps, image, first = self._segment(segment), list[Step](), self._src, 0
        places = zip(
            self._places(rows, band), self._places(rows, at_least(band - 1, 0)), strict=True
        )
        for link, buffer, ((held, new), before) in zip(
            self._links, [*self._buffers, None], places, strict=True
        ):
            needed, window = link.window.band(new)
            src = image.spanned(1, needed._replace(start=needed.start - first))
            image, first = (buffer, held.start) if buffer else (self._dst, 0)
            if new is not held:
                steps += _moved_up(image, held.start - before.held.start, new.start - held.start)
            steps += link.steps(
                src, image.spanned(1, new._replace(start=new.start - first)), window, new
            )
        return steps


def _moved_up(buffer: Region, distance: int, count: int) -> list[Step]:
    """Moves rows to the top. One thread copies them in order, so they may overlap their places."""
    if 0 in {known(distance), known(count)}:
        return []
    count = at_least(count, 1)  # a loop's body has no empty step
    src = buffer.spanned(1, Span(at_most(distance, buffer.shape[1] - count), count))
    return elementwise_steps(
        Operand(0), [src], buffer.spanned(1, Span(0, count)), rounds=buffer.shape[0]
    )


def _band_rows(links: Sequence[_Link], target: Target) -> int:
    """The height of a band: the most rows whose inner tensors fit in half of L2."""
    height, *row = links[-1].window.output
    row_bytes = [link.result.dtype.itemsize * math.prod(link.row_shape) for link in links[:-1]]
    one, two = (sum(map(operator.mul, _rows_held(links, rows), row_bytes)) for rows in (1, 2))
    fitting = 1 + (target.l2 // 2 - one) // at_least(two - one, 1)
    grain = max(link.work.grain for link in links)
    least = at_least(ceil_div(_LEAST_BAND_PIXELS, math.prod(row)), grain)
    return at_most(at_least(fitting, least), height)


def _rows_held(links: Sequence[_Link], band_rows: int) -> list[int]:
    """For each link, the most rows of its result that one band needs."""
    counts = [band_rows + 2 * (links[-1].work.grain - 1)]
    for writer, reader in reversed(list(pairwise(links))):
        needed = (counts[0] - 1) * reader.window.stride[0] + reader.window.reach[0]
        counts.insert(0, needed + 2 * (writer.work.grain - 1))
    return counts
