"""Reshaping, padding, cropping and joining."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from keras import layers
from keras.src.ops import numpy as operations

from weldnn.graph.compose import inferred_shape
from weldnn.graph.ir import Value
from weldnn.keras.translators.translator import (
    Translator,
    Translators,
    channel_axis,
    each_rank,
    require,
)


def _in_keras_order(function: Callable[..., Value], t: Translator, layer: Any, x: Value) -> Value:
    return t.graph_order(function(t, layer, t.keras_order(x)))


def _flatten(t: Translator, layer: Any, x: Value) -> Value:
    return t.flatten(t.move_axis(x, channel_axis(layer), -1) if len(x.shape) > 1 else x)


def _reshape(t: Translator, x: Value, shape: Sequence[Any]) -> Value:
    return t.reshape(x, inferred_shape(x, shape))


def _reshape_operation(t: Translator, operation: Any, x: Value) -> Value:
    shape = np.ravel(np.array(operation.newshape, object)).tolist()
    require(all(isinstance(size, int) for size in shape), "a shape that is computed")
    return _reshape(t, x, shape)


def _squeeze(t: Translator, operation: Any, x: Value) -> Value:
    require(operation.axis is not None, "a squeeze of whichever axes have size 1")
    return t.squeeze(x, np.ravel(operation.axis).tolist())


def _transpose(t: Translator, operation: Any, x: Value) -> Value:
    rank = len(x.shape)
    return t.transpose(x, [axis % rank for axis in operation.axes or range(rank)[::-1]])


def _sides(pairs: Any) -> list[list[int]]:
    """For each spatial axis, the cells before and after."""
    return np.reshape(pairs, (-1, 2)).tolist()  # type: ignore[no-any-return]


def _zero_pad(t: Translator, layer: Any, x: Value) -> Value:
    before, after = ((0, 0, *side) for side in zip(*_sides(layer.padding), strict=True))
    return t.on_channels(x, channel_axis(layer), lambda image: t.pad(image, before, after))


def _crop(t: Translator, layer: Any, x: Value) -> Value:
    def crop(image: Value) -> Value:
        for axis, (before, after) in enumerate(_sides(layer.cropping), 2):
            require(before + after < image.shape[axis], "a crop that leaves nothing")
            image = t.narrow(image, axis, before, -after or None)
        return image

    return t.on_channels(x, channel_axis(layer), crop)


def _concatenate(t: Translator, layer: Any, parts: Sequence[Value]) -> Value:
    require(layer.axis is not None, "joining without an axis")
    require(all(isinstance(x, Value) for x in parts), "joining constants")
    return t.concat(t.axis(parts[0], layer.axis), *parts)


def _stack(t: Translator, operation: Any, parts: Sequence[Value]) -> Value:
    require(all(isinstance(x, Value) for x in parts), "joining constants")
    slices = [t.graph_order(t.unsqueeze(t.keras_order(x), [operation.axis])) for x in parts]
    return _concatenate(t, operation, slices)


def _index(t: Translator, _: Any, x: Value, key: Any) -> Value:
    """Indexing by numbers, by slices without steps, and by an ellipsis."""
    keys, dropped = [*key] if isinstance(key, tuple) else [key], []
    if gaps := [place for place, entry in enumerate(keys) if entry is Ellipsis]:
        keys[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(x.shape) - len(keys) + 1)
    for axis, entry in enumerate(keys):
        if type(entry) is int:
            x = t.select(x, t.axis(x, axis), entry)
            dropped.append(axis)
            continue
        is_plain = isinstance(entry, slice) and entry.step in {None, 1}
        bounds = (entry.start, entry.stop) if is_plain else ()
        require(is_plain and all(isinstance(n, int | None) for n in bounds), "this kind of index")
        x = x if entry == slice(None) else t.narrow(x, t.axis(x, axis), *bounds)
    return t.graph_order(t.squeeze(t.keras_order(x), dropped))


_IN_KERAS_ORDER: Translators = {
    layers.Flatten: _flatten,
    layers.Reshape: lambda t, layer, x: _reshape(t, x, (x.shape[0], *layer.target_shape)),
    layers.Permute: lambda t, layer, x: t.transpose(x, (0, *layer.dims)),
    operations.Reshape: _reshape_operation,
    operations.Transpose: _transpose,
    operations.Squeeze: _squeeze,
    operations.ExpandDims: lambda t, operation, x: t.unsqueeze(
        x, np.ravel(operation.axis).tolist()
    ),
}
TRANSLATORS: Translators = {
    **{kind: partial(_in_keras_order, function) for kind, function in _IN_KERAS_ORDER.items()},
    **dict.fromkeys(each_rank("ZeroPadding{}D"), _zero_pad),
    **dict.fromkeys(each_rank("Cropping{}D"), _crop),
    **dict.fromkeys([layers.Concatenate, operations.Concatenate], _concatenate),
    operations.Stack: _stack,
    operations.GetItem: _index,
}
