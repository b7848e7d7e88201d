"""The log that `WELDNN_VERBOSE` turns on."""

import os
import sys

from weldnn.core.errors import printable


def is_verbose() -> bool:
    return os.environ.get("WELDNN_VERBOSE", "0") not in {"", "0"}


def log_primitive(problem: object, kernel: str) -> None:
    """One line for each primitive planned. `str(problem)` is enough to replay it."""
    if is_verbose():
        print(printable(f"weldnn: {problem}  # {kernel}"), file=sys.stderr)
