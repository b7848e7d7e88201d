"""A model file's path and contents, read once so that later changes to it do not matter."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from weldnn.core.errors import ModelError

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_FILE_BYTES = 2**31 - 1
"""Protocol buffers' own limit. External data has none."""


@dataclass
class ModelFile:
    path: Path
    contents: bytes | ModelProto
    """A `ModelProto` if options have changed the model since it was read."""
    has_external_data: bool = False
    """Set once reading the model has opened another file."""


def read_file(name: str | PathLike[str]) -> ModelFile:
    path = Path(name)
    check_length(repr(str(path)), path.stat().st_size)
    return ModelFile(path, path.read_bytes())


def check_length(subject: str, length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise ModelError(f"{subject} has {length:,} bytes, past the limit of {MAX_FILE_BYTES:,}")
