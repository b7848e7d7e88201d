"""Rounding and splitting of whole numbers."""

from weldnn.core.sizes.size import Size
from weldnn.core.sizes.symbolic import at_least


def ceil_div(count: int, size: int) -> int:
    if isinstance(size, Size):  # these forms show a trace of sizes that the result is positive
        return 1 if count is size else (count - 1) // size + 1
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def even_share(count: int, limit: int) -> int:
    """The size of a piece when `count` is cut into the fewest equal pieces of at most `limit`."""
    return ceil_div(count, ceil_div(count, at_least(limit, 1)))


def trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1
