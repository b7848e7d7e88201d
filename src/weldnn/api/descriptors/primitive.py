"""Primitives: descriptors made ready to execute."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from weldnn.api.cache import cached
from weldnn.api.calls import protect_inputs
from weldnn.api.conv_program import ConvProgram
from weldnn.api.descriptors.base import Descriptor, ReorderDescriptor, Usage
from weldnn.api.descriptors.conv import ConvDescriptor
from weldnn.api.descriptors.norm import BatchNormDescriptor
from weldnn.api.norm_program import NormProgram
from weldnn.api.operands import Operands
from weldnn.api.tensor import Tensor, memory_of, plan_conversion
from weldnn.core.arrays import Array, as_array, as_float32, check_output, check_shape
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.layout import TensorDescriptor
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored
from weldnn.graph.ops.conv import Conv
from weldnn.kernels.candidates import check_algorithm
from weldnn.kernels.movement.layouts import Placement
from weldnn.runtime import Program, empty
from weldnn.runtime.memory import address_of

_TENSORS = {"x", "weight", "add", "y", "dy", "dx", "dadd", "dweight"}
"""The arguments that have a layout. The others are plain arrays."""
_PAIRS = {"scale_shift": ("scale", "shift"), "dscale_shift": ("dscale", "dshift")}
_OVERWRITABLE: Mapping[type, tuple[str, ...]] = {
    BatchNormDescriptor: ("x", "add", "dy"),
    ConvDescriptor: ("add",),
    ReorderDescriptor: (),
}
"""For each kind of descriptor, the inputs that an output may be."""


@public
class Primitive(Stored):
    """A descriptor's kernels, compiled. It holds no data, and any thread may execute it."""

    __slots__ = ("_descriptor", "_layouts", "_program")

    def __init__(self, descriptor: Descriptor) -> None:
        if type(descriptor) not in _OVERWRITABLE:
            kinds = ", ".join(kind.__name__ for kind in _OVERWRITABLE)
            raise ArgumentTypeError(f"descriptor must be one of {kinds}; got {descriptor!r}")
        self._descriptor = descriptor
        tensors = (descriptor.inputs | descriptor.outputs).items()
        self._layouts = {name: tensor.layout for name, tensor in tensors if name in _TENSORS}
        self._program = cached(descriptor, lambda: _plan(descriptor, self._layouts))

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
        inputs = {
            name: _input(name, arguments.get(name), t) for name, t in descriptor.inputs.items()
        }
        results, outputs = {}, {}
        for name, tensor in descriptor.outputs.items():
            value = arguments.get(name)
            results[name] = _new_output(name, tensor) if value is None else value
            outputs[name] = _output(name, results[name], tensor)
        passed = {name: out for name, out in outputs.items() if arguments.get(name) is not None}
        for (other, first), (name, second) in combinations(passed.items(), 2):
            if np.shares_memory(memory_of(first), memory_of(second)):
                raise ArgumentError(f"{name} must not overlap {other}, which is an output too")
        for out in passed.values():
            protect_inputs(inputs, out, _OVERWRITABLE[type(descriptor)])
        self._run(inputs | outputs)
        return results

    def _run(self, values: Mapping[str, Any]) -> None:
        descriptor, operands, program = self._descriptor, Operands(), self._program
        tensors, arrays = descriptor.inputs | descriptor.outputs, list[Array]()
        for name, value in values.items():
            if name in _TENSORS:
                arrays.append(operands.read(name, value, tensors[name].shape).array)
            else:
                arrays += list(value) if name in _PAIRS else [value]
        if (placements := operands.placements) != self._layouts:
            key = descriptor, *placements.values()
            program = cached(key, lambda: _plan(descriptor, placements))
        addresses = [*map(address_of, arrays)]
        if isinstance(program, ConvProgram):
            program.run(addresses, values["weight"])
        elif isinstance(program, NormProgram):
            program.run(addresses)
        else:
            program.run_at(addresses)

    def _state(self) -> State:
        return {"descriptor": self._descriptor}

    def __repr__(self) -> str:
        return f"Primitive({self._descriptor})"


def _plan(
    descriptor: Descriptor, placements: Mapping[str, Placement]
) -> ConvProgram | NormProgram | Program:
    tensors = descriptor.inputs | descriptor.outputs
    if isinstance(descriptor, BatchNormDescriptor):
        names = [part for name in tensors for part in _PAIRS.get(name, [name])]
        return NormProgram(descriptor._problem, placements, names)
    if isinstance(descriptor, ConvDescriptor):
        check_algorithm(descriptor.algorithm)
        problem = descriptor._problem
        op = Conv(problem.window, problem.groups, problem.activation, descriptor.algorithm)
        placed = {name: (t.shape, placements.get(name, t.layout)) for name, t in tensors.items()}
        return ConvProgram(op, placed, keeps_weight=False)
    return plan_conversion(descriptor.data.shape, placements["x"], placements["y"])


def _input(name: str, value: object, tensor: TensorDescriptor) -> Array | Tensor:
    if value is None:
        raise ArgumentTypeError(f"{name} must be given, as this primitive reads it")
    if name in _TENSORS:
        return value if isinstance(value, Tensor) else as_float32(name, value)
    is_vector = tensor.dtype == "float32"
    return _exactly(
        name, np.require(as_float32(name, value), None, "C") if is_vector else value, tensor
    )


def _new_output(name: str, tensor: TensorDescriptor) -> Array | Tensor:
    if name in _TENSORS:
        return Tensor.wrap(empty(tensor.storage_shape), tensor)
    is_vector = tensor.dtype == "float32"  # an empty batch leaves its statistics unwritten
    return np.full(tensor.shape, np.nan, np.float32) if is_vector else empty(tensor.shape, np.uint8)


def _output(name: str, value: object, tensor: TensorDescriptor) -> Array | Tensor:
    """`value` as memory that can be written in place."""
    if name in _TENSORS:
        if not isinstance(value, Tensor):
            return check_output(name, value)
        check_output(name, value.storage)
        return value
    if not (hasattr(value, "__dlpack__") or isinstance(value, Tensor)):
        raise ArgumentTypeError(f"{name} must be an array, got {type(value).__name__}")
    array = _exactly(name, value, tensor)
    if not array.flags.writeable:
        raise ArgumentError(f"{name} must be writeable, got an array that is not")
    return array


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
