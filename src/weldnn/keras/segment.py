"""Some calls of layers that run as one plan, and that differentiation sees as one function."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import keras
from keras import KerasTensor

from weldnn.core.arrays import Shape
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.errors import WeldnnError
from weldnn.framework.function import PartialShape, TensorFunction
from weldnn.graph.ir import Graph
from weldnn.keras import private
from weldnn.keras.backends import backend
from weldnn.keras.network import Call, Known
from weldnn.keras.translation import translate
from weldnn.keras.translators.pointwise import RANDOM_LAYERS
from weldnn.keras.translators.translator import Translator, dtype_named

_MOST_SHAPES = 64
_MAY_RETURN_INPUT = keras.layers.Activation, keras.layers.Identity, private.Cast, *RANDOM_LAYERS

is_plain = ContextVar("is_plain", default=False)
"""Whether all layers are to run in Keras for now."""


@contextmanager
def plain_keras() -> Iterator[None]:
    token = is_plain.set(True)
    try:
        yield
    finally:
        is_plain.reset(token)


class LayerSegment:
    """Runs some calls as one function of the back end's tensors.

    `trials` has each call's translation by itself. `outputs` are the tensors that others read.
    Its function takes the inputs and the variables. It gives the outputs, the logits of some of
    them, and the variables' new values. With `has_open_sizes`, a plan covers all sizes that the
    inputs leave open, and otherwise only their batch sizes. Sizes that turn out to differ from the
    declared ones are opened too.
    """

    def __init__(
        self,
        trials: Mapping[Call, tuple[Translator, Known]],
        outputs: Sequence[KerasTensor],
        *,
        training: bool,
        has_open_sizes: bool,
    ) -> None:
        self.calls, self._outputs, self._training = [*trials], outputs, training
        made = {id(y) for call in trials for y in call.outputs}
        self._inputs = [*{id(x): x for c in trials for x in c.inputs if id(x) not in made}.values()]
        translators = [t for t, _ in trials.values()]
        self._variables = [*{id(v): v for t in translators for v in t.variables}.values()]
        updated = {id(t.variables[place]) for t in translators for place in t.updates}
        self._state = [v for v in self._variables if id(v) in updated]
        with_logits = _with_logits(trials) if keras.config.backend() == "tensorflow" else ()
        self._with_logits = [y for y in outputs if id(y) in with_logits]
        self._refusals = LruCache(_MOST_SHAPES, 1, lambda _: 0)
        variables = [*enumerate(self._variables, len(self._inputs))]
        results = [y.dtype for y in (*outputs, *self._with_logits)]
        open_axes = [
            tuple(a for a, n in enumerate(x.shape) if n is None and (has_open_sizes or not a))
            for x in self._inputs
        ]
        self._function = TensorFunction(
            build=self._build,
            plain=self._plain,
            output_shapes=self._output_shapes,
            output_dtypes=[*map(dtype_named, (*results, *map(private.stored_dtype, self._state)))],
            differentiable=len(results),
            open_axes=open_axes,
            weights=[i for i, v in variables if id(v) not in updated],
            state=[i for i, v in variables if id(v) in updated],
        )
        self.bridge = backend().Bridge(self._function)

    def run(self, known: Known) -> str | None:
        """Add its outputs to what is known, or else return why Keras has to run its calls."""
        inputs = [known[id(x)] for x in self._inputs]
        if reason := self.why_not(inputs):
            return reason
        self._open_varying_sizes(inputs)
        with private.AutocastScope(None):
            results = iter(self.bridge(*inputs, *(v.value for v in self._variables)))
        known.update(zip(map(id, self._outputs), results, strict=False))
        for y, logits in zip(self._with_logits, results, strict=False):
            private.set_logits(known[id(y)], logits)
        for variable, value in zip(self._state, results, strict=True):
            variable.assign(value)
        return None

    def why_not(self, inputs: Sequence[Any]) -> str | None:
        """Why Keras has to run its calls on these inputs, or None."""
        if reason := backend().why_not(inputs):
            return str(reason)
        for x, declared in zip(inputs, self._inputs, strict=True):
            if private.get_keras_mask(x) is not None:
                return "an input has a mask"
            if keras.backend.standardize_dtype(x.dtype) != declared.dtype:
                return f"an input is not {declared.dtype}, as was declared"
        shapes = tuple(tuple(x.shape) for x in inputs)
        return self._refusals.get(shapes, lambda: self._refusal(shapes)) or None

    def _open_varying_sizes(self, inputs: Sequence[Any]) -> None:
        """A layer, or a sequential model without an `Input`, declares the first shape it gets."""
        open_axes = [
            tuple(
                a for a, n in enumerate(declared.shape) if a in axes or n not in (None, x.shape[a])
            )
            for x, declared, axes in zip(
                inputs, self._inputs, self._function.open_axes, strict=True
            )
        ]
        if open_axes != self._function.open_axes:
            self._function = replace(self._function, open_axes=open_axes)
            self.bridge = backend().Bridge(self._function)

    def _refusal(self, shapes: Sequence[Any]) -> str:
        """Why no graph takes these shapes, or "". Keras then gives its own result, or its error."""
        if any(0 in shape for shape in shapes):
            return "an input is empty"
        if any(len(shape) != len(x.shape) for shape, x in zip(shapes, self._inputs, strict=True)):
            return "an input has another rank than was declared"
        try:
            if all(None not in shape for shape in shapes):
                self._build(shapes)
        except WeldnnError as error:
            return str(error)
        return ""

    def _build(self, shapes: Sequence[Shape]) -> Graph:
        t, known = translate(self.calls, self._inputs, shapes, self._training)
        for y in self._outputs:
            t.give(t.keras_order(known[id(y)]), y.dtype)
        for y in self._with_logits:
            t.give(t.keras_order(t.logits[known[id(y)]]), y.dtype)
        for variable in self._state:
            t.give(t.variable(variable), private.stored_dtype(variable))
        return t.graph

    def _plain(self, *tensors: Any) -> list[Any]:
        known = dict(zip(map(id, self._inputs), tensors, strict=False))
        values = zip(self._variables, tensors[len(self._inputs) :], strict=True)
        with plain_keras(), keras.StatelessScope([*values]) as scope:
            for call in self.calls:
                is_layer = isinstance(call.operation, keras.Layer)
                call.apply(
                    call.operation, known, **{"training": self._training} if is_layer else {}
                )
        logits = [private.logits_of(known[id(y)]) for y in self._with_logits]
        state = map(scope.get_current_value, self._state)
        return [*(known[id(y)] for y in self._outputs), *logits, *state]

    def _output_shapes(self, shapes: Sequence[PartialShape]) -> list[PartialShape]:
        given = zip(self._inputs, shapes, strict=False)
        known = {id(x): KerasTensor(shape, x.dtype, name="tensor") for x, shape in given}
        for call in self.calls:
            call.apply(call.operation.compute_output_spec, known)
        outputs = [known[id(y)] for y in (*self._outputs, *self._with_logits)]
        return [tuple(y.shape) for y in (*outputs, *self._state)]


def _with_logits(trials: Mapping[Call, tuple[Translator, Known]]) -> set[int]:
    """The ids of the results of softmaxes and sigmoids, which in Keras carry their logits."""
    found = set[int]()
    for call, (t, known) in trials.items():
        (x, *_), (y,) = call.inputs, call.outputs
        is_same = known[id(y)] is known[id(x)] and x.dtype == y.dtype
        is_passed_on = is_same and isinstance(call.operation, _MAY_RETURN_INPUT)
        if known[id(y)] in t.logits or (is_passed_on and id(x) in found):
            found.add(id(y))
    return found
