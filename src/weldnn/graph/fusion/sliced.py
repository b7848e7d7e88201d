"""Runs an operation that has a window together with the pointwise work around it.

A work item takes a slice of one image through all of them, so what they hand on stays in L2.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import (
    Span,
    always_equal,
    at_least,
    at_most,
    is_open,
    is_positive,
    typical,
)
from weldnn.core.sizes.trace import GuardInLoop
from weldnn.core.window import Window
from weldnn.graph.fusion.group import Group
from weldnn.graph.fusion.slice_storage import SliceStorage
from weldnn.graph.fusion.slices import Slicing
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, band_op
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.sweep import SweepOp
from weldnn.runtime import Step
from weldnn.runtime.loops import repeated, unrolled

_ENOUGH_ITEMS = 64
_ROWS_PER_OVERLAP = 4  # the rows that two slices share are computed twice
_LEAST_PIXELS = 128  # in a slice, since each one reads all the weights

_Entry = TypeVar("_Entry")


@dataclass(frozen=True, eq=False)
class Sliced(Group):
    leading: int
    """How many members precede the one with the window. They compute shared rows twice."""
    window: Window
    backward: bool
    """Whether data flow from the window's output to its input."""

    def lower(self, plan: Lowering, node: Node) -> None:
        slices = _Slices(self, plan, node)
        if step := slices.step():
            works = slices.works.values()
            steps = [
                *(step for work in works for step in work.before),
                step,
                *(step for work in works for step in work.after),
            ]
            name = " → ".join(work.name for work in works)
            plan.emit(node, name, steps, flops=sum(work.flops for work in works))
        else:
            for member in self.members.nodes:
                band_op(member).lower(plan, member)
                plan.add_note("no sliced group: a kernel depends on the height of each slice")


class _Slices:
    """Cuts a group's images into slices, and deals those to work items."""

    def __init__(self, group: Sliced, plan: Lowering, node: Node) -> None:
        members, self._group = group.members.nodes, group
        self._batch = members[0].operands[0].shape[0]
        self._slicing = slicing = Slicing(group.window, self._rows(plan), backward=group.backward)
        self._items = self._items_in_image()
        banding = Banding(slicing.count, self._items)
        self.works = {member: band_op(member).work(plan, member, banding) for member in members}
        heights = self._by_member(slicing.most_read, slicing.most_written)
        self._storage = SliceStorage(plan, heights, node.outputs)

    def step(self) -> Step | None:
        """None if the sizes are open, and a kernel cannot run in a native loop."""
        is_fixed = not is_open([self._group.window, self._slicing.count])
        try:
            return repeated(self._steps, self._turns, self._items, self._batch, is_fixed=is_fixed)
        except GuardInLoop:
            if not is_fixed:
                return None
            return unrolled(self._steps, [*map(self._turns, range(self._items))], self._batch)

    def _first_slice(self, item: int) -> int:
        return self._slicing.count * item // self._items

    def _turns(self, item: int) -> int:
        return self._first_slice(item + 1) - self._first_slice(item)

    def _steps(self, item: int, turn: int) -> list[Step]:
        """The steps of one slice."""
        number, storage, steps = self._first_slice(item) + turn, self._storage, list[Step]()
        reads, writes, window = self._slicing.slice(number)
        covering = self._slicing.covering(number)
        done = is_positive(number) * self._slicing.covering(at_least(number - 1, 0)).stop
        held = self._by_member(covering, writes)
        unsaved = self._by_member(Span(done, covering.stop - done), writes)
        for member, work in self.works.items():
            band = Band(
                partial(storage.image, held),
                window,
                held[member] if isinstance(member.op, SweepOp | Elementwise) else reads,
                held[member],
                self._batch,
                number,
                item,
                turn,
                storage.streamed,
                self._group.members.inputs,
            )
            steps += *work.steps(band), *storage.saving_steps(held, member, unsaved[member])
        return steps

    def _by_member(self, leading: _Entry, others: _Entry) -> dict[Node, _Entry]:
        members = enumerate(self._group.members.nodes)
        return {member: leading if i < self._group.leading else others for i, member in members}

    def _items_in_image(self) -> int:
        """How many work items share one image.

        Each has its own partial weight gradient, and those must stay small beside the images.
        """
        for member in self._group.members.nodes:
            if isinstance(member.op, WeightGradient):
                most = at_least(image_to_weight_ratio(member) // 16, 1)
                wanted = at_most(ceil_div(_ENOUGH_ITEMS, typical(self._batch)), most)
                return at_most(wanted, self._slicing.count)
        return self._slicing.count

    def _rows(self, plan: Lowering) -> int:
        """The tallest slices that fit in L2. They ignore the thread count, or sums would vary."""
        group, window = self._group, self._group.window
        height, *row = window.size if group.backward else window.output
        values = {
            v: None for member in group.members.nodes for v in (*member.operands, *member.outputs)
        }
        images = [v for v in values if len(v.shape) > 2 and _has_size_of(v, window)]
        nbytes = sum(math.prod(v.shape[1:]) * v.dtype.itemsize for v in images)
        fitting = height * (plan.target.l2 * 3 // 4) // nbytes
        overlap = window.reach[0] - window.stride[0]
        least = at_least(ceil_div(_LEAST_PIXELS, math.prod(row)), _ROWS_PER_OVERLAP * overlap)
        return at_least(fitting, least)


def _has_size_of(value: Value, window: Window) -> bool:
    """Whether it is an image on either side of the window."""
    return any(
        all(map(always_equal, value.shape[2:], side)) for side in (window.size, window.output)
    )


def image_to_weight_ratio(node: Node) -> int:
    """For a weight gradient: the size of one image of each operand, over the weight's size."""
    return sum(math.prod(v.shape[1:]) for v in node.operands) // math.prod(node.output.shape)
