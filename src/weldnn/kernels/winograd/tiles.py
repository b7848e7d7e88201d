"""Where Winograd's tiles lie, and which input pixels are under each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from weldnn.jit import Index, Kernel, Value, View, minimum
from weldnn.jit.kernel import unravel
from weldnn.kernels.common.windows import select_view
from weldnn.kernels.winograd.matrices import Axes

CHANNELS_AT_ONCE = 64


class Tiles(NamedTuple):
    """The tiles of a batch, numbered in row-major order.

    With dilation d, the pixels d apart form an image of their own, which has its own tiles.
    """

    grid: tuple[Index, Index, Index]
    dilation: tuple[Index, Index]

    def between(
        self, k: Kernel, start: Index, stop: Index, axes: Axes
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yield the number, image, and first output y and x of each existing tile in a range."""
        images, down, across = self.grid
        number = k.var(start)
        for image, *place in k.grid(self.grid, start, minimum(stop, images * down * across)):
            y, x = (
                _first_pixel(k, tile, step, axis.outputs)
                for tile, step, axis in zip(place, self.dilation, axes, strict=True)
            )
            yield number.value, image, y, x
            number.value += 1


def _first_pixel(k: Kernel, tile: Value, dilation: Index, outputs: int) -> Value:
    pixel = k.var(tile * outputs)
    with k.when(dilation > 1):  # avoid a division in the usual case
        whole, phase = unravel(tile, (0, dilation))
        pixel.value = whole * dilation * outputs + phase
    return pixel.value


class Patch(NamedTuple):
    """The pixels of an image under one tile."""

    image: View
    corner: tuple[Value, Value]
    dilation: tuple[Index, Index]
    padding: View
    zoom: Index = 0
    is_real: Value | bool = True
    """Whether the image exists. A volume's plane may be padding."""

    def cell(self, i: Index, j: Index, channel: Index = 0) -> View:
        """The pixel (i, j) of the tile from `channel` on, or the padding if it is outside."""
        return select_view(
            self.has(i, j), self.image[*self._position(i, j), channel:], self.padding
        )

    def has(self, i: Index, j: Index) -> Value:
        y, x = self._position(i, j)
        return y.within(self.image.shape[0]) & (x.within(self.image.shape[1]) & self.is_real)

    def _position(self, i: Index, j: Index) -> tuple[Value, Value]:
        y, x = self.corner[0] + i * self.dilation[0], self.corner[1] + j * self.dilation[1]
        return y >> self.zoom, x >> self.zoom


class TiledInput(NamedTuple):
    """The input that tiles are cut from: regions in a step, and views in its kernel."""

    images: Any
    """[image, y, x, channel], to be read as if upsampled by 2 ** `zoom`."""
    zoom: Index
    planes: tuple[Index, Index] | None
    """For a volume: the stride and the start that map an output plane to its input plane."""
    before: tuple[Index, ...]
    dilation: tuple[Index, ...]
    padding: Any

    def patch(self, image: Value, top: Value, left: Value, axes: Axes) -> Patch:
        """The inputs of the tile that starts at this output pixel."""
        image = image * self.planes[0] + self.planes[1] if self.planes else image
        is_real = image.within(self.images.shape[0]) if self.planes else True
        corner = top * axes[0].stride - self.before[0], left * axes[1].stride - self.before[1]
        dilation = self.dilation[0], self.dilation[1]
        return Patch(self.images[image], corner, dilation, self.padding, self.zoom, is_real)


def channel_runs(k: Kernel, channels: Index) -> Iterator[tuple[Value, Index]]:
    """The first channel and the length of each run that a transform takes at once."""
    for first in k.loop(0, channels, CHANNELS_AT_ONCE, never_empty=True):
        yield first, minimum(channels - first, CHANNELS_AT_ONCE)
