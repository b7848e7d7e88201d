"""Non-maximum suppression. Each box, best first, is compared with the kept boxes by vectors."""

from functools import partial

import numpy as np

from weldnn.core.dtype import FLOAT32
from weldnn.core.target import Target
from weldnn.jit import F32, Kernel, Value, View, maximum, minimum
from weldnn.jit.vectors import any_lane
from weldnn.kernels.indexing.lanes import lane_numbers
from weldnn.kernels.indexing.ordering import SortBuffers, best_first, sort_key, worst_key
from weldnn.runtime import Region, Step, kernel, scratch, temporary

_key = partial(sort_key, largest=True, nan_first=False)
_GROWTH = 8  # each time the sorted boxes run out, this many times as many are sorted


@kernel
def suppress(
    k: Kernel,
    boxes: View,
    scores: View,
    picks: View,
    counts: View,
    buffers: SortBuffers,
    kept: View,
    most_overlap: Value,
    least_score: Value | None,
    *,
    centred: bool,
) -> None:
    """An item is one class of one image. Only as many boxes are sorted as seem to be needed."""
    size, most = scores.shape[2], picks.shape[2]
    limit = worst_key(F32) if least_score is None else _key(least_score) - 1
    for image, kind in k.work(*counts.shape):
        count, seen, wanted = k.var(0), k.var(0), k.var(most)
        with k.repeat() as finish_if:
            wanted.value = minimum(wanted.value * _GROWTH, size)
            order = best_first(k, scores[image, kind], _key, wanted.value, limit, buffers)
            with k.repeat() as leave_if:
                leave_if((seen.value >= order.shape[0]) | count.value.equals(most))
                index = order[seen.value].scalar()
                box = _corners(boxes[image, index], centred)
                with k.when(~_is_covered(k, box, kept, count.value, most_overlap)):
                    for row, number in enumerate(box):
                        kept[row, count.value].store(number)
                    picks[image, kind, count.value].store(index)
                    count.value += 1
                seen.value += 1
            finish_if(count.value.equals(most) | (seen.value < wanted.value) | (seen.value >= size))
        counts[image, kind].store(count.value)


def _corners(box: View, centred: bool) -> list[Value]:
    """A box's low corner, followed by its high one."""
    a, b, c, d = (box[i].scalar() for i in range(4))
    if centred:
        return [a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5]
    return [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]


def _is_covered(k: Kernel, box: list[Value], kept: View, count: Value, most: Value) -> Value:
    left, top, right, bottom = box
    area = (right - left) * (bottom - top)
    start, covered = k.var(0), k.var(count < 0)
    with k.repeat() as leave_if:
        leave_if(start.value >= count)
        lefts, tops, rights, bottoms = (kept[row, start.value].load() for row in range(4))
        touches = (lefts < right) & (rights > left) & (tops < bottom) & (bottoms > top)
        with k.when(any_lane(touches)):
            width = minimum(rights, right) - maximum(lefts, left)
            height = minimum(bottoms, bottom) - maximum(tops, top)
            shared = width * height
            overlap = shared / ((rights - lefts) * (bottoms - tops) + area - shared)
            is_kept = lane_numbers(k) < count - start.value
            covered.value = any_lane(
                touches & is_kept & (minimum(width, height) > 0) & (overlap > most)
            )
            leave_if(covered.value)
        start.value += k.lanes
    return covered.value


@kernel
def list_picks(k: Kernel, picks: View, counts: View, dst: View, length: View) -> None:
    """One item, which writes a row of image, class and box for each pick."""
    total = k.var(0)
    for image in k.loop(counts.shape[0]):
        for kind in k.loop(counts.shape[1]):
            for i in k.loop(counts[image, kind].scalar()):
                for column, number in enumerate((image, kind, picks[image, kind, i].scalar())):
                    dst[total.value, column].store(number)
                total.value += 1
    length.store(total.value)


def suppression_steps(
    boxes: Region,
    scores: Region,
    dst: Region,
    length: Region,
    thresholds: tuple[float, float | None],
    target: Target,
    *,
    centred: bool,
) -> list[Step]:
    """`scores` has an adjacent last axis. `dst` has the same, positive room for each class."""
    images, kinds, size = scores.shape
    most = dst.shape[0] // (images * kinds)
    picks, counts = temporary((images, kinds, most), np.int64), temporary((images, kinds), np.int64)
    buffers, kept = (
        SortBuffers.of(size, FLOAT32, target),
        scratch((4, most + target.lanes), FLOAT32),
    )
    step = suppress(boxes, scores, picks, counts, buffers, kept, *thresholds, centred=centred)
    return [
        step.over(images * kinds, cycles=200 + 4 * size),
        list_picks(picks, counts, dst, length),
    ]
