"""How a tensor of shape (batch, channels, *spatial) lies in memory."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from weldnn.core.arrays import Shape, check_size
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.integers import ceil_div
from weldnn.core.window import whole_number

_TAG = re.compile(r"nc(w|hw|dhw)?((?P<block>8|16)c)?|n(?P<last>w|hw|dhw)c", re.IGNORECASE)


class Layout(Enum):
    """The order of a tensor in memory. `Layout("nChw8c")` reads the usual tags, of any rank."""

    CHANNELS_FIRST = "nchw"
    CHANNELS_LAST = "nhwc"
    BLOCKED_8 = "nChw8c"
    """(batch, channels / 8, *spatial, 8), with the last block padded."""
    BLOCKED_16 = "nChw16c"

    @classmethod
    def _missing_(cls, value: object) -> "Layout":
        tag = _TAG.fullmatch(value) if isinstance(value, str) else None
        if tag is None:
            raise ArgumentError(
                f"layout must be a Layout or a tag such as nchw, nhwc or nChw8c, got {value!r}"
            )
        if tag["block"]:
            return cls(f"nChw{tag['block']}c")
        return cls.CHANNELS_LAST if tag["last"] else cls.CHANNELS_FIRST

    @property
    def block(self) -> int | None:
        """Channels in a block, for the layouts that have blocks."""
        return {"nChw8c": 8, "nChw16c": 16}.get(self.value)


@dataclass(frozen=True, init=False)
class TensorDescriptor:
    """A float32 tensor's shape, always as (batch, channels, *spatial), and its layout."""

    shape: Shape
    layout: Layout

    def __init__(self, shape: Sequence[int], layout: Layout | str = Layout.CHANNELS_FIRST) -> None:
        if not isinstance(shape, Sequence):
            raise ArgumentTypeError(f"shape must be a sequence of whole numbers, got {shape!r}")
        shape, layout = tuple(whole_number("shape", n, least=0) for n in shape), Layout(layout)
        least = 1 if layout is Layout.CHANNELS_FIRST else 2
        if not least <= len(shape) <= 5:
            raise ArgumentError(f"shape must have {least} to 5 axes, got {shape}")
        check_size("the tensor", shape)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "layout", layout)

    @property
    def storage_shape(self) -> Shape:
        """The shape of the C-contiguous array that holds the tensor."""
        return storage_shape(self.shape, self.layout)

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.storage_shape)


def storage_shape(shape: Shape, layout: Layout) -> Shape:
    if layout is Layout.CHANNELS_FIRST:
        return shape
    batch, channels, *spatial = shape
    if block := layout.block:
        return (batch, ceil_div(channels, block), *spatial, block)
    return (batch, *spatial, channels)
