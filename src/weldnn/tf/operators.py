"""Convolutions and batch norms on TensorFlow's tensors: each is one operator, with gradients."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape, as_float32
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.conv import broadcasts_to
from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import ArgumentError, ArgumentTypeError, WeldnnError
from weldnn.framework.exporting import is_exporting
from weldnn.framework.function import PartialShape, TensorFunction
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.norm.backward import NormGradient, NormSums
from weldnn.tf.arguments import is_tensor
from weldnn.tf.bridge import Bridge, is_compiled_by_xla
from weldnn.tf.geometry import Geometry, groups_of, output_size

_bridges = LruCache(capacity=512, byte_limit=2**30)
_Tensors = Sequence[Any]
_Shapes = Sequence[PartialShape]


def convolve(
    given: dict[str, Any], geometry: Geometry, activation: Activation | None, is_const: bool
) -> Any:
    """`given` has the input, the filter, and perhaps a bias and an addend."""
    tensors = _as_float32(given)
    x, weight, *rest = shapes = [tuple(tensor.shape) for tensor in tensors]
    axes = geometry.data_format
    _check_rank("input", x, axes)
    _check_rank("filter", weight, "HWIO")
    shape = _conv_shape(geometry, shapes)[0]
    for name, found, wanted in zip(("bias", "add"), rest, [weight[3:], shape], strict=False):
        is_known = None not in (*found, *wanted)
        if is_known and not (broadcasts_to(found, wanted) if name == "add" else found == wanted):
            raise ArgumentError(f"{name} must have shape {wanted}, got {found}")
    if 0 in shape and None not in shape:  # with oneDNN, TensorFlow's own result has a wrong shape
        return _like(given["input"], tf.broadcast_to(sum(map(tf.reduce_sum, tensors)), shape))
    function = partial(
        TensorFunction,
        build=partial(_conv_graph, geometry, activation),
        plain=partial(_plain_conv, geometry, activation),
        output_shapes=partial(_conv_shape, geometry),
        output_dtypes=[FLOAT32],
        differentiable=1,
        open_axes=[(0,), (), (), (0,) * (len(shapes[-1]) == len(axes))][: len(shapes)],
        weights=[1] * is_const,
    )
    key = geometry.key, activation, is_const and id(given["filter"]), *map(len, shapes)
    (y,) = _call(key, function, tensors)
    return _like(given["input"], y)


def constant_value(setting: Any) -> Any:
    """A setting such as `paddings` may be a tensor, if its value is known while tracing."""
    if not is_tensor(setting):
        return setting
    if (value := tf.get_static_value(setting)) is None:
        raise ArgumentError("paddings, strides and dilations must be constants")
    return value.tolist()


def _conv_shape(geometry: Geometry, shapes: _Shapes) -> _Shapes:
    x, (*kernel, inputs, outputs) = (
        dict(zip(geometry.data_format, shapes[0], strict=True)),
        shapes[1],
    )
    size: Any = x["H"], x["W"], *kernel
    if None not in (x["C"], inputs, outputs):
        groups_of(x["C"], (outputs, inputs))  # type: ignore[arg-type]
    height, width = (
        (None, None) if None in size else output_size(geometry.window(size[:2], size[2:]))
    )
    y = {"N": x["N"], "H": height, "W": width, "C": outputs}
    return [tuple(y[axis] for axis in geometry.data_format)]


def _conv_graph(
    geometry: Geometry, activation: Activation | None, shapes: Sequence[Shape]
) -> Graph:
    g, (x, filters, *rest) = _composer(shapes)
    x, weight = _to_image(g, x, geometry.data_format), g.transpose(filters, (3, 2, 0, 1))
    window = geometry.window(x.shape[2:], weight.shape[2:])
    y = g.add(Conv(window, groups_of(x.shape[1], weight.shape)), x, weight, *rest[:1])
    for addend in rest[1:]:
        full = g.unsqueeze(addend, range(len(y.shape) - len(addend.shape)))
        image = _to_image(g, full, geometry.data_format)
        if not broadcasts_to(image.shape, y.shape):
            raise ArgumentError(f"add must broadcast to the result, got shape {addend.shape}")
        y = g.apply("add", y, image)
    y = g.apply(activation, y) if activation else y
    g.graph.outputs.append(_from_image(g, y, geometry.data_format))
    return g.graph


def _plain_conv(geometry: Geometry, activation: Activation | None, *tensors: Any) -> _Tensors:
    (x, filters, *rest), is_planar = tensors, geometry.data_format == "NCHW"
    x = tf.transpose(x, (0, 2, 3, 1)) if is_planar else x
    padded = tf.pad(x, [(0, 0), *geometry.sides.tolist(), (0, 0)])
    mode = "SAME" if geometry.mode == "SAME" else "VALID"
    y = tf.nn.conv2d(padded, filters, geometry.stride, mode, dilations=geometry.dilation)
    y = sum(rest[:1], y)
    y = sum(rest[1:], tf.transpose(y, (0, 3, 1, 2)) if is_planar else y)
    if activation:
        slope = activation.parameters if activation.name == "leaky_relu" else ()
        y = getattr(tf.nn, activation.name)(y, *slope)
    return [y]


def normalize(
    given: dict[str, Any], epsilon: float, factor: float, axes: str, is_training: bool
) -> _Tensors:
    """`given` has x, scale and offset, and the mean and the variance if they are used."""
    tensors = _as_norm_operands(given, axes)
    if 0 in tensors[0].shape:
        return [_like(given["x"], tensors[0]), *[tf.fill(tf.shape(tensors[1]), math.nan)] * 4]
    settings = epsilon, factor, axes, is_training
    function = partial(
        TensorFunction,
        build=partial(_norm_graph, *settings),
        plain=partial(_plain_norm, *settings),
        output_shapes=lambda shapes: [shapes[0], *[shapes[1]] * 4 * is_training],
        output_dtypes=[FLOAT32] * (5 if is_training else 1),
        differentiable=1,
        open_axes=[(0,)],
        state=[3, 4] * is_training,
    )
    y, *statistics = _call(("norm", *settings), function, tensors)
    return [_like(given["x"], y), *(statistics or map(tf.stop_gradient, tensors[3:] * 2))]


def _norm_graph(
    epsilon: float, factor: float, axes: str, is_training: bool, shapes: Sequence[Shape]
) -> Graph:
    g, (x, scale, offset, *old) = _composer(shapes)
    image, batch, used = _to_image(g, x, axes), list[Value](), list[Value]()
    if is_training:
        y, *used = g.training_norm(image, scale, offset, epsilon)
        count = g.number(math.prod(image.shape) // image.shape[1])
        bessel = g.apply("divide", count, g.apply("maximum", g.apply("subtract", count, 1), 1))
        batch = [used[0], g.apply("multiply", used[1], bessel)]
        pairs = zip(old, batch, strict=False)
        batch = [g.moving_average(a, b, 1 - factor, factor) for a, b in pairs] or batch
    else:
        y = g.frozen_norm(image, scale, offset, old[0], old[1], epsilon)
    g.graph.outputs += _from_image(g, y, axes), *batch, *used
    return g.graph


def _plain_norm(epsilon: float, factor: float, axes: str, is_training: bool, *tensors: Any) -> Any:
    (x, scale, offset, *old), column = tensors, [-1 if axis == "C" else 1 for axis in axes]
    batch = used = old
    if is_training:
        used = [*tf.nn.moments(x, [i for i, axis in enumerate(axes) if axis != "C"])]
        count = tf.cast(tf.size(x) // tf.size(scale), tf.float32)
        batch = [used[0], used[1] * count / tf.maximum(count - 1, 1)]
        batch = [(1 - factor) * a + factor * b for a, b in zip(old, batch, strict=False)] or batch
    vectors = (tf.reshape(vector, column) for vector in (*used, offset, scale))
    statistics = map(tf.stop_gradient, (*batch, *used) * is_training)
    return tf.nn.batch_normalization(x, *vectors, epsilon), *statistics


def norm_gradients(given: dict[str, Any], epsilon: float, axes: str, is_training: bool) -> _Tensors:
    """`given` has x, y_backprop, the scale and the two reserve spaces."""
    tensors, settings = _as_norm_operands(given, axes), (epsilon, axes, is_training)
    function = partial(
        TensorFunction,
        build=partial(_norm_gradient_graph, *settings),
        plain=partial(_plain_norm_gradients, *settings),
        output_shapes=lambda shapes: [shapes[0], shapes[2], shapes[2]],
        output_dtypes=[FLOAT32] * 3,
        differentiable=3,
        open_axes=[(0,), (0,)],
        has_backward=False,
    )
    if 0 in tensors[0].shape:
        dx, *others = map(tf.zeros_like, (tensors[0], tensors[2], tensors[2]))
    else:
        dx, *others = _call(("norm gradients", *settings), function, tensors)
    return [_like(given["x"], dx), *others, tf.zeros([0]), tf.zeros([0])]


def _norm_gradient_graph(
    epsilon: float, axes: str, is_training: bool, shapes: Sequence[Shape]
) -> Graph:
    g, (x, dy, scale, *statistics) = _composer(shapes)
    x, dy = (_to_image(g, tensor, axes) for tensor in (x, dy))
    sums = g.outputs_of(NormSums(epsilon), dy, x, *statistics)
    source, *terms = (x, *sums) if is_training else (None, None, None)
    dx = g.add(NormGradient(epsilon), dy, source, scale, *statistics, *terms)
    g.graph.outputs += _from_image(g, dx, axes), *sums
    return g.graph


def _plain_norm_gradients(epsilon: float, axes: str, is_training: bool, *tensors: Any) -> Any:
    x, dy, scale, *statistics = map(tf.identity, tensors)
    with tf.GradientTape() as tape:
        tape.watch(sources := [x, scale, tf.zeros_like(scale)])
        given = [] if is_training else statistics
        y = _plain_norm(epsilon, 1, axes, is_training, *sources, *given)[0]
    return tape.gradient(y, sources, dy)


def _call(key: Hashable, function: Callable[[], TensorFunction], tensors: _Tensors) -> _Tensors:
    if not tf.executing_eagerly() and is_exporting():
        return function().plain(*tensors)
    if is_compiled_by_xla():
        raise WeldnnError("TensorFlow's XLA cannot take weldnn's operators: pass jit_compile=False")
    return _bridges.get(key, lambda: Bridge(function()))(*tensors)


def _composer(shapes: Sequence[Shape]) -> tuple[Composer, list[Value]]:
    inputs = [Value(shape, FLOAT32) for shape in shapes]
    return Composer(Graph(inputs)), inputs


def _to_image(g: Composer, x: Value, axes: str) -> Value:
    return x if axes[1] == "C" else g.transpose(x, (0, len(axes) - 1, *range(1, len(axes) - 1)))


def _from_image(g: Composer, y: Value, axes: str) -> Value:
    return y if axes[1] == "C" else g.transpose(y, (0, *range(2, len(axes)), 1))


def _as_float32(given: dict[str, Any]) -> list[Any]:
    tensors = []
    for name, value in given.items():
        tensor = tf.convert_to_tensor(value if is_tensor(value) else as_float32(name, value))
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
            raise ArgumentTypeError(f"{name} must hold real numbers, got {tensor.dtype.name}")
        if tensor.shape.rank is None:
            raise ArgumentError(f"{name} must have a known rank")
        tensors.append(tensor if tensor.dtype == tf.float32 else tf.cast(tensor, tf.float32))
    return tensors


def _as_norm_operands(given: dict[str, Any], axes: str) -> list[Any]:
    tensors = _as_float32(given)
    _check_rank("x", x := tensors[0].shape, axes)
    for name, tensor in zip(given, tensors, strict=True):
        wanted = x if name in {"x", "y_backprop"} else [x[axes.index("C")]]
        if not tensor.shape.is_compatible_with(wanted):
            raise ArgumentError(f"{name} must have shape {(*wanted,)}, got {(*tensor.shape,)}")
    return tensors


def _check_rank(name: str, shape: PartialShape, axes: str) -> None:
    if len(shape) != len(axes):
        raise ArgumentError(f"{name} must have the axes {axes}, got shape {(*shape,)}")


def _like(x: Any, y: Any) -> Any:
    """A result has the type of a 16-bit input, as in TensorFlow, and is otherwise float32."""
    is_narrow = is_tensor(x) and tf.as_dtype(x.dtype) in {tf.float16, tf.bfloat16}
    return tf.cast(y, x.dtype) if is_narrow else y
