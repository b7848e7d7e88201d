"""Applies an epilogue to sums while they are still in registers."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from weldnn.core.epilogue import Epilogue, Requantization
from weldnn.jit import F32, Accumulators, Index, Kernel, Value, View, shuffle
from weldnn.jit.integers import bounded, nearest_words, rounded
from weldnn.jit.vectors import concatenate
from weldnn.kernels.common.formula import activate, prelu


class Destination(NamedTuple):
    """The output pixels of some sums, with the epilogue to apply on the way there."""

    epilogue: Epilogue[View]
    pixels: Sequence[Sequence[View]]
    """[tensor, pixel]: for each of `epilogue.images`, views that start at channel `first`."""
    first: Index = 0

    def store(self, sums: Sequence[Value], c: Index, count: Index) -> None:
        """Store one vector of sums for each pixel, as `count` channels from `first + c` on."""
        loaded = self._with_vectors_loaded(c, count)
        for pixels in _batches(range(len(sums)), in_pairs=bool(self._requantization.bounds)):
            results = self._packed([self._result(sums[p], loaded, p, c, count) for p in pixels])
            for p, lanes in zip(pixels, _halves(sums[0].type.lanes), strict=False):
                part = shuffle(results, lanes) if len(pixels) > 1 else results
                self.pixels[-1][p][c].store(part, count)

    def store_microtile(self, k: Kernel, acc: Accumulators, channels: Index) -> None:
        """Store a microtile pixel by pixel, so that stores to a cache line are consecutive."""
        starts = range(0, acc.vectors * k.lanes, k.lanes)
        loaded = [self._with_vectors_loaded(c, channels - c) for c in starts]
        in_pairs = bool(self._requantization.bounds) or self.pixels[-1][0].element.is_half
        for p, vectors in product(range(acc.pixels), _batches(range(acc.vectors), in_pairs)):
            results = [
                self._result(acc[p, v], loaded[v], p, starts[v], channels - starts[v])
                for v in vectors
            ]
            c = starts[vectors[0]]
            self.pixels[-1][p][c].store(self._packed(results), channels - c)

    @property
    def _requantization(self) -> Requantization:
        return self.epilogue.requantization or Requantization()

    def _with_vectors_loaded(self, c: Index, count: Index) -> Epilogue[Any]:
        return self.epilogue.with_vectors(lambda vector: vector[self.first :][c].load(count))

    def _result(self, total: Value, loaded: Epilogue[Any], p: int, c: Index, count: Index) -> Value:
        scales = self._requantization
        if loaded.offset is not None:
            total += loaded.offset.to(total.type)
        if loaded.gain is not None:
            total = total.to(F32) * loaded.gain
        if loaded.bias is not None:
            total += loaded.bias
        if scales.inner_bounds:
            total = _scaled(rounded(bounded(total, *scales.inner_bounds)), scales.inner_scale)
        for addends in self.pixels[:-1]:
            term = addends[p][c].load(count).to(F32)
            term = term if scales.add_zero is None else term - scales.add_zero
            total += _scaled(term, scales.add_scale)
        if loaded.slope is None:
            return _scaled(activate(total, loaded.activation), scales.scale)
        return _scaled(prelu(total, loaded.slope), scales.scale)

    def _packed(self, results: Sequence[Value]) -> Value:
        bounds, zero = self._requantization.bounds, self._requantization.zero
        result = nearest_words(results, *bounds) if bounds else concatenate(results)
        element = self.pixels[-1][0].element
        return result.to(element) if zero is None else result.to(element) + zero.to(element)


def _batches(indices: range, in_pairs: bool) -> list[range]:
    """The indices singly, or in pairs where two vectors are narrowed into one."""
    return [indices[first : first + 1 + in_pairs] for first in indices[:: 1 + in_pairs]]


def _halves(lanes: int) -> tuple[range, range]:
    return range(lanes), range(lanes, 2 * lanes)


def _scaled(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor
