"""Lists the files that make up a model, so that nothing writes over them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import TensorProto

from weldnn.onnx.read.reader import parse_model


def model_files(path: Path) -> Iterator[Path]:
    """The model's own file, and that of each tensor with external data, used or not."""
    yield path
    pending: list[Any] = [parse_model(path)[0]]
    while pending:
        message = pending.pop()
        if isinstance(message, TensorProto):
            yield from (path.parent / e.value for e in message.external_data if e.key == "location")
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value
