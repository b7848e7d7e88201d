"""A model file's path and contents, read once so that later changes to it do not matter."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from weldnn.core.errors import ModelError
from weldnn.core.system.snapshot import Snapshot

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_FILE_BYTES = 2**31 - 1
"""Protocol buffers' own limit. External data has none."""


class Snapshots(dict[str, Snapshot]):
    """A model's files by location, each taken when it is first asked for. Its own has none."""

    def __init__(self, path: Path) -> None:
        super().__init__({"": Snapshot(path)})
        self._path = path

    def __missing__(self, location: str) -> Snapshot:
        return self.setdefault(location, Snapshot(data_path(self._path, location)))


@dataclass
class ModelFile:
    path: Path
    contents: bytes | memoryview | ModelProto
    """A `ModelProto` if options have changed the model since it was read."""
    snapshots: Snapshots | None = None
    """If the model's plans may be saved. External data is then read through them too."""


def read_file(name: str | PathLike[str], *, takes_snapshots: bool = False) -> ModelFile:
    path = Path(name)
    check_length(repr(str(path)), path.stat().st_size)
    if not takes_snapshots:
        return ModelFile(path, path.read_bytes())
    snapshots = Snapshots(path)
    return ModelFile(path, memoryview(snapshots[""].contents), snapshots)


def data_path(model: Path, location: str) -> Path:
    """A file of external data. It must exist, in the model's folder."""
    folder = model.parent
    path = (folder / location).resolve()
    # A download cache may keep both files as links into one other folder.
    if not any(map(path.is_relative_to, (folder.resolve(), model.resolve().parent))):
        raise ModelError(f"its external data {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its external data {location!r} is missing from {str(folder)!r}")
    return path


def check_length(subject: str, length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise ModelError(f"{subject} has {length:,} bytes, past the limit of {MAX_FILE_BYTES:,}")
