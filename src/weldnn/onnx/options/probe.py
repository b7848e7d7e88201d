"""Finds out what the real ONNX Runtime's options hold, most of which they have no way to tell.

ONNX Runtime runs a probe under them: a model without nodes, whose outputs are empty initializers
with the names of the user's. Whatever comes out with another shape is what the options put there.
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
from weldnn.onnx.options.editing import constant_tensors, input_dimensions, parse_beside
from weldnn.onnx.options.overrides import Overrides, external_folder
from weldnn.onnx.read.nodes import initializers, nested_graphs
from weldnn.onnx.read.tensors import external_fields, external_path, external_tensors

_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
_UNSET_SHAPE = (0,) * 9
_OWN = "weldnn probe"
"""Starts the names that are not the user's."""
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
_UNREADABLE = (
    "use weldnn.ort.SessionOptions, since ONNX Runtime cannot show what these options hold"
)
_changing_options = ForkSafeLock()


def read_back(options: Any, source: object) -> tuple[Overrides, str]:
    """What real `SessionOptions` replace in this model, and their `optimized_model_filepath`."""
    model, origin = parse_beside(source, external_folder(options))
    names = _initializer_names(model.graph)
    dimensions = [d for d in input_dimensions(model.graph) if d.dim_value <= 0]
    axes = {("dim_param", d.dim_param) for d in dimensions if d.dim_param}
    axes |= {("denotation", d.denotation.lower()) for d in dimensions if d.denotation}
    axes = {axis for axis in axes if isinstance(axis[1], str)}
    with _quietened(options) as kept, blaming(_UNREADABLE):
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
def _quietened(options: Any) -> Iterator[dict[str, Any]]:
    """Keeps a probe from writing the user's files and log. Gives the settings that it hides."""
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
    """For a model with external data, which options may supply by tensor or by file.

    The first probe has one external byte of its own, and fails under options that do either. Only
    then does the second have ONNX Runtime read all of the model's external tensors.
    """
    with TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / _OWN).write_bytes(b"0")
        byte = TensorProto(name=_OWN, data_type=TensorProto.UINT8, data_location="EXTERNAL")
        byte.external_data.add(key="location", value=_OWN)
        with suppress(Exception):  # ONNX Runtime's errors share no other base
            return _run(_probe([*map(_unset, names), byte], axes), options, folder)
        for tensor in external:
            copy = (folder / external_fields(tensor)["location"]).resolve()
            if copy.is_relative_to(folder) and not (copy.exists() or external_folder(options)):
                with suppress(ModelError):  # the options may stand in for a missing file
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
    return TensorProto(name=name, data_type=type_code, dims=_UNSET_SHAPE)


def _probe(tensors: Sequence[TensorProto], axes: Iterable[tuple[str, str]]) -> GraphProto:
    """It has an input without elements for each axis, which a field and its text describe."""
    tensors = tensors or [_unset(_OWN)]
    outputs = [helper.make_tensor_value_info(t.name, t.data_type, None) for t in tensors]
    graph = helper.make_graph([], _OWN, [], outputs, tensors)
    for field, text in axes:
        value = helper.make_tensor_value_info(f"{_OWN}:{field}:{text}", TensorProto.BOOL, [None, 0])
        setattr(value.type.tensor_type.shape.dim[0], field, text)
        graph.input.append(value)
    return graph


def _run(probe: GraphProto, options: Any, folder: Path | None = None) -> Overrides:
    model: bytes | Path = _serialized(probe)
    if folder:
        (model := folder / f"{_OWN}.onnx").write_bytes(_serialized(probe))
    session, found, feeds = _session(model, options), Overrides(), {}
    for value in session.get_inputs():
        (_, field, text), size = value.name.split(":", 2), value.shape[0]
        is_fixed = isinstance(size, int) and size >= 0
        if is_fixed:
            sizes = found.sizes_by_name if field == "dim_param" else found.sizes_by_denotation
            sizes[text] = size
        feeds[value.name] = np.empty((size if is_fixed else 0, 0), bool)
    for value, array in zip(probe.output, session.run(None, feeds), strict=True):
        if array.shape != _UNSET_SHAPE and value.name != _OWN:
            found.initializers[value.name] = array
    return found


def _serialized(graph: GraphProto) -> bytes:
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


def _session(model: bytes | Path, options: Any) -> Any:
    return _real_module().InferenceSession(model, options, ["CPUExecutionProvider"])


def _real_module() -> Any:
    """Where its classes are defined, since a program may have put weldnn's in the package."""
    if getattr(module := sys.modules.get(_MODULE), "__name__", None) != _MODULE:
        raise ModelError("it is no longer imported")
    return module
