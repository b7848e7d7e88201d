"""Calls functions on JAX's arrays, as custom calls of XLA, with their derivatives."""

import ctypes
import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax
import keras
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from weldnn.core.errors import WeldnnError
from weldnn.framework.function import TensorFunction
from weldnn.framework.native.operator import Operator
from weldnn.framework.native.registry import registry
from weldnn.framework.native.routine import Routine
from weldnn.framework.native.words import ROUTINE
from weldnn.jit.compiler import load_callback
from weldnn.keras.backends import xla_handler
from weldnn.runtime.memory import address_of

_TARGET = "weldnn"
_UNKNOWN_KEY = ctypes.c_char_p(b"this code calls weldnn, and only runs in the process that made it")
_Arrays = Sequence[Any]
_Wanted = tuple[int, ...]


def why_not(inputs: _Arrays) -> str | None:
    """Why Keras has to run everything at this moment, or None."""
    if jax.default_backend() != "cpu":
        return f"JAX runs on a {jax.default_backend()}"
    if keras.distribution.distribution() is not None:
        return "a distribution is set"
    is_dense = all(isinstance(x, jax.Array) for x in inputs)
    return None if is_dense else "an input is not a dense array"


class Bridge:
    def __init__(self, function: TensorFunction) -> None:
        _register_handler()
        self._operator = Operator(function)

    def __call__(self, *inputs: Any) -> _Arrays:
        outputs: _Arrays = _forward(self._operator, (), [*inputs])[0]
        return outputs


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _forward(operator: Operator, wanted: _Wanted, inputs: _Arrays) -> Any:
    """The outputs and, if any gradients are wanted, the arena that `_backward` needs."""
    results = _run(operator.routines(tuple(x.shape for x in inputs), wanted).forward, inputs)
    return (results[:-1], results[-1]) if wanted else (results, None)


def _forward_with_residuals(operator: Operator, wanted: _Wanted, primals: _Arrays) -> Any:
    """Under a second derivative, two levels want different gradients, and each has its arena."""
    inputs, state = [x.value for x in primals], operator.function.state
    needed = tuple(i for i, x in enumerate(primals) if x.perturbed and i not in state)
    outputs, arena = _forward(operator, needed, inputs)
    own = arena if wanted == needed else _forward(operator, wanted, inputs)[1] if wanted else None
    return (outputs, own), (inputs, arena, dict.fromkeys(needed))


def _pull_forward(operator: Operator, _: _Wanted, residuals: Any, cotangents: Any) -> Any:
    (inputs, arena, needed), function = residuals, operator.function
    dys, split = cotangents[0], function.differentiable
    if not all(isinstance(dy, SymbolicZero) for dy in dys[split:]):
        return (_plain_gradients(function, inputs, _instantiated(dys)),)
    found = (
        _backward(operator, (*needed,), inputs, _instantiated(dys[:split]), arena) if needed else []
    )
    return ([*map(dict(zip(needed, found, strict=True)).get, range(len(inputs)))],)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _backward(operator: Operator, wanted: _Wanted, inputs: Any, dys: Any, arena: Any) -> Any:
    routine = operator.routines(tuple(x.shape for x in inputs), wanted).backward
    assert routine
    return _run(routine, [*inputs, *dys, arena])[:-1]


def _backward_with_residuals(operator: Operator, wanted: _Wanted, *operands: Any) -> Any:
    return _backward(operator, wanted, *operands), operands[:2]


def _pull_backward(operator: Operator, wanted: _Wanted, residuals: Any, cotangents: Any) -> Any:
    """A second derivative, which JAX takes of the plain function."""

    def gradients(inputs: _Arrays, dys: _Arrays) -> _Arrays:
        found = _plain_gradients(operator.function, inputs, dys)
        return [found[i] for i in wanted]

    return *jax.vjp(gradients, *residuals)[1](cotangents), None


def _plain_gradients(function: TensorFunction, inputs: _Arrays, dys: _Arrays) -> _Arrays:
    _, pull = jax.vjp(lambda *xs: [*function.plain(*xs)][: len(dys)], *inputs)
    return [*pull([*dys])]


def _instantiated(dys: _Arrays) -> _Arrays:
    return [jax.numpy.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d for d in dys]


_forward.defvjp(_forward_with_residuals, _pull_forward, symbolic_zeros=True)
_backward.defvjp(_backward_with_residuals, _pull_backward)

_keys, _serial_numbers = WeakKeyDictionary[Routine, np.int64](), count()


def _run(routine: Routine, operands: _Arrays) -> list[Any]:
    """XLA gives the backward routine its arena to overwrite, or a copy if it has other readers."""
    if routine not in _keys:
        _keys[routine] = _new_key(routine)
    results = [jax.ShapeDtypeStruct(*form) for form in routine.results]
    reuses = routine.words[ROUTINE.reuses_last_operand]
    aliases = {len(operands) - 1: len(results) - 1} if reuses else {}
    call = jax.ffi.ffi_call(
        _TARGET, results, input_output_aliases=aliases, vmap_method="sequential"
    )
    first, *others = operands
    # JAX's caches would keep any other parameter alive for good, but not a function.
    return [*call(_keeping.bind(first, routine=lambda: routine), *others, key=_keys[routine])]


def _new_key(routine: Routine) -> np.int64:
    """The same in each run of a program, so that JAX's compilation cache still finds its steps."""
    name = repr((next(_serial_numbers), routine.results)).encode() + routine.plan.words
    key = np.frombuffer(hashlib.sha256(name).digest(), np.int64)[0] | 1
    registry().add(int(key), routine.address, routine)
    return np.int64(key)


def _lower_keeping(context: Any, x: Any, *, routine: Callable[[], Routine]) -> _Arrays:
    context.module_context.add_keepalive(routine)
    return [x]


_keeping = Primitive("weldnn_keep")
"""The identity. An executable that has it keeps a routine alive."""
_keeping.def_impl(lambda x, routine: x)
_keeping.def_abstract_eval(lambda x, routine: x)
batching.defvectorized(_keeping)
mlir.register_lowering(_keeping, _lower_keeping)


@cache
def _register_handler() -> tuple[object, Callable[[], None]]:
    """Returns what has to stay alive."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    if not re.search(rf"#define XLA_FFI_API_MAJOR {xla_handler.MAJOR_VERSION}\b", header):
        raise WeldnnError(
            f"JAX {jax.__version__} has another major version of XLA's C interface than "
            f"{xla_handler.MAJOR_VERSION}, the one that weldnn knows"
        )
    text = ctypes.cast(_UNKNOWN_KEY, ctypes.c_void_p).value
    context = np.array([registry().address, text], np.int64)
    handler = load_callback(xla_handler.handle, address_of(context)).function(None)
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    return context, handler
