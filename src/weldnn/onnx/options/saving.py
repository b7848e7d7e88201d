"""Writes the model that `optimized_model_filepath` asks for."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx import ModelProto

from weldnn.core.errors import ArgumentError
from weldnn.onnx.file import MAX_FILE_BYTES, ModelFile
from weldnn.onnx.options.editing import edited, external_tensors, parse_beside
from weldnn.onnx.options.overrides import Overrides, config_entry, external_folder
from weldnn.onnx.read.tensors import embed, external_fields

_FORMAT_KEY = "session.save_model_format"
_DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"
_LEAST_EXTERNAL_BYTES = 1024  # shape inference cannot read sizes from external data


def save_model(path: Path, source: object, overrides: Overrides, options: Any) -> None:
    """Write the source with its overrides. weldnn's own optimizations have no form in ONNX."""
    if (config_entry(options, _FORMAT_KEY) or path.suffix[1:]).upper() == "ORT":
        message = f"weldnn cannot write ONNX Runtime's own format, so {str(path)!r} is not written"
        warnings.warn(message, stacklevel=3)
        return
    folder = external_folder(options)
    if not (overrides or folder) and _holds(path, source):
        return  # it is the model that was asked for
    model, origin = edited(source, overrides, folder)
    for tensor in external_tensors(model):
        embed(tensor, origin)
    weights = sum(tensor.ByteSize() for tensor in model.graph.initializer)
    data_name = config_entry(options, _DATA_FILE_KEY)
    data_name = data_name or (f"{path.name}.data" if weights > MAX_FILE_BYTES // 2 else "")
    if data_name == path.name or data_name != Path(data_name).name:
        raise ArgumentError(
            f"{_DATA_FILE_KEY} must name a file beside the model, got {data_name!r}"
        )
    targets = [path.parent / name for name in (data_name, path.name) if name]
    for target in targets:
        if _holds(target, source) or _is_external_data(target, source, folder):
            raise ArgumentError(
                f"optimized_model_filepath would overwrite {str(target)!r}, which the model is "
                "loaded from"
            )
    _write(model, path, data_name)


def _holds(path: Path, source: object) -> bool:
    """By contents, since a model that comes as bytes may have been read from there."""
    contents = source.contents if isinstance(source, ModelFile) else source
    if not path.is_file():
        return False
    if isinstance(contents, ModelProto):
        contents = contents.SerializeToString()
    return path.read_bytes() == contents


def _is_external_data(path: Path, source: object, folder: str) -> bool:
    model, origin = parse_beside(source, folder)
    if origin is None or not path.exists():
        return False
    files = {origin.path.parent / external_fields(t)["location"] for t in external_tensors(model)}
    return any(file.exists() and file.samefile(path) for file in files)


def _write(model: ModelProto, path: Path, data_name: str) -> None:
    """Files are moved into place once they are whole, so a failure spoils no earlier one."""
    with TemporaryDirectory(dir=path.parent) as folder:
        if data_name:
            for tensor in model.graph.initializer:
                if len(tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
                    onnx.external_data_helper.set_external_data(tensor, data_name)
        onnx.save_model(model, Path(folder, path.name), "protobuf")
        for written in list(Path(folder).iterdir()):
            written.replace(path.parent / written.name)
