"""Decides where a sliced group stores each of its images."""

from collections.abc import Sequence

from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.sweep import SweepOp, bypasses_cache
from weldnn.kernels.movement.stream import stream_rows
from weldnn.runtime import Region, Step, scratch
from weldnn.runtime.regions import viewed


class SliceStorage:
    """The regions of a group's images. `spans` has each member's rows in each slice.

    An image that only members read is kept in scratch, one slice at a time. So is a large result,
    which is then copied to memory with streaming stores.
    """

    def __init__(
        self,
        plan: Lowering,
        members: Sequence[Node],
        spans: Sequence[Sequence[range]],
        results: Sequence[Value],
    ) -> None:
        self._plan = plan
        read = {value for member in members for value in member.operands}
        made = {
            value: (member, rows)
            for member, rows in zip(members, spans, strict=True)
            for value in member.outputs
            if len(value.shape) > 2 and not isinstance(member.op, WeightGradient)
        }
        self._results = {value: plan.write_image(value) for value in made if value in results}
        large = {value for value, region in self._results.items() if self._can_stream(region)}
        self.streamed = frozenset(v for v in large - read if isinstance(made[v][0].op, SweepOp))
        """The results that need no copy in scratch, because their kernels can stream."""
        self._in_scratch = {
            value: (_slice_buffer(value, rows), rows)
            for value, (_, rows) in made.items()
            if value not in self._results or value in large - self.streamed
        }

    def image(self, number: int, value: Value, rows: range | None) -> Region:
        """These rows of a value, channels-last, as slice `number` finds them."""
        assert rows is not None
        if value in self._in_scratch:
            buffer, spans = self._in_scratch[value]
            return buffer[:, rows.start - spans[number].start : rows.stop - spans[number].start]
        whole = self._results.get(value) or self._plan.read_image(value)
        return whole[:, rows.start : rows.stop]

    def saving_steps(self, number: int, member: Node) -> list[Step]:
        """Copy a member's results out of scratch, except the rows that the last slice copied."""
        steps = []
        for value in member.outputs:
            if value in self._in_scratch and value in self._results:
                spans, whole = self._in_scratch[value][1], self._results[value]
                rows = range(spans[number - 1].stop if number else 0, spans[number].stop)
                ends = self.image(number, value, rows), whole[:, rows.start : rows.stop]
                shape = whole.shape[0], len(rows) * whole.strides[1]
                steps.append(stream_rows(*(viewed(end, *shape) for end in ends)).over(shape[0]))
        return steps

    def _can_stream(self, result: Region) -> bool:
        row, lanes = result[0, 0], self._plan.target.lanes
        is_aligned = not (result.offset % lanes or row.size % lanes)
        return result.strides[1] == row.size and is_aligned and bypasses_cache(self._plan, result)


def _slice_buffer(value: Value, spans: Sequence[range]) -> Region:
    batch, channels, _, *row = value.shape
    return scratch((max(map(len, spans)), *row, channels), value.dtype).new_axis(0, batch)
