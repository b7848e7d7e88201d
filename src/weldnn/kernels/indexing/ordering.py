"""Finds the best elements of a row, in order. Of equal ones, the earlier comes first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.dtype import DType
from weldnn.core.target import Target
from weldnn.jit import I64, Index, Kernel, Type, Value, View, constant, minimum, select
from weldnn.jit.vectors import count_lanes
from weldnn.kernels.indexing.lanes import among_first, lane_numbers, true_lanes
from weldnn.runtime import scratch

_DIGIT_BITS = 8
_MOST_VECTORS_RANKED = 8  # beyond, comparing all pairs costs more than a radix sort


def key_type(element: Type) -> Type:
    return Type("uint", max(element.bits, 32))


def worst_key(element: Type) -> Value:
    return constant(-1, key_type(element))


def sort_key(x: Value, *, largest: bool, nan_first: bool) -> Value:
    """An unsigned key that is smaller for a better element. +0 and -0 have the same key."""
    unsigned = key_type(x.type)
    signed, sign = unsigned._replace(kind="int"), 1 << unsigned.bits - 1
    if x.type.is_float:
        bits = x.bits_as(signed)  # as floats, subnormal numbers would all count as zero
        key = select(bits < 0, -bits, bits | -sign).to(unsigned)
        return select(x.is_nan(), 0 if nan_first else -1, ~key if largest else key)
    key = x.to(unsigned) ^ (sign if x.type.kind == "int" else 0)
    return ~key if largest else key


class SortBuffers(NamedTuple):
    """Double buffers for sorting, each of two rows: regions in a step, and views in a kernel."""

    keys: Any
    indices: Any

    @staticmethod
    def of(size: int, dtype: DType, target: Target) -> "SortBuffers":
        shape = (2, size + target.lanes)
        return SortBuffers(scratch(shape, f"u{max(dtype.itemsize, 4)}"), scratch(shape, np.int64))


def best_first(
    k: Kernel,
    row: View,
    key: Callable[[Value], Value],
    wanted: Value,
    limit: Value,
    buffers: SortBuffers,
) -> View:
    """The indices of the `wanted` best elements in order, among those with keys up to `limit`.

    A first pass finds a bound that few other elements meet, so that only those need sorting.
    """
    size, bound = row.shape[0], k.var(limit)
    groups = (2 * wanted + k.lanes - 1) // k.lanes * k.lanes
    with k.when(size > 2 * groups):
        bound.value = minimum(limit, _bound(k, row, key, wanted, groups, buffers))
    found = k.var(0)
    for start, count in k.vectors(size):
        keys = key(row[start].load(count))
        # Once there are enough, later elements must beat the bound, so that ties do not pile up.
        passes = (keys < bound.value) | keys.equals(bound.value) & (found.value < wanted)
        for lane in true_lanes(k, among_first(passes, count)):
            buffers.keys[0, found.value].store(key(row[start + lane].scalar()))
            buffers.indices[0, found.value].store(start + lane)
            found.value += 1
    side = _sort(k, buffers, found.value)
    return buffers.indices[side, : minimum(found.value, wanted)]  # type: ignore[no-any-return]


def _bound(
    k: Kernel,
    row: View,
    key: Callable[[Value], Value],
    wanted: Value,
    groups: Value,
    buffers: SortBuffers,
) -> Value:
    """A key that `wanted` elements reach: the `wanted`th best of the best keys of `groups`."""
    bests, whole = buffers.keys[0], row.shape[0] // k.lanes * k.lanes
    for group in k.loop(0, groups, k.lanes):
        bests[group].store(key(row[group].load()))
    for start in k.loop(groups, whole, groups):
        for group in k.loop(0, minimum(groups, whole - start), k.lanes):
            bests[group].store(minimum(bests[group].load(), key(row[start + group].load())))
    return buffers.keys[_sort(k, buffers, groups), wanted - 1].scalar()  # type: ignore[no-any-return]


def _sort(k: Kernel, buffers: SortBuffers, count: Value) -> Value:
    """A stable sort of the first row's entries. Returns the row that then has them."""
    side = k.var(0)
    for is_short in k.branch(count <= _MOST_VECTORS_RANKED * k.lanes):
        if is_short:
            _sort_by_rank(k, buffers, count)
            side.value = 1
        else:
            for shift in k.loop(0, buffers.keys.element.bits, _DIGIT_BITS):
                side.value = _sort_by_digit(k, buffers, count, side.value, shift)
    return side.value


def _sort_by_rank(k: Kernel, buffers: SortBuffers, count: Value) -> None:
    keys = buffers.keys[0]
    keys[count].store(worst_key(keys.element).splat(k.lanes))
    for i in k.loop(count):
        own, rank = keys[i].scalar(), k.var(0)
        for start in k.loop(0, count, k.lanes):
            others, is_earlier = keys[start].load(), lane_numbers(k) < i - start
            rank.value += count_lanes((others < own) | others.equals(own) & is_earlier)
        _move(buffers, 0, i, rank.value)


def _sort_by_digit(
    k: Kernel, buffers: SortBuffers, count: Value, side: Value, shift: Value
) -> Value:
    """One pass of a radix sort, which moves nothing if all have the same digit."""
    radix, keys = 1 << _DIGIT_BITS, buffers.keys[side]
    starts, total = k.local(radix, element=I64), k.var(0)

    def bucket(i: Index) -> View:
        return starts[keys[i].scalar().to(I64) >> shift & radix - 1]

    for digit in k.loop(0, radix, k.lanes):
        starts[digit].store(k.zeros(I64))
    for i in k.loop(count):
        bucket(i).store(bucket(i).scalar() + 1)
    with k.when(differ := bucket(0).scalar() < count):
        for digit in k.loop(radix):
            members = starts[digit].scalar()
            starts[digit].store(total.value)
            total.value += members
        for i in k.loop(count):
            position = bucket(i).scalar()
            bucket(i).store(position + 1)
            _move(buffers, side, i, position)
    return side ^ differ.to(I64)


def _move(buffers: SortBuffers, side: Index, old: Value, new: Value) -> None:
    for view in buffers:
        view[1 - side, new].store(view[side, old].scalar())
