"""Lists the files that make up a model, so that nothing writes over them."""

from collections.abc import Iterator
from pathlib import Path

from weldnn.onnx.read.reader import parse_model
from weldnn.onnx.read.tensors import external_fields, external_tensors


def model_files(path: Path) -> Iterator[Path]:
    """The model's own file, and that of each tensor with external data, used or not."""
    yield path
    for tensor in external_tensors(parse_model(path)[0]):
        yield path.parent / external_fields(tensor)["location"]
