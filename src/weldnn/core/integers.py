"""Rounding and splitting of whole numbers."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def even_share(count: int, limit: int) -> int:
    """The size of a piece when `count` is cut into the fewest equal pieces of at most `limit`."""
    return ceil_div(count, ceil_div(count, max(limit, 1)))
