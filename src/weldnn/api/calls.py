"""Finds the program for a call of a function or a layer, by the arguments as they were given.

Arguments are checked only when they are new, by the function that plans for them. A known call
costs one lookup and the allocation of its results.
"""

import pickle
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from weldnn.api.cache import primitives
from weldnn.api.tensor import Tensor, memory_of, placement_of
from weldnn.core.arrays import Array, as_float32, check_output
from weldnn.core.dtype import FLOAT32
from weldnn.runtime import planning_target
from weldnn.runtime.memory import address_of, shared_recycler

Given = dict[str, Any]
"""A call's arrays by name, in the order of its program's slots. None marks one that is left out."""
Arrays = dict[str, Array]


class Call:
    """A program, with the results that each run of it has to allocate."""

    def __init__(self, runner: Any, results: Mapping[str, Array]) -> None:
        """`results` are examples, which are not kept. `runner` is None if nothing is to be run."""
        self.runner, self.nbytes = runner, runner.nbytes if runner else 0
        self.allocators = [(name, shared_recycler.allocator(a)) for name, a in results.items()]


def prepare_call(
    plan: Callable[..., Call],
    given: Given,
    options: tuple[object, ...],
    *checked: Hashable,
    tensors: Collection[str] = (),
) -> tuple[Any, Arrays]:
    """The call's runner, and its arrays: those given, as float32, and then new results.

    `plan(given, *options, *checked)` checks a new call, and may depend on no array's values.
    `options` come from the user, and `checked` are immutable values of our own. The names in
    `tensors` reach `plan` as a `Tensor` if they are one, and `given` is updated in place.
    """
    arrays, key = {}, [plan, checked, planning_target()]
    for name, value in given.items():
        if type(value) is not ndarray or value.dtype is not FLOAT32 or not value.flags.aligned:
            if value is None:
                key.append(name)
                continue
            if name in tensors and isinstance(value, Tensor):
                arrays[name] = value.storage
                key += name, value.descriptor
                continue
            given[name] = value = as_float32(name, value)
        if len(strides := value.strides) == 1 and strides[0] != 4:  # kernels load whole vectors
            given[name] = value = value.copy()
        arrays[name] = value
        key += name, value.shape, strides
    try:
        # Unlike equality, a pickle tells True from 1 and 1.0, and it holds a list as it is now.
        key.append(options and pickle.dumps(options))
    except Exception:  # noqa: BLE001  # such as a generator, which each call then checks
        call = plan(given, *options, *checked)
    else:
        call = primitives.hit(known := tuple(key)) or primitives.get(
            known, partial(plan, given, *options, *checked)
        )
    for name, allocate in call.allocators:
        arrays[name] = allocate()
    return call.runner, arrays


def add_output(
    given: Given, name: str, out: Any, overwritable: Collection[str], tensors: Collection[str] = ()
) -> None:
    """Add the caller's `out` as `name`. Its shape is left for the plan to check."""
    for other, value in given.items():
        if value is not None and not (other in tensors and isinstance(value, Tensor)):
            given[other] = as_float32(other, value)
    is_tensor = name in tensors and isinstance(out, Tensor)
    array = check_output("out", out.storage if is_tensor else out)
    protect_inputs(given, out := out if is_tensor else array, overwritable)
    given[name] = out


def protect_inputs(inputs: Given, output: Array | Tensor, overwritable: Collection[str]) -> None:
    """Replace each input that writing `output` would spoil by a copy.

    It may be the very memory of an `overwritable` input, since kernels read each element of those
    just before they write it.
    """
    for name, value in inputs.items():
        if value is None or not np.may_share_memory(memory_of(value), memory_of(output)):
            continue
        if name not in overwritable or _elements(value) != _elements(output):
            is_tensor = isinstance(value, Tensor)
            inputs[name] = Tensor(value, value.layout) if is_tensor else value.copy("K")


def _elements(value: Array | Tensor) -> Hashable:
    """What two tensors have in common if each of their elements has the same address."""
    placement = value.layout if isinstance(value, Tensor) else placement_of(value)
    return address_of(memory_of(value)), value.shape, placement


def required(given: Given, *names: str) -> None:
    """Raise for any of these that is None, as for any other value that is no array."""
    for name in names:
        if given[name] is None:
            as_float32(name, None)
