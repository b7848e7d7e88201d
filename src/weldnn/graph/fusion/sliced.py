"""Runs an operation that has a window together with the pointwise work around it.

A work item takes a slice of one image through all of them, so what they hand on stays in L2.
"""

import math
from dataclasses import dataclass
from functools import partial

from weldnn.core.integers import ceil_div
from weldnn.core.window import Window
from weldnn.graph.fusion.group import Group
from weldnn.graph.fusion.slice_storage import SliceStorage
from weldnn.graph.fusion.slices import RowSlice, covering, slices_of_inputs, slices_of_outputs
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, band_op
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.sweep import SweepOp
from weldnn.runtime import Step, fuse

_ENOUGH_ITEMS = 64
_ROWS_PER_OVERLAP = 4  # the rows that two slices share are computed twice
_LEAST_PIXELS = 128  # in a slice, since each one reads all the weights


@dataclass(frozen=True, eq=False)
class Sliced(Group):
    leading: int
    """How many members precede the one with the window. They compute shared rows twice."""
    window: Window
    backward: bool
    """Whether data flow from the window's output to its input."""

    def lower(self, plan: Lowering, node: Node) -> None:
        members, slices = self.members.nodes, self._slices(plan)
        sides = [(s.outputs, s.inputs) if self.backward else (s.inputs, s.outputs) for s in slices]
        height = (self.window.output if self.backward else self.window.size)[0]
        before, after = covering([read for read, _ in sides], height), [own for _, own in sides]
        spans = [before if i < self.leading else after for i in range(len(members))]
        batch = members[0].operands[0].shape[0]
        per_item = ceil_div(len(slices), self._items_in_image(len(slices), batch))
        works = [band_op(m).work(plan, m, Banding(len(slices), per_item)) for m in members]
        storage = SliceStorage(plan, members, spans, node.outputs)
        items: list[list[Step]] = [[] for _ in slices[::per_item]]
        for number, (part, (reads, _)) in enumerate(zip(slices, sides, strict=True)):
            find, item = partial(storage.image, number), items[number // per_item]
            for member, work, rows in zip(members, works, spans, strict=True):
                writes = rows[number]
                own = writes if isinstance(member.op, SweepOp | Elementwise) else reads
                band = Band(
                    find,
                    part.window,
                    own,
                    writes,
                    batch,
                    number,
                    storage.streamed,
                    self.members.inputs,
                )
                item += [*work.steps(band), *storage.saving_steps(number, member)]
        steps = [
            *(step for work in works for step in work.before),
            fuse(items, batch),
            *(step for work in works for step in work.after),
        ]
        name = " → ".join(work.name for work in works)
        plan.emit(node, name, steps, flops=sum(work.flops for work in works))

    def _items_in_image(self, slices: int, batch: int) -> int:
        """How many work items share one image.

        Each has its own partial weight gradient, and those must stay small beside the images.
        """
        for member in self.members.nodes:
            if isinstance(member.op, WeightGradient):
                most = max(image_to_weight_ratio(member) // 16, 1)
                return min(ceil_div(_ENOUGH_ITEMS, batch), most)
        return slices

    def _slices(self, plan: Lowering) -> list[RowSlice]:
        """The tallest slices that fit in L2. They ignore the thread count, or sums would vary."""
        height, *row = self.window.size if self.backward else self.window.output
        images = {v for m in self.members.nodes for v in (*m.operands, *m.outputs)}
        sizes = {self.window.size, self.window.output}
        nbytes = sum(
            math.prod(v.shape[1:]) * v.dtype.itemsize for v in images if v.shape[2:] in sizes
        )
        fitting = height * (plan.target.l2 * 3 // 4) // nbytes
        overlap = self.window.reach[0] - self.window.stride[0]
        rows = max(fitting, ceil_div(_LEAST_PIXELS, math.prod(row)), _ROWS_PER_OVERLAP * overlap)
        return (slices_of_inputs if self.backward else slices_of_outputs)(self.window, rows)


def image_to_weight_ratio(node: Node) -> int:
    """For a weight gradient: the size of one image of each operand, over the weight's size."""
    return sum(math.prod(v.shape[1:]) for v in node.operands) // math.prod(node.output.shape)
