"""A command's result, as text and as JSON."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from weldnn.core.errors import printable


class Report(NamedTuple):
    text: str
    data: Mapping[str, object]
    passed: bool = True

    def as_text(self) -> str:
        return "\n".join(map(printable, self.text.split("\n")))

    def as_json(self) -> str:
        return json.dumps(_finite(self.data), indent=2)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
