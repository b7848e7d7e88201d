"""ONNX Runtime's options. Most tune its own internals, and have no effect here."""

import operator
from collections.abc import Sequence
from enum import IntEnum
from os import PathLike
from typing import Any

from weldnn.core.arrays import Array
from weldnn.onnx.options.overrides import Overrides
from weldnn.ort.capi.onnxruntime_pybind11_state import InvalidArgument
from weldnn.ort.value import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class SessionOptions:
    """A session's options. Of the attributes, only the first two have an effect."""

    intra_op_num_threads = 0
    optimized_model_filepath: str | PathLike[str] = ""
    inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._overrides = Overrides()

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replace the initializer of that name, in each model that has one."""
        _add(self._overrides.initializers, [name], [_array(value)])

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        """Supply initializers whose data the model keeps in other files."""
        _add(self._overrides.external_initializers, names, [*map(_array, values)])

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Supply all the files of the model's external data."""
        views = [memoryview(buffer).cast("B") for buffer in buffers]
        if len(views) != len(lengths):
            raise InvalidArgument(f"there are {len(views)} buffers and {len(lengths)} lengths")
        _add(self._overrides.files, names, [v[:n] for v, n in zip(views, lengths, strict=True)])

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._overrides.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._overrides.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def register_custom_ops_library(self, path: str, /) -> None:
        """Does nothing. A model that needs a custom operator is refused, with that name."""

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)


class RunOptions:
    """A run's options. Setting `terminate` stops it, and the other attributes have no effect."""

    terminate = False
    only_execute_path_to_fetches = False
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)


def _array(value: OrtValue) -> Array:
    if not (hasattr(value, "is_tensor") and value.is_tensor()):
        raise InvalidArgument(f"an initializer must be an OrtValue, got {type(value).__name__}")
    array: Array = value.numpy()
    return array


def _add(added: dict[str, Any], names: Sequence[str], values: Sequence[Any]) -> None:
    if len(names) != len(values):
        raise InvalidArgument(f"there are {len(names)} names and {len(values)} values")
    for name, value in zip(names, values, strict=True):
        if name in added:
            raise InvalidArgument(f"{name!r} has already been added")
        added[name] = value


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")  # the type that callers expect
    return entries[key]


def set_default_logger_severity(severity: int, /) -> None:
    """Does nothing: weldnn has no such log."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Does nothing: weldnn has no such log."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing: weldnn needs no DLLs."""


def disable_telemetry_events() -> None:
    """Does nothing: weldnn sends no telemetry."""
