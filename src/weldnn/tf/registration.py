"""Registers weldnn's one operator with TensorFlow, and finds the routines that it asks for."""

import ctypes
import secrets
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, Protocol
from weakref import WeakValueDictionary, finalize

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python import _pywrap_tensorflow_internal as extension
from tensorflow.python.framework import _pywrap_python_op_gen, op_def_registry

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import WeldnnError
from weldnn.framework.native.registry import registry
from weldnn.framework.native.routine import Routine
from weldnn.jit.compiler import load_callback
from weldnn.runtime.memory import address_of
from weldnn.tf import kernel

OPERATOR, ATTRIBUTE = "WeldnnRun", "number"
_MAJOR_VERSION = "2"
"""TensorFlow keeps its C interface within a major version."""
_INVALID_ARGUMENT = 3
_DEFINITION = (
    ("Attr", f"{ATTRIBUTE}: int"),
    ("Attr", "operand_types: list(type)"),
    ("Attr", "result_types: list(type)"),
    ("Input", "operands: operand_types"),
    ("Output", "results: result_types"),
)


class Use(Protocol):
    """What one value of the operator's attribute stands for."""

    def routine(self, shapes: Sequence[Shape]) -> Routine: ...


uses = WeakValueDictionary[int, Any]()


def number_for(use: Use) -> int:
    """The attribute that names it. It is random, so that no other process takes it for its own."""
    number = secrets.randbits(62)
    uses[number] = use
    return number


@cache
def operator() -> Callable[..., list[Any]]:
    """The operator's Python function: from operands, a number and result types to results."""
    if tf.__version__.split(".")[0] != _MAJOR_VERSION:
        raise WeldnnError(
            f"weldnn knows the C interface of TensorFlow {_MAJOR_VERSION}, not of {tf.__version__}"
        )
    addresses: list[Any] = [registry().address, _find_missing, ctypes.c_char_p(_ATTRIBUTE_NAME)]
    addresses += map(_function, kernel.FUNCTIONS)
    context = np.array([ctypes.cast(a, ctypes.c_void_p).value for a in addresses], np.int64)
    create, compute = (
        load_callback(emit, address_of(context)) for emit in (kernel.create, kernel.compute)
    )
    name, status = OPERATOR.encode(), _call("TF_NewStatus")
    builder = _call("TF_NewOpDefinitionBuilder", name)
    for part, text in _DEFINITION:
        _call(f"TF_OpDefinitionBuilderAdd{part}", builder, text.encode())
    unknown_shapes = _function("TF_ShapeInferenceContextSetUnknownShape")
    _call("TF_OpDefinitionBuilderSetShapeInferenceFunction", builder, unknown_shapes)
    _call("TF_RegisterOpDefinition", builder, status)
    builder = _call("TF_NewKernelBuilder", name, b"CPU", create.address, compute.address, 0)
    _call("TF_RegisterKernelBuilder", name, builder, status)
    _call("TF_DeleteStatus", status)
    # As `tf.load_op_library` does, which gives the operator TensorFlow's quick eager path.
    definitions = OpList(op=[op_def_registry.get(OPERATOR)]).SerializeToString()
    module: Any = ModuleType("weldnn_operator")
    exec(_pywrap_python_op_gen.GetPythonWrappers(definitions), vars(module))
    module.native_parts = context, create, compute
    return module.weldnn_run  # type: ignore[no-any-return]


_ATTRIBUTE_NAME = ATTRIBUTE.encode()
_library = ctypes.CDLL(extension.__file__)


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)  # type: ignore[untyped-decorator]
def _find_missing(number: int, key: int, call: int, status: int) -> int:
    """The routine's address, or 0 with an error in the status. No routine runs meanwhile."""
    try:
        if (use := uses.get(number)) is None:
            raise WeldnnError("this graph calls weldnn, and only runs in the process that made it")
        routine = use.routine(_input_shapes(call, status))
        registry().add(key, routine.address, routine)
        if (held := routine.weights.held).size and not held[:, 1].any():
            finalize(routine.weights, _release, held)
    except BaseException as error:  # noqa: BLE001  (none can pass through TensorFlow's frames)
        text = f"weldnn: {type(error).__name__}: {error}"
        _call("TF_SetStatus", status, _INVALID_ARGUMENT, text.encode())
        return 0
    return int(routine.address)


def _release(held: Array) -> None:
    """Let go of the tensors that the kernel has kept."""
    for pair in held:
        _call("TF_DeleteTensor", int(pair[1]))
        pair[1] = 0


def _input_shapes(call: int, status: int) -> list[Shape]:
    shapes, tensor = [], ctypes.c_void_p()
    for position in range(_call("TF_NumInputs", call) & 0xFFFFFFFF):
        _call("TF_GetInput", call, position, ctypes.byref(tensor), status)
        axes = range(_call("TF_NumDims", tensor) & 0xFFFFFFFF)
        shapes.append(tuple(_call("TF_Dim", tensor, axis) for axis in axes))
        _call("TF_DeleteTensor", tensor)
    return shapes


@cache
def _function(name: str) -> Any:
    try:
        function = _library[name]
    except AttributeError:
        raise WeldnnError(f"TensorFlow {tf.__version__} lacks {name}, which weldnn needs") from None
    function.restype = ctypes.c_int64
    return function


def _call(name: str, *arguments: Any) -> int:
    return int(_function(name)(*(ctypes.c_int64(a) if type(a) is int else a for a in arguments)))
