import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_close, guarded, signed
from weldnn import (
    Activation,
    ArgumentError,
    ArgumentTypeError,
    BatchNormDescriptor,
    ConvDescriptor,
    Layout,
    Primitive,
    Propagation,
    ReorderDescriptor,
    Tensor,
    TensorDescriptor,
    Usage,
    conv,
    primitive_cache,
)
from weldnn import BatchNormFlags as Flags
from weldnn.reference import norm as reference

SHAPE = (3, 11, 3, 3)
DATA = TensorDescriptor(SHAPE)
TRAINING = BatchNormDescriptor("forward_training", DATA, flags=Flags.RELU)


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.fixture
def cache():
    capacity = primitive_cache.capacity
    primitive_cache.clear()
    yield primitive_cache
    primitive_cache.capacity = capacity


def execute(descriptor, values):
    return Primitive(descriptor).execute(**{name: values[name] for name in descriptor.inputs})


@pytest.mark.parametrize("flags", [*map(Flags, range(32))], ids=int)
def test_every_kind_with_every_set_of_flags(rng, flags):
    x, add, dy = (signed(rng, *SHAPE) for _ in range(3))
    values = {"x": x, "add": add, "dy": dy, "scale": signed(rng, 11), "shift": signed(rng, 11)}
    given, has_scale, has_shift, _, has_add = (flag in flags for flag in Flags)
    fuses = bool(flags & (Flags.RELU | Flags.ADD_RELU))
    statistics = reference.statistics(2 * x + 1 if given else x)
    values["mean"], values["variance"] = statistics
    scale, shift = values["scale"] if has_scale else None, values["shift"] if has_shift else None
    y = reference.batch_norm(x, scale, shift, *statistics, 0.01, add if has_add else None)
    gated = dy * (y > 0) if fuses else dy
    gradients = reference.batch_norm_backward(gated, x, scale, *statistics, 0.01, given)
    expected = {"y": np.maximum(y, 0) if fuses else y, "dadd": gated, **values}
    expected |= zip(("dx", "dscale", "dshift"), gradients, strict=True)

    inference, training = (
        BatchNormDescriptor(kind, DATA, epsilon=0.01, flags=flags)
        for kind in ("forward_inference", "forward_training")
    )
    backward, data_only = (
        BatchNormDescriptor(kind, DATA, hint=training) for kind in ("backward", "backward_data")
    )
    forward_inputs = 1 + 2 * given + has_scale + has_shift + has_add
    for descriptor, counts in [
        (inference, (forward_inputs, 1)),
        (training, (forward_inputs, 1 + 2 * (not given) + fuses)),
        (backward, (4 + has_scale + fuses, 1 + has_scale + has_shift + has_add)),
        (data_only, (4 + has_scale + fuses, 1 + has_add)),
    ]:
        assert (descriptor.input_count, descriptor.output_count) == counts
        outputs = execute(descriptor, values)
        assert outputs.keys() == descriptor.outputs.keys()
        if "workspace" in outputs:
            values["workspace"] = outputs.pop("workspace")
        for name, found in outputs.items():
            assert_close(np.asarray(found), expected[name], 2e-6)


def test_queries_compile_nothing(cache):
    data = TensorDescriptor((2, 20, 5, 6, 7), "nCdhw16c")
    d = BatchNormDescriptor("forward_training", data, flags=Flags.SCALE | Flags.RELU)
    assert (d.batch, d.channels, d.depth, d.height, d.width) == (2, 20, 5, 6, 7)
    assert [*map(d.usage, ["scale", "mean", "shift"])] == [Usage.INPUT, Usage.OUTPUT, Usage.UNUSED]
    assert [*map(d.tensor, ["y", "mean", "dx"])] == [data, TensorDescriptor([20]), None]
    assert d.workspace_bytes == d.tensor("workspace").nbytes == 2 * 32 * 210 // 8
    assert TRAINING.workspace_bytes == 38
    line = BatchNormDescriptor("forward_inference", TensorDescriptor((0, 3, 9)), flags=Flags.RELU)
    assert (line.depth, line.height, line.width, line.workspace_bytes) == (1, 1, 9, 0)
    assert (line.has_zero_dimension, d.has_zero_dimension) == (True, False)
    assert cache.misses == 0
    with pytest.raises(FrozenInstanceError):
        d.epsilon = 1


def test_packed_scale_and_shift_with_mixed_layouts(rng):
    x, dy, pair = signed(rng, *SHAPE), signed(rng, *SHAPE), signed(rng, 2, 11)
    flags = Flags.SCALE | Flags.SHIFT | Flags.RELU
    blocked, last = TensorDescriptor(SHAPE, "nChw8c"), TensorDescriptor(SHAPE, "nhwc")
    forward = BatchNormDescriptor("forward_training", blocked, flags=flags, packed=True)
    backward = BatchNormDescriptor("backward", DATA, last, hint=forward)
    assert (forward.input_count, backward.input_count, backward.output_count) == (2, 6, 2)
    values = {"x": Tensor(x, "nChw8c"), "dy": Tensor(dy, "nChw16c"), "scale_shift": pair}
    values |= execute(forward, values)
    gradients = execute(backward, values)
    statistics = reference.statistics(x)
    y = reference.batch_norm(x, *pair, *statistics, 1e-5, None, Activation("relu"))
    dx, *expected = reference.batch_norm_backward(dy * (y > 0), x, pair[0], *statistics, 1e-5)
    assert (values["y"].descriptor, gradients["dx"].descriptor) == (blocked, last)
    assert not values["y"].storage[:, -1, ..., 3:].any()
    assert_close(np.asarray(values["y"]), y)
    assert_close(np.asarray(gradients["dx"]), dx)
    assert_close(gradients["dscale_shift"], np.array(expected))


def test_a_post_op_with_a_slope(rng):
    x, slope = signed(rng, *SHAPE), Activation("leaky_relu", 0.25)
    y = execute(BatchNormDescriptor("forward_inference", DATA, post_op=slope), {"x": x})["y"]
    expected = reference.batch_norm(x, None, None, *reference.statistics(x), 1e-5, None, slope)
    assert_close(np.asarray(y), expected)


def test_a_zero_dimension_writes_only_zero_gradients():
    data, vector = TensorDescriptor((0, 3, 2)), np.full(3, 7, np.float32)
    x = np.zeros(data.shape)
    outputs = Primitive(BatchNormDescriptor("forward_training", data)).execute(x=x, mean=vector)
    assert_array_equal(vector, 7)
    assert_array_equal(outputs["variance"], np.nan)
    backward = Primitive(BatchNormDescriptor("backward", data, flags=Flags.SHIFT))
    backward.execute(x=x, dy=x, mean=np.ones(3), variance=np.ones(3), dshift=vector)
    assert_array_equal(vector, 0)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("sideways", {}, "kind must be one of"),
        ("forward_training", {"flags": 32}, "flags must be among"),
        ("forward_training", {"flags": -1}, "flags must be among"),
        ("forward_training", {"data": TensorDescriptor([4])}, "2 to 5 axes"),
        ("forward_training", {"data": SHAPE}, "must be a TensorDescriptor"),
        ("forward_training", {"gradient": DATA}, "for backward kinds"),
        ("forward_training", {"post_op": "leaky_relu"}, "post_op must be None or relu"),
        ("forward_inference", {"post_op": "elu"}, "post_op must be"),
        ("forward_inference", {"packed": True, "flags": Flags.SCALE}, "SCALE and SHIFT"),
        ("backward", {"post_op": "relu"}, "post_op must be None for backward"),
        ("backward", {"gradient": TensorDescriptor((3, 11, 9))}, "gradient must have shape"),
        ("backward_data", {"gradient": TensorDescriptor((3, 11, 9))}, "gradient must have shape"),
        ("backward", {"flags": Flags.RELU}, "hint must be the forward descriptor"),
        ("backward", {"flags": Flags.NONE, "hint": TRAINING}, "flags must fuse"),
        ("backward", {"data": TensorDescriptor((3, 11)), "hint": TRAINING}, "the hint's data"),
    ],
)
def test_bad_descriptors_are_refused(kind, arguments, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        BatchNormDescriptor(kind, **{"data": DATA} | arguments)


VECTOR = np.zeros(11, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": None}, "x must be given"),
        ({"x": np.ones((3, 11))}, "x must have shape"),
        ({"y": Tensor(np.ones((3, 11)))}, "y must have shape"),
        ({"scale": VECTOR}, "scale must be left out"),
        ({"src": VECTOR}, "an argument must be one of"),
        ({"workspace": np.zeros(37, np.uint8)}, r"workspace must have shape \(38,\)"),
        ({"mean": np.zeros(11)}, "mean must be float32"),
        ({"mean": VECTOR, "variance": VECTOR}, "must not overlap"),
    ],
)
def test_bad_executions_are_refused(arguments, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        Primitive(TRAINING).execute(**{"x": np.ones(SHAPE)} | arguments)


def test_the_cache_counts_and_evicts_the_least_recent(cache):
    a, b, c = (BatchNormDescriptor("forward_inference", DATA, epsilon=e) for e in (1, 2, 3))
    cache.capacity = 2
    first = Primitive(a)
    for descriptor in b, BatchNormDescriptor("forward_inference", DATA, epsilon=1.0), c, a:
        Primitive(descriptor)
    assert (cache.hits, cache.misses, len(cache)) == (2, 3, 2)
    Primitive(b)
    assert cache.misses == 4
    cache.clear()
    assert not np.any(first.execute(x=np.ones(SHAPE))["y"])
    assert (cache.hits, cache.misses, len(cache)) == (0, 0, 0)


def test_threads_share_the_cache_and_its_primitives(rng, cache):
    inputs = [signed(rng, *SHAPE) for _ in range(40)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: execute(TRAINING, {"x": x}), inputs))
    assert (cache.hits + cache.misses, len(cache)) == (40, 1)
    for x, result in zip(inputs, results, strict=True):
        assert_close(result["mean"], reference.statistics(x)[0])


def laid_out(x, layout):
    if block := layout.block:
        x = np.pad(x, [(0, 0), (0, -x.shape[1] % block), *[(0, 0)] * (x.ndim - 2)])
        return np.moveaxis(x.reshape(len(x), -1, block, *x.shape[2:]), 2, -1)
    return np.moveaxis(x, 1, -1) if layout is Layout.CHANNELS_LAST else x


@pytest.mark.parametrize("shape", [(2, 43, 3, 5), (3, 5), (2, 16, 9), (1, 9, 2, 2, 2)])
def test_reorders_between_any_two_layouts(rng, shape):
    x = signed(rng, *shape)
    for layouts in itertools.product(Layout, repeat=2):
        data, result = (TensorDescriptor(shape, layout) for layout in layouts)
        source = Tensor.wrap(guarded(laid_out(x, data.layout)), data)
        y = Tensor.wrap(guarded(np.full(result.storage_shape, np.nan, np.float32)), result)
        Primitive(ReorderDescriptor(data, result)).execute(x=source, y=y)
        assert_array_equal(y.storage, laid_out(x, result.layout))
        assert_array_equal(np.asarray(y), x)


def test_layout_tags():
    tags = ["nc", "ncdhw", "NHWC", "nwc", "nCw8c", "nCdhw16c"]
    assert [Layout(tag).value for tag in tags] == ["nchw"] * 2 + ["nhwc"] * 2 + [
        "nChw8c",
        "nChw16c",
    ]
    with pytest.raises(ArgumentError, match="layout must be"):
        Layout("nChw4c")


@pytest.mark.parametrize("kind", Propagation)
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_ndims_and_is_training(kind, rank):
    data = TensorDescriptor((2,) * rank, "nChw8c")
    for descriptor in BatchNormDescriptor(kind, data), ConvDescriptor(kind, data, data.shape):
        assert descriptor.ndims == data.ndims == rank
        assert descriptor.is_training is (kind.value == "forward_training")
    reorder = ReorderDescriptor(data, data)
    assert (reorder.ndims, reorder.is_training) == (rank, False)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 5), (0, 3, 4)])
def test_a_plain_tensor_shares_its_memory_through_dlpack(layout, shape):
    values = signed(np.random.default_rng(0), *shape)
    tensor = Tensor(values, layout)
    shared = np.from_dlpack(tensor)
    assert_array_equal(shared, values, strict=True)
    tensor.storage[...] *= 2
    assert_array_equal(shared, 2 * values)
    assert tensor.__dlpack_device__() == values.__dlpack_device__()


def test_pytorch_writes_into_a_tensor_through_dlpack():
    torch = pytest.importorskip("torch")
    tensor = Tensor(np.ones((2, 3, 4, 5)), "nhwc")
    assert torch.from_dlpack(tensor).mul_(3).is_contiguous(memory_format=torch.channels_last)
    assert (tensor.storage == 3).all()


def test_a_blocked_tensor_refuses_dlpack_but_still_serves_as_an_input():
    values, weight = signed(np.random.default_rng(0), 1, 3, 4), np.ones((3, 3, 1))
    tensor = Tensor(values, "nChw8c")
    with pytest.raises(BufferError, match="blocks of nChw8c"):
        np.from_dlpack(tensor)
    assert_array_equal(conv(tensor, weight), conv(values, weight))
    with pytest.raises(ArgumentTypeError, match="out must be"):
        conv(values, weight, out=tensor)
