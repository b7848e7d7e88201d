"""Memory as Linux counts it."""

import re
from pathlib import Path


def megabytes(field: str, process: int | str = "self") -> float:
    """`VmRSS` is what is resident now, and `VmHWM` the most that ever was."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 / 1e6
