"""Gives values a place and a layout, and collects the steps that operations emit.

A layout is just strides. Each operation asks for the one it needs and gets a reorder only if the
value has another, so channels-last spreads from the convolutions to everything between them.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, INT64, DType
from weldnn.core.sizes.trace import value_of
from weldnn.core.stored.derivations import derived
from weldnn.core.target import Target
from weldnn.graph.ir import Node, Op, Value
from weldnn.graph.store import Derived, Store
from weldnn.kernels.common.schedule import Packing, Schedule
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, constant, external, temporary
from weldnn.runtime.memory import Slabs
from weldnn.runtime.regions import merge_axes, strides_in_order


@dataclass(frozen=True)
class Entry:
    """One line of a plan's explanation."""

    name: str
    kernel: str
    shape: Shape
    layout: str
    fused: tuple[str, ...]
    flops: int
    """As the definition counts them, so that Winograd can pass the processor's peak."""
    nbytes: int
    steps: int
    packs: bool = False
    """Whether it packs weights."""
    types: str = ""
    """Of the tensor that it mainly reads and, if that differs, of its result."""


class Interlude(NamedTuple):
    """Python that runs between two steps of a training plan, on a dense temporary."""

    before: int
    function: Callable[[Array], None]
    region: Region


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
    def __init__(self, target: Target, store: Store, disabled: frozenset[str]) -> None:
        self.target, self.disabled = target.without_amx() if "amx" in disabled else target, disabled
        self.steps: list[Step] = []
        self.entries: list[Entry] = []
        self.held: list[Derived] = []
        self.own_bytes = 0
        """The size of the constants that were made for this plan, and are not in the store."""
        self.placements: dict[Value, Callable[[Shape], Region]] = {}
        """Where a value had best be written, given the axis order that its producer wants."""
        self.prepacked: dict[Value, dict[Packing, Region]] = {}
        """The weights that each run brings already packed, with the packings that are asked for."""
        self.interludes: list[Interlude] = []
        self.faults: dict[str, Region] = {}
        self.has_state = False
        """Whether a run changes a constant."""
        self._store, self._slabs = store, Slabs()
        self._regions: dict[Value, list[Region]] = {}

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
        order, known = tuple(order), self._regions.get(value, [])
        for region in known:
            if _lies_in(region, order, dense):
                return region
        if value.data is not None:
            region = self._copy_of_constant(value, order)
        else:
            region = _new_region(value, order)
            self.copy(value, self.read(value), region)
        self._regions[value] = [*known, region]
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
        """Constants are packed once for all plans. Other weights are packed in each run."""
        if weight in self.prepacked:
            return self.prepacked[weight].setdefault(packing, external(packing.shape, dtype))
        if weight.data is not None and (gain is None or gain.data is not None):
            arrays = [weight.data, gain.data if gain else None]
            self.held.append(self._store.prepack(packing, arrays, self.target, self._slabs, dtype))
            return constant(self.held[-1].arrays[0])
        packed = temporary(packing.shape, dtype)
        steps = packing.steps(
            self.read(weight), gain and self.read(gain), packed, target=self.target
        )
        self._record("", "pack", steps, packed, 2 * packed.nbytes, packs=True)
        return packed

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
        self._record(name, kernel, steps, result, moved, node.fused, flops, source=source)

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
        fused: tuple[str, ...] = (),
        flops: int = 0,
        packs: bool = False,
        source: DType | None = None,
    ) -> None:
        shape = tuple(map(value_of, result.shape))  # what only describes leaves no guards
        layout = _layout_name(result.restrided(shape, [*map(value_of, result.strides)]))
        flops, nbytes = value_of(flops), value_of(nbytes)
        types = _type_names(result.dtype if source is None else source, result.dtype)
        self.steps += steps
        self.entries.append(
            Entry(name, kernel, shape, layout, fused, flops, nbytes, len(steps), packs, types)
        )

    def _copy_of_constant(self, value: Value, order: Shape) -> Region:
        data = value.data
        assert data is not None, f"{value} is read before it is written"
        (copy,) = self.derive(
            order, [data], lambda: [derived(np.require, data.transpose(order), None, ["C", "A"])]
        )
        return constant(copy).restrided(value.shape, strides_in_order(value.shape, order))


def _new_region(value: Value, order: Shape) -> Region:
    strides = strides_in_order(value.shape, order)
    return temporary(value.shape, value.dtype).restrided(value.shape, strides)


def _lies_in(region: Region, order: Shape, dense: bool) -> bool:
    if region.size <= 1:
        return True
    ordered = region.transpose(*order)
    if dense:
        return merge_axes(ordered)[0].strides == (1,)
    (rows,) = merge_axes(ordered.restrided(ordered.shape[:-1], ordered.strides[:-1]))
    return ordered.has_adjacent_last_axis and rows.rank == 1


def _coincide(a: Region, b: Region) -> bool:
    same_steps = all(
        n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )
    return a.buffer is b.buffer and a.offset == b.offset and same_steps


@cache
def _type_names(source: DType, result: DType) -> str:
    return " → ".join(dict.fromkeys([source.name, result.name]))


def _layout_name(region: Region) -> str:
    if region.rank > 2 and _lies_in(region, channels_last(region.rank), dense=False):
        return "channels-last"
    return "plain" if _lies_in(region, tuple(range(region.rank)), dense=False) else "strided"
