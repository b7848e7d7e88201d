"""Reads a file into a Network, and refuses one that is damaged."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto

from weldnn.api.model.signature import Metadata
from weldnn.core.errors import ArgumentTypeError, ModelError
from weldnn.onnx.file import ModelFile, check_length, read_file
from weldnn.onnx.network import Network, NotOnnxError
from weldnn.onnx.read.contrib.expansion import expand_contrib
from weldnn.onnx.read.functions import inline_functions
from weldnn.onnx.read.nodes import GraphReader, standard_domain
from weldnn.onnx.read.tensors import describe, external_files

_FIRST_IR_WITH_OVERRIDES = 4


def read_network(source: object) -> Network:
    model, origin = parse_model(source)
    opsets = {
        standard_domain(entry.domain): entry.version
        for owner in (*model.functions, model)
        for entry in owner.opset_import
    }
    newest = onnx.defs.onnx_opset_version()
    for entry in (entry for owner in (model, *model.functions) for entry in owner.opset_import):
        if not (standard_domain(entry.domain) or 1 <= entry.version <= newest):
            raise ModelError(
                f"the model has opset {entry.version}, "
                f"and onnx {onnx.__version__} knows 1 to {newest}"
            )
    graph = expand_contrib(inline_functions(model, opsets), opsets, may_change=model is not source)
    reader = GraphReader(opsets, model.ir_version, origin)
    operations = reader.read(graph, outer=())
    inputs = [describe(value) for value in graph.input if value.name not in reader.constants]
    overridable = [
        describe(value)
        for value in graph.input
        if value.name in reader.constants and model.ir_version >= _FIRST_IR_WITH_OVERRIDES
    ]
    outputs = [describe(value) for value in graph.output]
    metadata = Metadata(
        {entry.key: entry.value for entry in model.metadata_props},
        model.producer_name,
        model.domain,
        model.doc_string,
        model.model_version,
        graph.name,
        graph.doc_string,
    )
    return Network(opsets, operations, reader.constants, inputs, outputs, overridable, metadata)


def parse_model(source: Any) -> tuple[ModelProto, ModelFile | None]:
    """The model, and its file if it has one."""
    subject, file = "the model", None
    if isinstance(source, str | os.PathLike):
        source = read_file(source)
    if isinstance(source, ModelFile):
        subject, file, source = repr(str(source.path)), source, source.contents
    elif hasattr(source, "read"):
        source = source.read()
    if isinstance(source, bytes | bytearray | memoryview):
        check_length(subject, len(source))
        try:
            source = ModelProto.FromString(bytes(source))
        except DecodeError:
            raise NotOnnxError(f"{subject} is not an ONNX file, or is truncated") from None
    if not isinstance(source, ModelProto):
        raise ArgumentTypeError(
            f"model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    if not (source.graph.output and source.opset_import):
        lacking = "opset" if source.graph.output else "graph with outputs"
        raise NotOnnxError(f"{subject} is not an ONNX file, or is truncated: it has no {lacking}")
    return source, file


def model_files(path: Path) -> Iterator[Path]:
    """A model's own file and those of its external data, which no output may overwrite."""
    yield path
    yield from external_files(*parse_model(path))
