"""Inputs and outputs that are tied to memory before a run."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.ort.capi.onnxruntime_pybind11_state import InvalidArgument
from weldnn.ort.value import OrtValue, check_device, dtype_of, overwrite


class IOBinding:
    """A run's inputs and outputs, bound to memory. The caller keeps raw addresses valid."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Array | None] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self._inputs[name] = _array_at(name, buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, each run makes a new array."""
        check_device(device_type)
        self._outputs[name] = (
            None if buffer_ptr is None else _array_at(name, buffer_ptr, element_type, shape)
        )

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the latest run, in the order in which they were bound."""
        return [*map(OrtValue, self._results)]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self._results]

    def synchronize_inputs(self) -> None:
        """Does nothing: the CPU's memory is always up to date."""

    def synchronize_outputs(self) -> None:
        """Does nothing: a run has written its outputs when it returns."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise InvalidArgument("bind at least one output before a run")
        results = run(list(self._outputs), self._inputs)
        for index, (name, target) in enumerate(self._outputs.items()):
            if target is not None:
                overwrite(f"the memory bound to output {name!r}", target, results[index])
                results[index] = target
        self._results = results


def _array_at(name: str, address: int, element_type: Any, shape: Sequence[int] | None) -> Array:
    if element_type is None or shape is None:
        raise InvalidArgument(f"the buffer_ptr of {name!r} needs an element_type and a shape")
    dtype, count = dtype_of(element_type), math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise InvalidArgument(f"{name!r} cannot have shape {tuple(shape)} at address {address}")
    memory = memoryview((ctypes.c_byte * (count * dtype.itemsize)).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape) if count else np.empty(shape, dtype)
