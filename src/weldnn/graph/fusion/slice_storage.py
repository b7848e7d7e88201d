"""Decides where a sliced group stores each of its images."""

import math
from collections.abc import Mapping, Sequence

from weldnn.core.sizes.symbolic import Span, always_equal, common_factor
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.sweep import SweepOp, bypasses_cache
from weldnn.kernels.movement.stream import stream_rows
from weldnn.runtime import Region, Step, scratch


class SliceStorage:
    """The regions of a group's images. `heights` has the most rows that each member has in a slice.

    An image that only members read is kept in scratch, one slice at a time. So is a large result,
    which is then copied to memory with streaming stores.
    """

    def __init__(
        self, plan: Lowering, heights: Mapping[Node, int], results: Sequence[Value]
    ) -> None:
        self._plan = plan
        read = {value for member in heights for value in member.operands}
        self._makers = made = {
            value: member
            for member in heights
            for value in member.outputs
            if len(value.shape) > 2 and not isinstance(member.op, WeightGradient)
        }
        self._results = {value: plan.write_image(value) for value in made if value in results}
        large = {value for value, region in self._results.items() if self._can_stream(region)}
        self.streamed = frozenset(v for v in large - read if isinstance(made[v].op, SweepOp))
        """The results that need no copy in scratch, because their kernels can stream."""
        self._in_scratch = {
            value: _slice_buffer(value, heights[member])
            for value, member in made.items()
            if value not in self._results or value in large - self.streamed
        }

    def image(self, held: Mapping[Node, Span], value: Value, rows: Span | None) -> Region:
        """These rows of a value, channels-last, in the slice where members have the `held` rows."""
        assert rows is not None
        if value in self._in_scratch:
            start = rows.start - held[self._makers[value]].start
            return self._in_scratch[value].spanned(1, rows._replace(start=start))
        return (self._results.get(value) or self._plan.read_image(value)).spanned(1, rows)

    def saving_steps(self, held: Mapping[Node, Span], member: Node, rows: Span) -> list[Step]:
        """Copy these rows of a member's results out of scratch."""
        steps = []
        for value in member.outputs:
            if value in self._in_scratch and value in self._results:
                whole = self._results[value]
                ends = self.image(held, value, rows), whole.spanned(1, rows)
                shape = whole.shape[0], rows.length * whole.strides[1]
                flat = (end.restrided(shape, (end.strides[0], 1)) for end in ends)
                steps.append(stream_rows(*flat).over(shape[0]))
        return steps

    def _can_stream(self, result: Region) -> bool:
        row, lanes = math.prod(result.shape[2:]), self._plan.target.lanes
        is_aligned = common_factor(result.offset, row) % lanes == 0
        is_dense = always_equal(result.strides[1], row)
        return is_dense and is_aligned and bypasses_cache(self._plan, result)


def _slice_buffer(value: Value, rows: int) -> Region:
    batch, channels, _, *row = value.shape
    return scratch((rows, *row, channels), value.dtype).new_axis(0, batch)
