"""Translates calls of layers into a graph, and tells which calls it cannot take."""

from collections.abc import Sequence
from functools import partial

from keras import KerasTensor

from weldnn.core.arrays import Shape
from weldnn.core.errors import WeldnnError
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Convolution
from weldnn.keras.network import Call, Known, is_bare
from weldnn.keras.translators import TRANSLATORS
from weldnn.keras.translators.translator import Translator, UnsupportedError, dtype_named

LACKING = "weldnn lacks this layer"
_STAND_IN = 120  # for an open size: it has many divisors, and ordinary filters fit it


def translate(
    calls: Sequence[Call], inputs: Sequence[KerasTensor], shapes: Sequence[Shape], training: bool
) -> tuple[Translator, Known]:
    """The graph so far, and each tensor's value in it. The variables follow the `inputs`."""
    formats = [getattr(call.operation, "data_format", None) for call in calls]
    t = Translator(training=training, channels_last="channels_first" not in formats)
    given = zip(inputs, shapes, strict=False)
    known = {id(x): t.graph_order(t.take(shape, x.dtype)) for x, shape in given}
    for call in calls:
        t.name, first = call.name, len(t.graph.nodes)
        call.apply(partial(TRANSLATORS[type(call.operation)], t, call.operation), known)
        for node in t.graph.nodes[first:]:
            if isinstance(node.op, Convolution) and call.outputs[0].dtype == "bfloat16":
                node.op = node.op.in_bfloat16()
    return t, known


def try_out(call: Call, training: bool) -> tuple[Translator, Known] | str:
    """The call's translation by itself, or else why Keras has to run it."""
    if type(call.operation) not in TRANSLATORS:
        return LACKING
    if call.kwargs:
        return f"it is given {', '.join(call.kwargs)}"
    if not is_bare(call.operation):
        return "it has an activity regularizer, rematerialization, hooks, or a call of its own"
    if not getattr(call.operation, "built", True):
        return "it is not built yet"
    inputs = [*{id(x): x for x in call.inputs}.values()]
    try:
        for tensor in (*inputs, *call.outputs):
            dtype_named(tensor.dtype)
        shapes = [tuple(_STAND_IN if n is None else n for n in x.shape) for x in inputs]
        t, known = translate([call], inputs, shapes, training)
        _check_shape(t.keras_order(known[id(call.outputs[0])]), call.outputs[0])
    except WeldnnError as error:
        return str(error)
    return t, known


def _check_shape(y: Value, declared: KerasTensor) -> None:
    if 0 in y.shape:
        raise UnsupportedError("its result is empty")
    sizes = zip(y.shape, declared.shape, strict=False)
    if len(y.shape) != len(declared.shape) or any(b not in {a, None} for a, b in sizes):
        raise UnsupportedError("weldnn would give it another shape")
