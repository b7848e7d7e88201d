"""Runs several layers depth-first, band by band, so that what lies between them stays in L2.

An image is cut into a few segments of rows, each one work item. A segment goes down in bands. The
rows that one band leaves for the next are moved to the top of their buffer, not computed again.
This is the sliding window of Ragan-Kelley et al., "Halide" (2013).
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.expression import Operand
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import typical
from weldnn.core.sizes.trace import value_of
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.graph.fusion.group import Group
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering, channels_last
from weldnn.graph.ops.banded import Band, Work, band_op, rows_of
from weldnn.graph.ops.elementwise import aligned
from weldnn.kernels.pointwise.elementwise import elementwise_steps
from weldnn.runtime import Region, Step, fuse, scratch

_LEAST_BAND_PIXELS = 48  # fewer would fill too few microtiles
_LEAST_SEGMENT_ROWS = 32


class Chain(Group):
    """A sequence of image operations, each the only reader of the one before."""

    def lower(self, plan: Lowering, node: Node) -> None:
        links = [_Link.of(plan, member) for member in self.members.nodes]
        src = links[0].work.read(plan, links[0].source)
        step = _chain_step(links, src, plan.write_image(node.output), plan.target)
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
        window = window._replace(size=(value_of(window.size[0]), *window.size[1:]))
        return _Link(plan, op.work(plan, node), window, op.main_input(node), node.output)

    @property
    def row_shape(self) -> Shape:
        return (*self.window.output[1:], self.result.shape[1])

    def aligned_rows(self, rows: range) -> range:
        """These rows, extended to multiples of `Work.grain`."""
        stop = min(round_up(rows.stop, self.work.grain), self.window.output[0])
        return range(rows.start - rows.start % self.work.grain, stop)

    def steps(self, src: Region, dst: Region, window: Window, rows: range) -> list[Step]:
        """The steps that compute these rows of the result, from `src` into `dst`."""

        def find(value: Value, _: range | None) -> Region:
            if value in {self.source, self.result}:
                return src if value is self.source else dst
            shape = self.result.shape
            side = aligned(self.plan, value, shape, channels_last(len(shape)))
            return rows_of(side.broadcast_to(shape).move_axis(1, -1), rows)

        return self.work.steps(Band(find, window, writes=rows, rounds=dst.shape[0]))


def _chain_step(links: Sequence[_Link], src: Region, dst: Region, target: Target) -> Step:
    batch, height = dst.shape[0], value_of(dst.shape[1])
    band_rows = _band_rows(links, target)
    buffers = [
        scratch((count, *link.row_shape), link.result.dtype).new_axis(0, batch)
        for link, count in zip(links[:-1], _rows_held(links, band_rows), strict=True)
    ]
    # Two segments for each thread leave work to steal, at the price of more halos.
    items = target.threads * (
        2 if typical(batch) * height >= 2 * target.threads * _LEAST_SEGMENT_ROWS else 1
    )
    segments = _split(range(height), ceil_div(items, typical(batch)), links[-1].work.grain)
    bands = [_segment_steps(links, src, buffers, dst, rows, band_rows) for rows in segments]
    return fuse(bands, batch)


def _segment_steps(
    links: Sequence[_Link],
    src: Region,
    buffers: Sequence[Region],
    dst: Region,
    segment: range,
    band_rows: int,
) -> list[Step]:
    """The steps of one work item, which computes the rows `segment` of `dst` band by band."""
    steps: list[Step] = []
    batch = dst.shape[0]
    held = [range(0)] * len(buffers)

    def produce(index: int, rows: range, into: Region) -> None:
        """Compute these rows of a link, after what they need of the links before."""
        needed, window = links[index].window.band(rows)
        image = fetch(index - 1, needed) if index else src[:, needed.start : needed.stop]
        steps.extend(links[index].steps(image, into, window, rows))

    def fetch(index: int, needed: range) -> Region:
        """These rows of a link's result. Those that its buffer lacks are computed first."""
        buffer, old, rows = buffers[index], held[index], links[index].aligned_rows(needed)
        kept, drop = len(range(rows.start, old.stop)), rows.start - old.start
        # Move the kept rows to the top, in pieces that do not overlap their sources.
        for row in range(0, kept, drop) if kept and drop else ():
            stop = min(row + drop, kept)
            moved = [buffer[:, row + drop : stop + drop]]
            steps.extend(elementwise_steps(Operand(0), moved, buffer[:, row:stop], rounds=batch))
        if kept < len(rows):
            produce(index, rows[kept:], buffer[:, kept : len(rows)])
        held[index] = rows
        return buffer[:, needed.start - rows.start : needed.stop - rows.start]

    for rows in _split(segment, ceil_div(len(segment), band_rows), links[-1].work.grain):
        produce(len(links) - 1, rows, dst[:, rows.start : rows.stop])
    return steps


def _band_rows(links: Sequence[_Link], target: Target) -> int:
    """The height of a band: the most rows whose inner tensors fit in half of L2."""
    height, *row = links[-1].window.output
    rows = ceil_div(_LEAST_BAND_PIXELS, typical(math.prod(row)))
    row_bytes = [
        link.result.dtype.itemsize * typical(math.prod(link.row_shape)) for link in links[:-1]
    ]
    while rows < height:
        held = zip(_rows_held(links, rows + 1), row_bytes, strict=True)
        if sum(count * size for count, size in held) > target.l2 / 2:
            break
        rows += 1
    return rows


def _rows_held(links: Sequence[_Link], band_rows: int) -> list[int]:
    """For each link but the last, the most rows of its output that one band reads."""
    counts = [band_rows + 2 * (links[-1].work.grain - 1)]
    for writer, reader in reversed(list(pairwise(links))):
        window = reader.window
        needed = (counts[-1] - 1) * window.stride[0] + window.reach[0]
        counts.append(min(needed + 2 * (writer.work.grain - 1), window.size[0]))
    return counts[:0:-1]


def _split(rows: range, pieces: int, grain: int) -> list[range]:
    """At most `pieces` ranges of about one length, cut at multiples of `grain`."""
    grains = ceil_div(len(rows), grain)
    pieces = min(pieces, grains)
    cuts = [grains * i // pieces * grain for i in range(pieces + 1)]
    return [rows[start:stop] for start, stop in pairwise(cuts)]
