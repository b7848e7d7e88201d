"""Finds the program for a call of a function or a layer, by the arguments as they were given.

Arguments are checked only when they are new, by the function that plans for them. A known call
costs one lookup and the allocation of its results.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from pickle import dumps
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
"""A call's arrays by name, in the order of its program's slots. None marks one that is left out.

Lookups ignore the names, so a function always has the same name in the same place.
"""


class Call:
    """A program, with the results that each run of it has to allocate."""

    def __init__(self, runner: Any, results: Mapping[str, Array]) -> None:
        """`results` are examples, which are not kept. `runner` is None if nothing is to be run."""
        self.runner, self.nbytes = runner, runner.nbytes if runner else 0
        self.allocators = [
            (name, shared_recycler.allocator(a.shape, a.dtype, a.strides))
            for name, a in results.items()
        ]


def prepare_call(
    plan: Callable[..., Call],
    given: Given,
    options: tuple[object, ...],
    checked: tuple[Hashable, ...] = (),
    tensors: Collection[str] = (),
) -> tuple[Any, list[int]]:
    """The call's runner and the addresses of its slots, whose arrays `given` then holds.

    The inputs in `given` become float32 arrays, except for a `Tensor` that `tensors` names, and new
    results follow them. `plan(given, *options, *checked)` checks a call that is new, and may depend
    on no array's values. `options` come from the user, and `checked` are immutable values of ours.
    """
    addresses, key = [], [plan, checked, planning_target()]
    for name, value in given.items():
        if type(value) is not ndarray or value.dtype is not FLOAT32 or not value.flags.aligned:
            if value is None:
                key.append(None)
                continue
            if name in tensors and isinstance(value, Tensor):
                addresses.append(address_of(value.storage))
                key.append(value.descriptor)
                continue
            given[name] = value = as_float32(name, value)
        addresses.append(address_of(value))
        key += value.shape, value.strides
    try:
        # Unlike equality, a pickle tells True from 1 and 1.0, and it holds a list as it is now.
        known = *key, options and dumps(options)
    except Exception:  # noqa: BLE001  # such as a generator, which each call then checks
        known = None
    if not (call := primitives.hit(known)):
        if strided := {name: v.copy() for name, v in given.items() if _is_strided_vector(v)}:
            given |= strided  # kernels load whole vectors of these
            return prepare_call(plan, given, options, checked, tensors)
        make = partial(plan, given, *options, *checked)
        call = primitives.get(known, make) if known else make()
    for name, allocate in call.allocators:
        given[name] = value = allocate()
        addresses.append(address_of(value))
    return call.runner, addresses


def _is_strided_vector(value: object) -> bool:
    return isinstance(value, ndarray) and value.ndim == 1 and not value.flags.c_contiguous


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
