"""Plans for many threads are cut in other ways than those for one, and give the same bits."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import weldnn
from tests.onnx_models import parse
from tests.residual_network import residual_network
from tests.support import guarded, signed
from weldnn.core.activation import Activation
from weldnn.core.dtype import FLOAT32
from weldnn.core.target import KIB, Costs
from weldnn.core.window import make_window
from weldnn.framework.segment import Segment, Signature, WeightCache
from weldnn.graph.ir import Graph, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.norm.forward import Normalize, Statistics
from weldnn.jit.host import active_target, using_target
from weldnn.runtime.memory import address_of
from weldnn.runtime.regions import dense_strides

BY_POSITION = ["transform_inputs", "convolve", "transform_outputs"]
rng = np.random.default_rng(0)


@pytest.fixture(params=[16, 64])
def threads(request):
    return request.param


@pytest.fixture
def both_ways(threads, set_threads):
    """Compares the arrays that `run` plans and computes. Gives one thread's steps, and many's."""

    def compare(run, l2=512 * KIB):
        # Which cut wins depends on caches and costs, so the host's are kept out.
        core = active_target()._replace(l1=32 * KIB, l2=l2, l3=32 * 1024 * KIB, costs=Costs())
        results, steps = [], []
        for count in 1, threads:
            set_threads(count)
            weldnn.primitive_cache.clear()
            with using_target(core._replace(threads=count)), noting() as made:
                results.append(run())
            steps.append(made)
        for alone, shared in zip(*results, strict=True):
            assert np.isfinite(alone).all()
            assert alone.tobytes() == shared.tobytes()
        return steps

    return compare


@contextmanager
def noting():
    steps, take_steps = [], Lowering.take_steps

    def note(lowering):
        steps.extend(taken := take_steps(lowering))
        return taken

    with mock.patch.object(Lowering, "take_steps", note):
        yield steps


def name(step):
    return "fused" if step.bands else dict(step.source.constants)["emit"].__name__


def items(steps, kernel):
    return [step.items for step in steps if name(step) == kernel]


def convolving(x_shape, weight_shape, **options):
    """With a whole epilogue, whose addend is the result of a first call."""
    x, weight = guarded(signed(rng, *x_shape)), signed(rng, *weight_shape)
    bias = signed(rng, weight_shape[0])

    def run():
        layer = weldnn.Conv(weight, bias, channel_axis=-1, activation="relu", **options)
        return [y := layer(x), layer(x, add=-y / 2)]

    return run


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 18, 22, 96), (128, 96, 3, 3), {}),
        ((3, 13, 10, 70), (91, 70, 3, 3), {}),  # spare tiles in the last block, and spare lanes
        ((1, 27, 27, 64), (128, 64, 3, 3), {"stride": 2}),
        ((1, 11, 12, 128), (256, 64, 3, 3), {"groups": 2}),
        ((1, 3, 8, 8, 40), (72, 40, 3, 3, 3), {}),
    ],
)
def test_winograd_shares_out_the_positions(both_ways, target, x_shape, weight_shape, options):
    run = convolving(x_shape, weight_shape, padding=1, algorithm="winograd_f4", **options)
    alone, shared = both_ways(run)
    assert name(alone[-1]) == "fused"
    assert [*map(name, shared[-3:])] == BY_POSITION


def test_winograd_shares_out_both_tiles_and_channels(both_ways, threads, target):
    x_shape = threads // 16, 32, 8 * target.lanes, 8
    alone, shared = both_ways(
        convolving(x_shape, (256, 8, 3, 3), padding=1, algorithm="winograd_f4")
    )
    assert name(alone[-1]) == "fused"
    assert [*map(name, shared[-2:])] == ["transform_inputs", "fused"]
    assert shared[-1].items % threads == 0


def test_a_product_shares_out_both_pixels_and_panels(both_ways, threads, target):
    """Neither would be enough by itself."""
    alone, shared = both_ways(convolving((1, 24, 2100), (threads * target.lanes, 2100, 1)))
    assert alone[-1].items < shared[-1].items == threads


def test_the_bands_of_a_chain_are_not_cut_for_the_threads(both_ways, threads):
    body = "wide = Conv(x, widen) y = Conv<group = 32, pads = [1, 1, 1, 1]>(wide, depthwise)"
    weights = {"widen": signed(rng, 32, 16, 1, 1), "depthwise": signed(rng, 32, 1, 3, 3)}
    proto = parse("(float[64, 16, 12, 40] x) => (float[64, 32, 12, 40] y)", body, **weights)
    x = signed(rng, 64, 16, 12, 40)
    chains = [
        next(step for step in steps if step.bands)
        for steps in both_ways(lambda: [weldnn.load(proto)(x)], l2=16 * KIB)
    ]
    alone, shared = (items(chain.leaves(), "convolve") for chain in chains)
    assert alone == shared != []


@pytest.mark.parametrize(
    ("kernel", "inputs", "side", "algorithm"),
    [
        ("sum_weight_gradient", 40, 3, "direct"),
        ("sum_winograd_gradient", 40, 3, "winograd_f4"),
        ("sum_first_layer_gradient", 3, 7, "direct"),
    ],
)
def test_weight_gradients_take_shorter_blocks(both_ways, target, kernel, inputs, side, algorithm):
    x, dy = signed(rng, 2, inputs, 33, 35), signed(rng, 2, 100, 33, 35)
    weight = signed(rng, 100, inputs, side, side)

    def run():
        return weldnn.Conv(weight, padding=side // 2, algorithm=algorithm).backward(dy, x)[:2]

    alone, shared = both_ways(run)
    assert sum(items(shared, kernel)) > sum(items(alone, kernel)) > 0


def test_a_residual_network(both_ways):
    proto, x = residual_network((48, 96, 192)), signed(rng, 1, 3, 224, 224)
    alone, shared = both_ways(lambda: [weldnn.load(proto)(x)])
    assert items(shared, "transform_outputs")
    assert not items(alone, "transform_outputs")


def test_open_sizes_keep_their_general_plan(both_ways):
    """The transforms of this layer also upsample, concatenate and pool."""
    body = """
        up = Resize(small, "", twice)
        both = Concat<axis = 1>(up, x)
        wide = Conv<pads = [1, 1, 1, 1]>(both, square)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(wide)
        y = Conv(pooled, mix)
    """
    proto = parse(
        "(float[1, 32, h, w] small, float[1, 32, H, W] x) => (float[1, 64, ?, ?] y)",
        body,
        twice=[1.0, 1.0, 2.0, 2.0],
        square=signed(rng, 128, 64, 3, 3),
        mix=signed(rng, 64, 128, 1, 1),
    )
    sizes = [(9 + i % 7, 15 - i % 5) for i in range(12)]
    feeds = [
        {"small": signed(rng, 1, 32, h, w), "x": signed(rng, 1, 32, 2 * h, 2 * w)} for h, w in sizes
    ]

    def run():
        model = weldnn.load(proto)
        results = [model(**feed) for feed in feeds]
        assert model._plans.misses == 1
        return results

    _, shared = both_ways(run)
    assert items((leaf for step in shared for leaf in step.leaves()), "transform_outputs")


def training_graph(shape, *layers):
    """A convolution, a batch norm and a ReLU for each (channels, kernel, stride)."""
    x = Value(shape, FLOAT32)
    graph = Graph([x])
    for channels, kernel, stride in layers:
        shapes = (channels, x.shape[1], kernel, kernel), (channels,), (channels,)
        weight, scale, shift = (Value(sizes, FLOAT32) for sizes in shapes)
        graph.inputs += weight, scale, shift
        x = graph.add(Conv(make_window(x.shape[2:], kernel, stride, kernel // 2)), x, weight)
        graph.add(Statistics(), x)
        x = graph.add(Normalize(1e-5), x, scale, shift, *graph.nodes[-1].outputs)
        x = graph.add(Elementwise.of(Activation("relu")), x)
    graph.outputs = [x]
    return graph


def test_a_training_step(both_ways):
    graph = training_graph((4, 3, 40, 40), (64, 7, 2), (128, 3, 2), (128, 3, 1), (72, 1, 1))
    arrays = [signed(rng, *value.shape) for value in (*graph.inputs, *graph.outputs)]
    *inputs, dy = map(address_of, arrays)

    def run():
        *strides, result = (dense_strides(array.shape) for array in arrays)
        signature = Signature(tuple(strides), wanted=tuple(range(len(inputs))))
        call = Segment(graph, [result]).call(signature, inputs, WeightCache())
        outputs, block = call.forward(inputs)
        saved = [inputs[i] for i in call.compiled.saved]
        return outputs + call.backward(saved, [dy], block, keeps_block=False)

    alone, shared = both_ways(run, l2=128 * KIB)
    for kernel in "find_coefficients", "find_gradient_coefficients", "sum_weight_gradient":
        assert sum(items(shared, kernel)) > sum(items(alone, kernel)) > 0
