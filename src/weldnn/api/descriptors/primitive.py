"""Primitives: descriptors made ready to execute."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from weldnn.api.cache import cached
from weldnn.api.conv_program import ConvProgram, conv_program
from weldnn.api.descriptors.base import Descriptor, ReorderDescriptor, Usage
from weldnn.api.descriptors.conv import ConvDescriptor
from weldnn.api.descriptors.norm import BatchNormDescriptor
from weldnn.api.norm_program import NormPrimitive, run_norm
from weldnn.api.operands import Operands
from weldnn.api.tensor import Tensor, conversion, plan_conversion
from weldnn.core.arrays import Array, as_array, check_shape
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.layout import Layout, TensorDescriptor
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored
from weldnn.graph.ops.conv import Conv
from weldnn.kernels.candidates import check_algorithm
from weldnn.runtime import empty

_TENSORS = {"x", "weight", "add", "y", "dy", "dx", "dadd", "dweight"}
"""The arguments that have a layout. The others are plain arrays."""
_PAIRS = {"scale_shift": ("scale", "shift"), "dscale_shift": ("dscale", "dshift")}


@public
class Primitive(Stored):
    """A descriptor's kernels, compiled. It holds no data, and any thread may execute it."""

    __slots__ = ("_descriptor", "_kernels")

    def __init__(self, descriptor: Descriptor) -> None:
        if type(descriptor) not in _KERNELS:
            kinds = ", ".join(kind.__name__ for kind in _KERNELS)
            raise ArgumentTypeError(f"descriptor must be one of {kinds}; got {descriptor!r}")
        self._descriptor = descriptor
        self._kernels = cached(descriptor, lambda: _KERNELS[type(descriptor)](descriptor))

    @property
    def descriptor(self) -> Descriptor:
        return self._descriptor

    def execute(self, **arguments: object) -> dict[str, Any]:
        """Run on the named inputs, and return all outputs by name.

        An output that is passed is written in place, and the others are made. A tensor is a
        `Tensor` or an array of the described shape. In another layout, it costs a reorder.
        """
        descriptor = self._descriptor
        for name, value in arguments.items():
            if descriptor.usage(name) is Usage.UNUSED and value is not None:
                raise ArgumentError(f"{name} must be left out, as this primitive does not use it")
        operands = Operands(overwritable=self._kernels.overwritable)
        for name, tensor in descriptor.inputs.items():
            if arguments.get(name) is None:
                raise ArgumentTypeError(f"{name} must be given, as this primitive reads it")
            _read(operands, name, arguments[name], tensor)
        outputs = {
            name: _write(operands, name, arguments.get(name), tensor)
            for name, tensor in descriptor.outputs.items()
        }
        self._kernels.run(operands)
        return outputs

    def _state(self) -> State:
        return {"descriptor": self._descriptor}

    def __repr__(self) -> str:
        return f"Primitive({self._descriptor})"


def _read(operands: Operands, name: str, value: object, tensor: TensorDescriptor) -> None:
    if name in _TENSORS:
        operands.read(name, value, tensor.shape)
    elif tensor.dtype == "float32":
        operands.read_plain(name, value, tensor.shape)
    else:
        operands.arrays[name] = _exactly(name, value, tensor)


def _write(operands: Operands, name: str, value: object, tensor: TensorDescriptor) -> object:
    if name in _TENSORS:
        if value is None:
            return operands.new(name, tensor.shape, tensor.layout, as_tensor=True)
        operands.write(name, value, tensor.shape)
        return value
    if value is None:
        is_vector = tensor.dtype == "float32"  # an empty batch leaves its statistics unwritten
        value = (
            np.full(tensor.shape, np.nan, np.float32)
            if is_vector
            else empty(tensor.shape, np.uint8)
        )
    elif not (hasattr(value, "__dlpack__") or isinstance(value, Tensor)):
        raise ArgumentTypeError(f"{name} must be an array, got {type(value).__name__}")
    array = _exactly(name, value, tensor)
    if not array.flags.writeable:
        raise ArgumentError(f"{name} must be writeable, got an array that is not")
    operands.write_plain(name, array)
    return value


def _exactly(name: str, value: object, tensor: TensorDescriptor) -> Array:
    array = as_array(name, value.storage if isinstance(value, Tensor) else value)
    check_shape(name, array, tensor.shape)
    if array.dtype != np.dtype(tensor.dtype) or not (
        array.flags.c_contiguous and array.flags.aligned
    ):
        raise ArgumentError(
            f"{name} must be {tensor.dtype}, aligned and C-contiguous,"
            f" got {array.dtype} with strides {array.strides}"
        )
    return array


class _Kernels(Protocol):
    nbytes: int
    overwritable: Collection[str]
    """The inputs that an output may be."""

    def __init__(self, descriptor: Any) -> None: ...
    def run(self, operands: Operands) -> None: ...


class _NormKernels:
    overwritable: Collection[str] = ("x", "add", "dy")

    def __init__(self, descriptor: BatchNormDescriptor) -> None:
        tensors = descriptor.inputs | descriptor.outputs
        names = [part for name in tensors for part in _PAIRS.get(name, [name])]
        self._primitive = NormPrimitive(descriptor._problem, _layouts(descriptor), names)
        self.nbytes = self._primitive.nbytes

    def run(self, operands: Operands) -> None:
        arrays = dict(operands.arrays)
        for pair in _PAIRS.keys() & arrays.keys():
            arrays.update(zip(_PAIRS[pair], arrays.pop(pair), strict=True))
        if operands.placements == self._primitive.placements:
            self._primitive.run(arrays)
        else:
            run_norm(self._primitive.problem, operands.placements, arrays)


class _ConvKernels:
    overwritable: Collection[str] = ("add",)

    def __init__(self, descriptor: ConvDescriptor) -> None:
        check_algorithm(descriptor.algorithm)
        problem, self._layouts = descriptor._problem, _layouts(descriptor)
        op = Conv(problem.window, problem.groups, problem.activation, descriptor.algorithm)
        tensors = (descriptor.inputs | descriptor.outputs).items()
        self._conv = ConvProgram(
            op, {n: (t.shape, t.layout) for n, t in tensors}, keeps_weight=False
        )
        self.nbytes = self._conv.nbytes

    def run(self, operands: Operands) -> None:
        conv, arrays = self._conv, operands.arrays
        if operands.placements != self._layouts:
            moved = {name: (conv.tensors[name][0], p) for name, p in operands.placements.items()}
            conv = conv_program(conv.op, {**conv.tensors, **moved})
        conv.execute(arrays, operands.tensors.get("weight", arrays["weight"]))


class _ReorderKernels:
    overwritable: Collection[str] = ()

    def __init__(self, descriptor: ReorderDescriptor) -> None:
        self._shape = descriptor.data.shape
        self._layouts = descriptor.data.layout, descriptor.result.layout
        self._program = plan_conversion(self._shape, *self._layouts)
        self.nbytes = self._program.nbytes

    def run(self, operands: Operands) -> None:
        found = operands.placements["x"], operands.placements["y"]
        program = self._program if found == self._layouts else conversion(self._shape, *found)
        program.run(operands.arrays["x"], operands.arrays["y"])


def _layouts(descriptor: Descriptor) -> dict[str, Layout]:
    tensors = descriptor.inputs | descriptor.outputs
    return {name: tensor.layout for name, tensor in tensors.items() if name in _TENSORS}


_KERNELS: Mapping[type, type[_Kernels]] = {
    BatchNormDescriptor: _NormKernels,
    ConvDescriptor: _ConvKernels,
    ReorderDescriptor: _ReorderKernels,
}
