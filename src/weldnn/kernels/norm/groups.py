"""What group norm adds to the sweeps: it pools each image's per-channel results over a group.

After Wu and He, "Group Normalization" (2018). Every channel gets a copy of its group's result, so
the sweeps need not know of groups.
"""

from collections.abc import Callable, Sequence

from weldnn.jit import F32, F64, Index, Kernel, Value, View, reduce_lanes
from weldnn.jit.values import as_value
from weldnn.jit.vectors import fill_tail
from weldnn.runtime import Region, Step, kernel


@kernel
def pool_moments(k: Kernel, mean: View, variance: View) -> None:
    """Replace each channel's mean and variance by its group's. Both are [group, channel]."""
    size = mean.shape[1]

    def pool(means: View, variances: View) -> None:
        center = _average(k, size, lambda c, n: means[c].load(n).to(F64))

        def spread(c: Index, n: Index) -> Value:
            distance = means[c].load(n).to(F64) - center
            return variances[c].load(n).to(F64) + distance * distance

        _fill(k, variances, _average(k, size, spread))
        _fill(k, means, center)

    for (group,) in k.work(mean.shape[0]):
        pool(mean[group], variance[group])


@kernel
def pool_sums(k: Kernel, sums: Sequence[View], scale: View | None, pooled: Sequence[View]) -> None:
    """Give each channel its group's average of `scale * sums`. All are [group, channel]."""

    def pool(group: Value, source: View, target: View) -> None:
        def scaled(c: Index, n: Index) -> Value:
            term = source[group, c].load(n).to(F64)
            return term * scale[group, c].load(n).to(F64) if scale else term

        _fill(k, target[group], _average(k, source.shape[1], scaled))

    for (group,) in k.work(sums[0].shape[0]):
        for source, target in zip(sums, pooled, strict=True):
            pool(group, source, target)


def _average(k: Kernel, size: Index, terms: Callable[[Index, Index], Value]) -> Value:
    total = k.var(k.zeros(F64))
    for c, count in k.vectors(size):
        total.value += fill_tail(terms(c, count), count, 0.0)
    return reduce_lanes(total.value) / as_value(size).to(F64)


def _fill(k: Kernel, row: View, value: Value) -> None:
    for c, count in k.vectors(row.shape[0]):
        row[c].store(value.to(F32).splat(k.lanes), count)


def pool_moments_step(mean: Region, variance: Region, size: int) -> Step:
    """The vectors have an entry for each channel of each image, and a group has `size` of them."""
    step = pool_moments(_by_group(mean, size), _by_group(variance, size))
    return step.over(mean.shape[0] // size, cycles=60 + size)


def pool_sums_step(
    sums: Sequence[Region], scale: Region | None, pooled: Sequence[Region], size: int
) -> Step:
    sources, targets = ([_by_group(vector, size) for vector in side] for side in (sums, pooled))
    step = pool_sums(sources, scale and _by_group(scale, size), targets)
    return step.over(sums[0].shape[0] // size, cycles=60 + size)


def _by_group(vector: Region, size: int) -> Region:
    return vector.restrided((vector.shape[0] // size, size), (size, 1))
