"""Reads the overrides in the real ONNX Runtime's options, which have no getters for them.

ONNX Runtime runs a probe with the options: a model without nodes, whose outputs are empty
initializers named like the user's. Any output with another shape was replaced by the options.
"""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper

from weldnn.api.model.signature import TensorInfo
from weldnn.core.arrays import Array
from weldnn.core.concurrency.locks import ForkSafeLock
from weldnn.core.errors import ModelError
from weldnn.onnx.file import ModelFile
from weldnn.onnx.network import blaming
from weldnn.onnx.options.editing import constant_tensors, input_dimensions, parse_in_folder
from weldnn.onnx.options.overrides import Overrides, external_folder
from weldnn.onnx.read.nodes import initializers, nested_graphs
from weldnn.onnx.read.tensors import external_fields, external_path, external_tensors

_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
_UNSET_SHAPE = (0,) * 9
_PREFIX = "weldnn probe"
"""The prefix of the names that the probe adds."""
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
_UNREADABLE = (
    "use weldnn.ort.SessionOptions, since ONNX Runtime cannot show what these options hold"
)
_changing_options = ForkSafeLock()


def read_back(options: Any, source: object) -> tuple[Overrides, str]:
    """Return real `SessionOptions`' overrides for a model, and `optimized_model_filepath`."""
    model, origin = parse_in_folder(source, external_folder(options))
    names = _initializer_names(model.graph)
    dimensions = [d for d in input_dimensions(model.graph) if d.dim_value <= 0]
    axes = {("dim_param", d.dim_param) for d in dimensions if d.dim_param}
    axes |= {("denotation", d.denotation.lower()) for d in dimensions if d.denotation}
    axes = {axis for axis in axes if isinstance(axis[1], str)}
    with _silenced(options) as kept, blaming(_UNREADABLE):
        if external := list(external_tensors(model)):
            found = _probe_in_folder(options, names, axes, model.graph, external, origin)
        else:
            found = _run(_probe([*map(_unset, names)], axes), options)
    return found, kept["optimized_model_filepath"]


def adapter_inputs(options: Any, overridable: Sequence[TensorInfo]) -> dict[str, Array]:
    """The inputs that the active LoRA adapters of real `RunOptions` supply."""
    inputs = tuple((info.name, info.dtype) for info in overridable if info.dtype is not None)
    if options.terminate or not inputs:
        return {}
    with blaming("ONNX Runtime cannot show what these RunOptions hold"):
        arrays = _adapter_probe(inputs).run(None, {}, options)
    return {n: x for (n, _), x in zip(inputs, arrays, strict=True) if x.shape != _UNSET_SHAPE}


@lru_cache(16)
def _adapter_probe(inputs: tuple[tuple[str, np.dtype[Any]], ...]) -> Any:
    options = _real_module().C.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _QUIET["log_severity_level"]
    defaults = [_unset(name, helper.np_dtype_to_tensor_dtype(dtype)) for name, dtype in inputs]
    graph = _probe(defaults, ())
    graph.input.extend(graph.output)
    return _session(_serialized(graph), options)


@contextmanager
def _silenced(options: Any) -> Iterator[dict[str, Any]]:
    """Turn off the options' logs and output files for the block. Yields the user's settings."""
    with _changing_options:
        kept = {name: getattr(options, name) for name in _QUIET}
        try:
            for name, value in _QUIET.items():
                setattr(options, name, value)
            yield kept
        finally:
            for name, value in kept.items():
                setattr(options, name, value)


def _initializer_names(outermost: GraphProto) -> list[str]:
    names: list[str] = []
    for graph in nested_graphs(outermost):
        names += (*(tensor.name for tensor in initializers(graph)), *constant_tensors(graph))
    return [name for name in dict.fromkeys(names) if name and isinstance(name, str)]


def _probe_in_folder(
    options: Any,
    names: list[str],
    axes: Iterable[tuple[str, str]],
    graph: GraphProto,
    external: list[TensorProto],
    origin: ModelFile | None,
) -> Overrides:
    """Probe for a model with external data, which the options may supply by tensor or by file.

    The first probe has one external byte of its own, and fails if the options supply any. Only then
    does a second probe make ONNX Runtime read all of the model's external tensors.
    """
    with TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / _PREFIX).write_bytes(b"0")
        byte = TensorProto(name=_PREFIX, data_type=TensorProto.UINT8, data_location="EXTERNAL")
        byte.external_data.add(key="location", value=_PREFIX)
        with suppress(Exception):  # ONNX Runtime's errors share no other base
            return _run(_probe([*map(_unset, names), byte], axes), options, folder)
        for tensor in external:
            copy = (folder / external_fields(tensor)["location"]).resolve()
            if copy.is_relative_to(folder) and not (copy.exists() or external_folder(options)):
                with suppress(ModelError):  # the options may supply a file that is missing
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(external_path(tensor, origin), copy)
        declared = _outermost_external(graph)
        if len(declared) < len(external):
            raise ModelError("they supply external data, and some of the model's is nested")
        tensors = [declared.get(name) or _unset(name) for name in names]
        return _run(_probe(tensors, axes), options, folder)


def _outermost_external(graph: GraphProto) -> dict[str, TensorProto]:
    """The external initializers and constants outside all subgraphs and functions, by name."""
    tensors = constant_tensors(graph)
    external = {n: t for n, t in tensors.items() if t.data_location == TensorProto.EXTERNAL}
    for name, tensor in external.items():
        external[name] = TensorProto.FromString(tensor.SerializeToString())
        external[name].name = name
    return external


def _unset(name: str, type_code: int = TensorProto.FLOAT) -> TensorProto:
    """An empty tensor whose unusual shape shows that the options have not replaced it."""
    return TensorProto(name=name, data_type=type_code, dims=_UNSET_SHAPE)


def _probe(tensors: Sequence[TensorProto], axes: Iterable[tuple[str, str]]) -> GraphProto:
    """A graph that outputs `tensors`, with an empty input for each open axis.

    An axis is a field of its dimension, `dim_param` or `denotation`, and that field's text.
    """
    tensors = tensors or [_unset(_PREFIX)]
    outputs = [helper.make_tensor_value_info(t.name, t.data_type, None) for t in tensors]
    graph = helper.make_graph([], _PREFIX, [], outputs, tensors)
    for field, text in axes:
        value = helper.make_tensor_value_info(
            f"{_PREFIX}:{field}:{text}", TensorProto.BOOL, [None, 0]
        )
        setattr(value.type.tensor_type.shape.dim[0], field, text)
        graph.input.append(value)
    return graph


def _run(probe: GraphProto, options: Any, folder: Path | None = None) -> Overrides:
    model: bytes | Path = _serialized(probe)
    if folder:
        (model := folder / f"{_PREFIX}.onnx").write_bytes(_serialized(probe))
    session, found, feeds = _session(model, options), Overrides(), {}
    for value in session.get_inputs():
        (_, field, text), size = value.name.split(":", 2), value.shape[0]
        is_fixed = isinstance(size, int) and size >= 0
        if is_fixed:
            sizes = found.sizes_by_name if field == "dim_param" else found.sizes_by_denotation
            sizes[text] = size
        feeds[value.name] = np.empty((size if is_fixed else 0, 0), bool)
    for value, array in zip(probe.output, session.run(None, feeds), strict=True):
        if array.shape != _UNSET_SHAPE and value.name != _PREFIX:
            found.initializers[value.name] = array
    return found


def _serialized(graph: GraphProto) -> bytes:
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


def _session(model: bytes | Path, options: Any) -> Any:
    return _real_module().InferenceSession(model, options, ["CPUExecutionProvider"])


def _real_module() -> Any:
    """The module that defines ONNX Runtime's classes. A program may have patched the package."""
    if getattr(module := sys.modules.get(_MODULE), "__name__", None) != _MODULE:
        raise ModelError("it is no longer imported")
    return module
