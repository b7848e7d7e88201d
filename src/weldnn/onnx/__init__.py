"""The ONNX front end. The onnx package is imported only once a model has to be read."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from weldnn.api.model.model import Model
from weldnn.api.model.run_options import is_onnx_runtimes
from weldnn.api.model.saved import InnerPlans, SavedPlans
from weldnn.api.model.source import ModelSource
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.stored.derivations import Journal
from weldnn.core.window import whole_number
from weldnn.graph.options import disabled_set, precision_type
from weldnn.onnx.file import ModelFile, read_file
from weldnn.onnx.options.overrides import Overrides, external_folder

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["load"]


def load(
    model: str | PathLike[str] | bytes | BinaryIO | ModelProto,
    sess_options: object = None,
    providers: object = None,
    provider_options: object = None,
    *,
    strict: bool = False,
    disable: str | Iterable[str] = (),
    threads: int | None = None,
    precision: str = "float32",
) -> Model:
    """Read an ONNX model from a path, from bytes or a binary file, or from a `ModelProto`.

    Operators without a kernel run in NumPy, with one warning; `strict` refuses
    them. `disable` names optimizations to turn off. The model runs on at most `threads` threads.
    `precision="bfloat16"` permits products of that type, where they are quicker.
    `sess_options` are ONNX Runtime's: what they replace in the model is replaced, and their
    `optimized_model_filepath` is written. The providers are accepted, and the CPU is used.
    """
    disabled = disabled_set(disable)
    precision_type(precision)  # before a large file is read
    threads = None if threads is None else whole_number("threads", threads, least=1)
    given: object = model
    if isinstance(model, str | PathLike):
        given = read_file(model, takes_snapshots="saved_plans" not in disabled)
    elif hasattr(model, "read"):
        given = model.read()
    overrides, folder, output_path = _read_options(sess_options, given)
    source = given
    if overrides or folder:
        proto, origin = import_whole("weldnn.onnx.options.editing").edited(given, overrides, folder)
        source = origin or proto
    loaded = _load(source, strict, disabled, threads, precision)
    if output_path:
        saving = import_whole("weldnn.onnx.options.saving")
        saving.save_model(Path(output_path), given, overrides, sess_options)
    return loaded


def _read_options(options: Any, model: object) -> tuple[Overrides, str, str]:
    """Return the options' overrides, their folder of external data and their output path."""
    if is_onnx_runtimes(options, "SessionOptions"):
        overrides, path = import_whole("weldnn.onnx.options.probe").read_back(options, model)
    elif isinstance(getattr(options, "_overrides", None), Overrides):  # those of weldnn.ort
        overrides, path = options._overrides, options.optimized_model_filepath
    else:
        return Overrides(), "", ""
    return overrides, external_folder(options), path


def _load(
    file: object, strict: bool, disabled: frozenset[str], threads: int | None, precision: str
) -> Model:
    """Make the `Model`. It gets saved plans only if it is a file that no option has changed."""
    if not (isinstance(file, ModelFile) and file.snapshots):
        return Model(_read(file, strict, disabled)[0], disabled, threads, precision)
    settings = strict, sorted(disabled), precision
    saved = SavedPlans(Journal(file.snapshots), settings, partial(_read, file, strict, disabled))
    return Model(saved.source(), disabled, threads, precision, saved)


def _read(
    model: object, strict: bool, disabled: frozenset[str], inner_plans: InnerPlans | None = None
) -> tuple[ModelSource, bool]:
    """The model's source, and whether reading it has warned."""
    import_whole("weldnn.onnx.partition.partitioner")
    import_whole("weldnn.onnx.read.reader")
    import_whole("weldnn.onnx.read.shapes")
    from weldnn.onnx.partition.partitioner import Partitioner
    from weldnn.onnx.read.reader import read_network
    from weldnn.onnx.read.shapes import inferred_outputs

    network = read_network(model)
    partitioner = Partitioner(network, strict, disabled, inner_plans=inner_plans)
    # In place, since the partitioner's network shares this list.
    network.outputs[:] = inferred_outputs(network, partitioner.known_shapes)
    return partitioner.model_source(), partitioner.has_warned


def restore_source(strict: bool, disable: Collection[str] = (), **network: Any) -> ModelSource:
    """Make a model's source again from the state in its pickle."""
    import_whole("weldnn.onnx.partition.partitioner")
    import_whole("weldnn.onnx.read.stored")
    from weldnn.onnx.partition.partitioner import Partitioner
    from weldnn.onnx.read.stored import restore_network

    return Partitioner(restore_network(**network), strict, disable, has_warned=True).model_source()


def __getattr__(name: str) -> Any:
    if name == "backend":
        return import_whole("weldnn.onnx.backend")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
