"""Writes the model that `optimized_model_filepath` asks for."""

import warnings
from pathlib import Path
from typing import Any

from onnx import ModelProto
from onnx.external_data_helper import set_external_data

from weldnn.core.errors import ArgumentError
from weldnn.core.system.files import refuse_to_overwrite, write_output
from weldnn.onnx.file import MAX_FILE_BYTES, ModelFile
from weldnn.onnx.options.editing import edited, parse_in_folder
from weldnn.onnx.options.overrides import Overrides, config_entry, external_folder
from weldnn.onnx.read.tensors import embed_external_data, external_files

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
    if not (overrides or folder) and _file_holds(path, source):
        return  # the file is already what would be written
    model, origin = edited(source, overrides, folder)
    embed_external_data(model, origin)
    weights = sum(tensor.ByteSize() for tensor in model.graph.initializer)
    data_name = config_entry(options, _DATA_FILE_KEY)
    data_name = data_name or (f"{path.name}.data" if weights > MAX_FILE_BYTES // 2 else "")
    if data_name == path.name or data_name != Path(data_name).name:
        raise ArgumentError(f"{_DATA_FILE_KEY} must name another file, got {data_name!r}")
    data_files = external_files(*parse_in_folder(source, folder))
    for target in (path.parent / name for name in (data_name, path.name) if name):
        inputs = [target] if _file_holds(target, source) else data_files
        refuse_to_overwrite("optimized_model_filepath", target, inputs)
    if data_name:
        write_output(path.parent / data_name, _make_data_external(model, data_name))
    write_output(path, model.SerializeToString())


def _file_holds(path: Path, source: object) -> bool:
    """Whether the file holds this model. It compares contents, since bytes have no path."""
    contents = source.contents if isinstance(source, ModelFile) else source
    if not path.is_file():
        return False
    if isinstance(contents, ModelProto):
        contents = contents.SerializeToString()
    return path.read_bytes() == contents


def _make_data_external(model: ModelProto, location: str) -> memoryview:
    """Make the larger initializers external, and return the contents of their file."""
    data = bytearray()
    for tensor in model.graph.initializer:
        if (length := len(tensor.raw_data)) >= _LEAST_EXTERNAL_BYTES:
            set_external_data(tensor, location, len(data), length)
            data += tensor.raw_data
            tensor.ClearField("raw_data")
    return memoryview(data)
