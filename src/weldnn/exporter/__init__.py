"""Exports a model for C programs: a header, an object file and packed weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, BinaryIO

from weldnn.core.concurrency.imports import import_whole

if TYPE_CHECKING:
    from onnx import ModelProto

    from weldnn.api.model.model import Model


def export(
    model: str | PathLike[str] | bytes | BinaryIO | ModelProto | Model,
    output: str | PathLike[str],
    shapes: Mapping[str, Sequence[int | range | str | tuple[str, range] | None]] | None = None,
    *,
    isa: str | None = None,
    target: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    disable: str | Iterable[str] = (),
) -> None:
    """Write `output` with the endings .h, .o and .weights. Its name is the C functions' prefix.

    `shapes` fixes the open sizes of the inputs that it names, or gives them ranges, names or both.
    Sizes of one name are one size in C. `isa` and `target` choose another processor than this
    one, and work is cut for `threads` threads.
    `precision` and `disable` are as for `load`, and a `Model` brings its own.
    """
    import_whole("weldnn.exporter.job")
    from weldnn.exporter.job import Export

    Export(model, output, isa, target, threads, precision, disable).write(shapes or {})
