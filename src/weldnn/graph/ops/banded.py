"""The protocol of operations that can work on a band: some rows of every image.

With it, one implementation runs on whole images, in a chain, or in a sliced group.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import ClassVar, NamedTuple

from weldnn.core.sizes.symbolic import Span, always_equal
from weldnn.core.window import Window
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.runtime import Region, Step


class Banding(NamedTuple):
    """How an image is cut into bands, which an operation that sums over them must know."""

    bands: int
    items: int
    """The number of work items for each image. Each has consecutive bands."""


class Band(NamedTuple):
    """The rows that an operation is to work on, in every image. By default, all rows."""

    find: Callable[[Value, Span | None], Region]
    """Returns the given rows of a value, or all for None, as a channels-last region."""
    window: Window | None = None
    """The operation's window, cut to these rows."""
    reads: Span | None = None
    writes: Span | None = None
    rounds: int = 1
    """If more than 1, the batch size: the steps' items must then go through the images in order."""
    number: int = 0
    """The band's index in its image."""
    item: int = 0
    turn: int = 0
    """The index of its work item in the image, and its own among that item's bands."""
    streamed: frozenset[Value] = frozenset()
    """The results that are to be stored past the caches."""
    uncached: Sequence[Value] = ()
    """The images that come from memory, whose next rows are worth a prefetch."""

    def source(self, value: Value) -> Region:
        return self.find(value, self.reads)

    def result(self, value: Value) -> Region:
        return self.find(value, self.writes)


class Work(NamedTuple):
    """A planned operation. It gives the steps for any band, and those to run once around them."""

    name: str
    steps: Callable[[Band], list[Step]]
    flops: int = 0
    before: Sequence[Step] = ()
    after: Sequence[Step] = ()
    reads: Callable[[Region], bool] | None = None
    """Whether it can read an image with these strides. If None, pixels must lie at one pitch."""
    grain: int = 1
    """Its bands start at multiples of this."""

    def read(self, plan: Lowering, value: Value) -> Region:
        if not self.reads:
            return plan.read_image(value)
        src = plan.read(value).move_axis(1, -1)
        return src if self.reads(src) else plan.read_image(value, dense=src.has_adjacent_last_axis)


class BandOp(KernelOp):
    """An operation that can run band by band. Subclasses implement `work` instead of `lower`."""

    flows_backward: ClassVar[bool] = False
    """Whether it reads its window's output side, and writes the input side."""

    @abstractmethod
    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work: ...

    def band_window(self, node: Node) -> Window | None:
        """The window that relates its input rows to its output rows, or None to forbid bands."""
        return None

    def main_input(self, node: Node) -> Value:
        """The input that a chain feeds it band by band."""
        return node.operands[0]

    def lower(self, plan: Lowering, node: Node) -> None:
        work = self.work(plan, node)

        @cache
        def find(value: Value, _: Span | None) -> Region:
            return plan.write_image(value) if value in node.outputs else work.read(plan, value)

        steps = [*work.before, *work.steps(Band(find)), *work.after]
        plan.emit(node, work.name, steps, flops=work.flops)


def band_op(node: Node) -> BandOp:
    assert isinstance(node.op, BandOp)
    return node.op


def has_same_pixels(value: Value, image: Value) -> bool:
    """Whether they differ at most in their channels, at any sizes."""
    ours, theirs = (x.shape[:1] + x.shape[2:] for x in (value, image))
    return len(ours) == len(theirs) and all(map(always_equal, ours, theirs))


def rows_of(image: Region, rows: Span | None) -> Region:
    return image if rows is None else image.spanned(1, rows)
