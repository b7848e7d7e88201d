"""Rows of figures as aligned text."""

from collections.abc import Mapping, Sequence

from weldnn.core.errors import printable

Row = Mapping[str, object]


def format_table(rows: Sequence[Row]) -> str:
    """Keys become headings. Text is aligned left, numbers right, and missing cells stay empty."""
    columns = []
    for heading in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(heading) for row in rows]
        cells = [heading, *map(format_cell, values)]
        align = str.ljust if any(isinstance(value, str | list) for value in values) else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def format_cell(value: object) -> str:
    """Three significant digits, with an exponent only for extreme values such as errors."""
    if isinstance(value, list):
        return ", ".join(map(format_cell, value))
    if not isinstance(value, float):
        return "" if value is None else printable(str(value))
    if value == 0:
        return "0"
    if not 1e-3 <= abs(value) < 1e9:
        return f"{value:.1e}"
    decimals = sum(abs(value) < limit for limit in (100, 10, 1))
    return f"{value:.{decimals}f}"
