"""Gives values a place and a layout, and collects the steps that operations emit.

A layout is just strides. Each operation asks for the one it needs and gets a reorder only if the
value has another, so channels-last spreads from the convolutions to everything between them.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, INT64, DType
from weldnn.core.sizes.size import value_of
from weldnn.core.sizes.symbolic import always_equal, known
from weldnn.core.stored.derivations import copied
from weldnn.core.target import Target
from weldnn.graph.ir import Node, Op, Value
from weldnn.kernels.common.schedule import Packing, Schedule
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, constant, external, temporary
from weldnn.runtime.assembly import buffers_of
from weldnn.runtime.plan import Entry
from weldnn.runtime.regions import Buffer, merge_axes, strides_in_order
from weldnn.runtime.store import Derived, Store


class KernelOp(Op):
    """An operation that can run. The others have to be rewritten by a pass."""

    def choose(self, plan: Lowering, node: Node) -> Schedule | None:
        """What becomes `node.schedule`."""
        return None

    @abstractmethod
    def lower(self, plan: Lowering, node: Node) -> None:
        """Emit the steps. Never called when every output is empty."""


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


class Lowering:
    def __init__(
        self, target: Target, store: Store, disabled: frozenset[str] = frozenset()
    ) -> None:
        target = target.without_amx() if "amx" in disabled else target
        target = target._replace(skips_zeros=False) if "skip_zeros" in disabled else target
        self.target, self.disabled = target, disabled
        self.steps: list[Step] = []
        self.entries: list[Entry] = []
        self.preparations: list[tuple[str | None, list[Step]]] = [(None, [])]
        """The parts of the prepare phase, with their recipes. The first is this plan's alone."""
        self.weights: set[Buffer] = set()
        """The slots that seldom change."""
        self.held: list[Derived] = []
        self.placements: dict[Value, Callable[[Shape], Region]] = {}
        """Where a value had best be written, given the axis order that its producer wants."""
        self.faults: dict[str, Region] = {}
        self._store, self._is_preparing = store, False
        self._regions: dict[Value, list[Region]] = {}
        self._prepared: set[Buffer] = set()
        self._packed: dict[Hashable, Region] = {}

    def take_steps(self) -> list[Step]:
        """Those since the last call, which make up a phase."""
        steps, self.steps = self.steps, []
        return steps

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """The steps that are emitted within this, before any others, go to the prepare phase."""
        self._is_preparing = True
        yield
        self._is_preparing = False
        steps, self.entries = self.take_steps(), []
        self.preparations[0][1].extend(steps)
        self._prepared.update(buffers_of(steps))

    def bind(self, value: Value, region: Region) -> None:
        """Say that `value` is this region, as a view does without any step."""
        self._regions[value] = [region]

    def has_place(self, value: Value) -> bool:
        return value in self._regions

    def read(self, value: Value) -> Region:
        """The value as it lies, with any strides."""
        if value not in self._regions:
            self.bind(value, self._copy_of_constant(value, tuple(range(len(value.shape)))))
        return self._regions[value][0]

    def read_as(self, value: Value, order: Sequence[int], *, dense: bool = False) -> Region:
        """The value with its axes lying in `order`, slowest first. The region is not transposed.

        The fastest axis is adjacent, and the others merge into rows at one pitch. With `dense`,
        there is no gap between rows either.
        """
        order, copies = tuple(order), self._regions.get(value, [])
        for region in copies:
            if _lies_in(region, order, dense):
                return region
        if value.data is not None:
            region = self._copy_of_constant(value, order)
        else:
            region = _new_region(value, order)
            self.copy(value, self.read(value), region)
        self._regions[value] = [*copies, region]
        return region

    def read_rows(self, value: Value) -> Region:
        """The value with an adjacent last axis, and any other strides."""
        region = self.read(value)
        return region if region.has_adjacent_last_axis else self.read_as(value, range(region.rank))

    def write(self, value: Value, order: Sequence[int], *, dense: bool = False) -> Region:
        """A place for `value`, laid out as `read_as` describes."""
        order = tuple(order)
        region = self.placements[value](order) if value in self.placements else None
        if region is None or not _lies_in(region, order, dense):
            region = _new_region(value, order)
        self.bind(value, region)
        return region

    def shared_place(self, value: Value, order: Shape) -> Region:
        """The place of a value that several nodes fill. The first to ask sets its layout."""
        return self.read(value) if self.has_place(value) else self.write(value, order)

    def write_anyhow(self, value: Value) -> Region:
        """The value's placement whatever its strides, and without one a channels-last place."""
        order = channels_last(len(value.shape))
        if value not in self.placements:
            return self.write(value, order)
        self.bind(value, self.placements[value](order))
        return self.read(value)

    def read_image(self, value: Value, *, dense: bool = False) -> Region:
        """Channels-last, and transposed so: (batch, *spatial, channels)."""
        return self.read_as(value, channels_last(len(value.shape)), dense=dense).move_axis(1, -1)

    def write_image(self, value: Value) -> Region:
        return self.write(value, channels_last(len(value.shape))).move_axis(1, -1)

    def pack(
        self, packing: Packing, weight: Value, gain: Value | None = None, dtype: DType = FLOAT32
    ) -> Region:
        """Weights and constants are packed in the prepare phase, and others in each run."""
        values = [weight, gain] if gain else [weight]
        sources = [self.read(v) if v.data is None else constant(v.data) for v in values]
        is_given = [r.buffer in self.weights or r.buffer.array is not None for r in sources]
        views = [(r.offset, r.shape, r.strides, r.dtype.name) for r in sources]
        is_shared = all(is_given) and not self._is_preparing  # no part may depend on another
        recipe = repr((packing, dtype.name, self.target.isa, views)) if is_shared else None
        key = recipe, *(r.buffer if r.buffer.array is None else id(r.buffer.array) for r in sources)
        if recipe and key in self._packed:
            return self._packed[key]
        packed = self._packed[key] = temporary(packing.shape, dtype)
        steps = packing.steps(sources[0], sources[1] if gain else None, packed, target=self.target)
        if recipe:
            self.preparations.append((recipe, steps))
        elif all(
            given or r.buffer in self._prepared for given, r in zip(is_given, sources, strict=True)
        ):
            self.preparations[0][1].extend(steps)
        else:
            self._record("", "pack", steps, packed, 2 * packed.nbytes)
        return packed

    def packs_in_each_run(self, *values: Value | None) -> bool:
        """Whether a packing of these values has to be made anew in each run."""
        buffers = {self.read(value).buffer for value in values if value and value.data is None}
        return any(
            not (b in self.weights or b in self._prepared or b.array is not None) for b in buffers
        )

    def derive(
        self, key: Hashable, sources: Sequence[Array | None], make: Callable[[], Sequence[Array]]
    ) -> Sequence[Array]:
        self.held.append(self._store.derive(key, sources, make))
        return self.held[-1].arrays

    def fault(self, message: str) -> Region:
        """Two words in which a kernel reports bad data, such as an index out of range.

        It stores a 1 and the offending number, and goes on with something harmless. After the run
        the plan raises ArgumentError, with that number at the end of the message.
        """
        return self.faults.setdefault(message, external((2,), INT64))

    def emit(self, node: Node, kernel: str, steps: Sequence[Step], *, flops: int = 0) -> None:
        """Add a node's steps, after its outputs have been given their places."""
        moved = sum(value.nbytes for value in (*node.operands, *node.outputs))
        name, result = node.name or node.output.name, self.read(node.output)
        computed = [value for value in node.operands if value.data is None]
        source = computed[0].dtype if computed else None
        self._record(name, kernel, steps, result, moved, flops, source)
        self.entries[-1] = self.entries[-1]._replace(fused=node.fused, notes=node.notes)

    def add_note(self, note: str) -> None:
        """To the latest entry of the plan's explanation."""
        self.entries[-1] = self.entries[-1]._replace(notes=(*self.entries[-1].notes, note))

    def copy(self, value: Value, src: Region, dst: Region) -> None:
        """Bring `value` from `src` to `dst`, unless these are the same."""
        if not _coincide(src, dst):
            steps = reorder_steps(src, dst, self.target)
            self._record(value.name, "reorder", steps, dst, 2 * dst.nbytes)

    def _record(
        self,
        name: str,
        kernel: str,
        steps: Sequence[Step],
        result: Region,
        nbytes: int,
        flops: int = 0,
        source: DType | None = None,
    ) -> None:
        shape = tuple(map(value_of, result.shape))  # what only describes leaves no guards
        layout = _layout_name(result.restrided(shape, [*map(value_of, result.strides)]))
        flops, nbytes = value_of(flops), value_of(nbytes)
        types = _type_names(result.dtype if source is None else source, result.dtype)
        self.steps += steps
        self.entries.append(
            Entry(name, kernel, shape, layout, types, (), (), flops, nbytes, len(steps))
        )

    def _copy_of_constant(self, value: Value, order: Shape) -> Region:
        data = value.data
        assert data is not None, f"{value} is read before it is written"
        ordered = data.transpose(order)
        (copy,) = self.derive(
            order, [data], lambda: [copied(np.require(ordered, None, ["C", "A"]), ordered)]
        )
        return constant(copy).restrided(value.shape, strides_in_order(value.shape, order))


def _new_region(value: Value, order: Shape) -> Region:
    strides = strides_in_order(value.shape, order)
    return temporary(value.shape, value.dtype).restrided(value.shape, strides)


def _lies_in(region: Region, order: Shape, dense: bool) -> bool:
    if known(region.size) in {0, 1}:
        return True
    ordered = region.transpose(*order)
    if dense:
        return [*map(known, merge_axes(ordered)[0].strides)] == [1]
    (rows,) = merge_axes(ordered.restrided(ordered.shape[:-1], ordered.strides[:-1]))
    return ordered.has_adjacent_last_axis and rows.rank == 1


def _coincide(a: Region, b: Region) -> bool:
    same_steps = all(
        known(n) == 1 or always_equal(s, t)
        for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )
    return a.buffer is b.buffer and always_equal(a.offset, b.offset) and same_steps


@cache
def _type_names(source: DType, result: DType) -> str:
    return " → ".join(dict.fromkeys([source.name, result.name]))


def _layout_name(region: Region) -> str:
    if region.rank > 2 and _lies_in(region, channels_last(region.rank), dense=False):
        return "channels-last"
    return "plain" if _lies_in(region, tuple(range(region.rank)), dense=False) else "strided"
