"""Batch normalization of one shard of a batch, in halves between which shards exchange sums.

Images are dense and of one layout. Vectors are contiguous float32.
"""

import math
from collections.abc import Callable

import numpy as np

from weldnn.api.cache import cached
from weldnn.api.norm_program import choose_sweep
from weldnn.core.arrays import Array, Shape
from weldnn.core.layout import Layout
from weldnn.core.norm import NormProblem
from weldnn.kernels.norm.backward import gradient_coefficients_step, gradient_step, sums_step
from weldnn.kernels.norm.forward import (
    ChannelVectors,
    coefficients_step,
    merge_step,
    moments_step,
    normalize_step,
)
from weldnn.runtime import Program, Region, Step, empty, external, planning_target


class Shard:
    """Images come and go with their axes in memory order. A shard may be empty."""

    def __init__(self, shape: Shape, layout: Layout, epsilon: float) -> None:
        self._size, self._channels = shape[0] * math.prod(shape[2:]), shape[1]
        self._problem = NormProblem(shape if self._size else (1, shape[1]), layout, epsilon)
        self._sweep, self._epsilon = choose_sweep(self._problem, planning_target()), epsilon

    def moments(self, x: Array) -> Array:
        """For each channel, in float64: a count, a mean and a sum of squared deviations."""

        def steps(x: Region, merged: Region) -> list[Step]:
            parts = self._sweep.new_partials(3)
            return [moments_step(self._sweep, x, parts), merge_step(self._sweep, parts, merged)]

        merged = np.zeros((3, self._channels))
        if self._size:
            self._run(steps, x, merged)
        return merged

    def normalize(self, x: Array, moments: Array, scale: Array, shift: Array) -> Array:
        """By the moments of the whole batch."""
        sweep = self._sweep

        def steps(x: Region, y: Region, moments: Region, *vectors: Region) -> list[Step]:
            table = sweep.new_table()
            fill = coefficients_step(sweep, moments, ChannelVectors(*vectors), table, self._epsilon)
            return [fill, normalize_step(sweep, x, y, table)]

        y = empty(x.shape)
        if self._size:
            self._run(
                steps, x, y, moments[None], self._new_vector(), self._new_vector(), scale, shift
            )
        return y

    def sums(self, dy: Array, x: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
        """This shard's terms of the gradients of scale and shift."""
        sweep = self._sweep

        def steps(dy: Region, x: Region, *vectors: Region) -> list[Step]:
            mean, variance, dscale, dshift = vectors
            parts = sweep.new_partials(2)
            operands = ChannelVectors(mean, variance, dscale=dscale, dshift=dshift)
            merge = gradient_coefficients_step(sweep, parts, operands, None, self._epsilon)
            return [sums_step(sweep, dy, x, mean, parts), merge]

        dscale, dshift = self._new_vector(), self._new_vector()
        if self._size:
            self._run(steps, dy, x, mean, variance, dscale, dshift)
        return dscale, dshift

    def gradient(
        self,
        dy: Array,
        x: Array,
        scale: Array,
        mean: Array,
        variance: Array,
        sums: Array,
        size: int,
    ) -> Array:
        """dx, from the `sums` of a whole batch that has `size` values in each channel."""
        sweep = self._sweep

        def steps(dy: Region, x: Region, dx: Region, *vectors: Region) -> list[Step]:
            mean, variance, scale, sums = vectors
            table = sweep.new_table()
            operands = ChannelVectors(mean, variance, scale, dscale=sums[0], dshift=sums[1])
            fill = gradient_coefficients_step(sweep, None, operands, table, self._epsilon)
            return [fill, gradient_step(sweep, dy, x, dx, table)]

        dx = empty(x.shape)
        if self._size:
            share = sums * np.float32(self._size / size)  # the kernel divides by the shard's size
            self._run(steps, dy, x, dx, mean, variance, scale, share)
        return dx

    def _new_vector(self) -> Array:
        return np.zeros(self._channels, np.float32)

    def _run(self, make_steps: Callable[..., list[Step]], *arrays: Array) -> None:
        def make() -> Program:
            regions = [external(array.shape, array.dtype) for array in arrays]
            return Program(make_steps(*regions), regions)

        key = make_steps.__qualname__, self._problem, *(array.shape for array in arrays)
        cached(key, make).run(*arrays)
