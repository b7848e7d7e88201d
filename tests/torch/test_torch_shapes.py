"""One trace and one plan serve the shapes that pass their guards, as eager mode would."""

import copy
import gc
import logging
import math
import random
from collections import Counter
from logging.handlers import BufferingHandler

import pytest
import torch
from eager import Of, assert_near, compiled, play, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import weldnn.torch
from weldnn.framework import saved, segment
from weldnn.framework.saved import BlockLayout
from weldnn.framework.weights import LatestSnapshot
from weldnn.runtime.memory import Recycler
from weldnn.torch import partition, strides, tracer
from weldnn.torch.backend import Stretch
from weldnn.torch.options import parse_options

WARM_UP = [(4, 12, 14), (5, 16, 10), (6, 10, 18)]
LATER = [(2, 14, 12), (3, 12, 12), (6, 21, 15)]


@pytest.fixture
def made(monkeypatch):
    """Counts the traces, the partitions and the plans."""
    counts = Counter()

    def count(module, name):
        make = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: counts.update([name]) or make(*a, **k))

    count(tracer, "trace")
    count(partition, "Partition")
    count(segment, "load_graph")
    return counts


def conv(inputs=3, **settings):
    return nn.Conv2d(inputs, 8, 3, padding=1, **settings)


def classifier(stride=2):
    layers = conv(stride=stride), nn.BatchNorm2d(8), nn.ReLU6(inplace=True), conv(8), nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return unsettled(nn.Sequential(*layers, *head))


def signal_classifier():
    layers = (
        nn.Conv1d(3, 8, 9, 2),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(8, 8, 3),
    )
    return unsettled(nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1)))


def attend(x, first, norm, dense):
    tokens = norm(first(x).flatten(2).transpose(1, 2))
    sides = dense(tokens).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(*sides.unbind())


def written_through_a_view(x, first, second):
    y = first(x)
    y[:, :2].mul_(2)
    return second(y)


def halved_and_doubled():
    return nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(8, 8, 2, 2))


def padded_to_fit(x, first, detour):
    skip = first(x)
    y = detour(skip)
    rows, columns = skip.shape[2] - y.shape[2], skip.shape[3] - y.shape[3]
    return skip * F.pad(y, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])


def cropped_to_fit(x, first, detour):
    skip = first(x)
    y = detour(skip)
    return skip[:, :, : y.shape[2], : y.shape[3]] * y


def padded_as_in_tensorflow(x, layer):
    rows, columns = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:])
    return layer(F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]))


def pooled(pool):
    return Of(lambda x, a: pool(a(x)), conv())


MODULES = {
    "classifier": classifier,
    "frozen norms": lambda: classifier().eval(),
    "nearest": lambda: nn.Sequential(conv(), nn.AvgPool2d(2), nn.Upsample(scale_factor=2)),
    "resized to fit": lambda: Of(
        lambda x, a: torch.cat([F.interpolate(a(x), x.shape[2:], mode="bilinear"), x], 1),
        conv(stride=2),
    ),
    "numbers from sizes": lambda: Of(
        lambda x, a: a(x)[:, :, 1 : x.shape[2] // 2] * x.shape[3] / x.shape[2], conv()
    ),
    "pytorch in between": lambda: Of(
        lambda x, a, b: b(a(x).flatten(2).cumsum(2).view(len(x), 8, *x.shape[2:]) / 9),
        *(conv(), conv(8)),
    ),
    "channels last inside": lambda: Of(
        lambda x, a, norm, b: b(norm(a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)),
        *(conv(), nn.LayerNorm(8), conv(8)),
    ),
    "attention": lambda: Of(attend, conv(stride=2), nn.LayerNorm(8), nn.Linear(8, 24)),
    "group norm": lambda: nn.Sequential(conv(), nn.GroupNorm(2, 8), nn.SiLU(), conv(8, stride=2)),
    "cropped input": lambda: Of(lambda x, a: a(x.cumsum(1)[:, :, 1:].flip(1)[..., ::2]), conv()),
    "signals": lambda: Of(lambda x, a: a(x.flatten(2)), signal_classifier()),
    "dropout": lambda: nn.Sequential(conv(), nn.Dropout(0.3), conv(8)),
    "checkpoint": lambda: Of(lambda x, a: checkpoint(a, x, use_reentrant=False), classifier(1)),
    "padded to fit": lambda: Of(padded_to_fit, conv(), halved_and_doubled()),
    "same padding": lambda: Of(padded_as_in_tensorflow, nn.Conv2d(3, 8, 3, 2)),
    "causal padding": lambda: Of(lambda x, a: a(F.pad(x.flatten(2), (2, 0))), nn.Conv1d(3, 8, 3)),
    "circular padding": lambda: conv(padding_mode="circular"),
    "fractions of sizes": lambda: pooled(
        lambda y: y[:, :, 1 : int(y.shape[2] * 0.75), math.floor(y.shape[3] / 3.0) :] * 2
    ),
    "a window of the image": lambda: pooled(lambda y: F.avg_pool2d(y, y.shape[2:])),
    "a window of the signal": lambda: pooled(
        lambda y: F.max_pool1d(y.flatten(2), kernel_size=y.shape[2] * y.shape[3])
    ),
    "pools of one axis": lambda: pooled(
        lambda y: F.adaptive_avg_pool2d(y, (None, 1)) * F.adaptive_avg_pool2d(y, (1, None))
    ),
    "a head of one size": lambda: nn.Sequential(conv(), nn.AdaptiveAvgPool2d(3), conv(8)),
    "a cut": lambda: Of(written_through_a_view, conv(), conv(8)),
}


def steps(shapes, before_each=lambda shape: None):
    def script(call, module, _):
        results, dtype = [], next(module.parameters()).dtype
        for shape in shapes:
            before_each(shape)
            y = call(torch.randn(shape[0], 3, *shape[1:]).to(dtype))
            y.square().mean().backward()
            results.append(y.detach())
        return results

    return script


def later_counts(module, shapes, made):
    """Checks all steps against eager mode, and counts what these shapes made after the first."""
    seen = []
    play(steps([*WARM_UP, *shapes], lambda _: seen.append(made.copy())), module, dynamic=True)
    return made - seen[len(WARM_UP)]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", MODULES)
def test_later_shapes_are_neither_traced_nor_planned(name, made):
    assert not later_counts(MODULES[name](), LATER, made)
    assert made["trace"]


@pytest.mark.parametrize("dynamic", [None, True])
def test_random_sizes_with_short_batches_and_sides_of_one(dynamic, made):
    """A size of 1 is a class of its own. After two shapes of each class, nothing is made."""
    rng = random.Random(0)

    def epoch():
        sides = [rng.sample(range(7, 28), 2) for _ in range(7)]
        return [
            *((6, *pair) for pair in sides[3:]),
            (3, *sides[0]),
            (1, *sides[1]),
            (6, 1, sides[2][0]),
        ]

    first, seen = epoch() + epoch(), []
    play(steps(first + epoch(), lambda _: seen.append(made.copy())), classifier(), dynamic=dynamic)
    assert made["load_graph"] >= 3
    assert made == seen[len(first)]


def test_a_crop_has_a_plan_for_each_axis_that_it_may_leave_whole(made):
    module = Of(cropped_to_fit, conv(), halved_and_doubled())
    later = [(2, 9, 12), (3, 12, 9), (2, 9, 11), (4, 15, 10), (5, 10, 21), (3, 13, 7), (2, 8, 8)]
    assert later_counts(module, later, made)["load_graph"] == 3


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: F.avg_pool2d(y, y.shape[2:], padding=1),
        lambda y: F.avg_pool2d(y, y.shape[2:], divisor_override=2),
        lambda y: F.max_pool2d(y, (y.shape[2] - 1, y.shape[3]), 1),
    ],
    ids=["padding", "divisor", "smaller"],
)
def test_other_windows_from_sizes_are_not_taken_for_global_pools(pool):
    with pytest.warns(RuntimeWarning, match="fixes a size"):
        play(steps(WARM_UP[:2]), pooled(pool))


def test_explain_names_a_call_in_which_pytorch_fixes_a_size(monkeypatch):
    monkeypatch.setattr(strides, "_SYMBOLIC_IN_PYTHON", ())
    explanation = play(steps(WARM_UP[:1]), MODULES["causal padding"](), dynamic=True)
    assert "other plans, for PyTorch's pad in the model" in str(explanation)


def test_dynamo_need_not_be_told(made):
    play(steps([*WARM_UP, (3, 18, 8), *LATER]), classifier())
    assert made == {"trace": 4, "Partition": 3, "load_graph": 3}  # the third shape is traced twice


def test_one_shape_keeps_its_exact_plan(made):
    assert "sizes: open" not in str(play(steps(WARM_UP[:1] * 3), classifier()))
    assert made == {"trace": 1, "Partition": 1, "load_graph": 1}


def test_the_first_shape_of_each_graph_keeps_an_exact_plan():
    fast, shapes = compiled(classifier()), [(4, 12, 14), (4, 16, 14), (4, 10, 18), (5, 10, 18)]
    plans = []
    for batch, *sides in shapes * 2:
        with weldnn.torch.explain() as explanation:
            fast(torch.randn(batch, 3, *sides))
        plans += (program.plan for program in explanation._programs.values())
    assert [plan.symbols for plan in plans] == [0, 0, 2, 0] * 2


@pytest.mark.parametrize(
    ("shapes", "symbols"),
    [([(2, 12, 14), (2, 16, 14), (2, 10, 18)], 2), ([(2, 8, 30), (2, 8, 41), (2, 8, 29)], 1)],
    ids=["picture", "strip"],
)
def test_one_side_of_a_picture_opens_the_other_but_a_strip_keeps_its_height(shapes, symbols):
    programs = play(steps(shapes), classifier())._programs.values()
    assert [program.plan.symbols for program in programs] == [0, 0, symbols]


def test_an_outer_checkpoint_at_several_sizes():
    def script(call, module, images):
        inputs = [torch.randn(n, 3, h, w).to(images().dtype) for n, h, w in WARM_UP]
        sum(checkpoint(call, x, use_reentrant=False).square().mean() for x in inputs).backward()

    play(script, classifier())


def test_modules_that_share_a_function_get_exact_plans():
    with weldnn.torch.explain() as explanation:
        for channels, side in (3, 8), (5, 12):
            compiled(nn.Sequential(conv(channels)))(torch.randn(2, channels, side, side))
    assert [program.plan.symbols for program in explanation._programs.values()] == [0, 0]


def test_each_class_of_sizes_has_a_plan(made):
    later = [(9, 12, 12), (20, 9, 16), (3, 30, 8), (4, 41, 27)]
    assert later_counts(classifier(), later, made) == {"Partition": 2, "load_graph": 2}


def test_inference_has_one_plan_and_packs_its_weights_once(made, monkeypatch):
    module, packed, prepare = classifier().eval(), [], LatestSnapshot._prepare
    monkeypatch.setattr(LatestSnapshot, "_prepare", lambda *a: packed.append(1) or prepare(*a))
    fast = compiled(module, dynamic=True)
    with torch.no_grad():
        for batch, *sides in [*WARM_UP, *LATER]:
            assert_near(fast(x := torch.randn(batch, 3, *sides)), module(x))
    assert made["load_graph"] == len(packed) == 1


def test_steps_at_other_sizes_reuse_one_block(monkeypatch):
    places, new_block = set(), BlockLayout.new_block

    def spy(layout):
        places.add((block := new_block(layout)).ctypes.data)
        return block

    monkeypatch.setattr(BlockLayout, "new_block", spy)
    monkeypatch.setattr(saved, "empty", Recycler().empty)
    module, shapes = classifier(), [(6, 100, 101), (2, 30, 40), (6, 104, 108), (4, 60, 50)]
    steps(shapes)(compiled(module, dynamic=True), module, None)
    assert len(places) == 1


def test_passes_at_several_sizes_wait_for_one_backward_pass(made):
    def script(call, module, images):
        inputs = [torch.randn(n, 3, h, w).to(images().dtype).requires_grad_() for n, h, w in LATER]
        sum(call(x).square().mean() for x in inputs).backward()
        return [x.grad for x in inputs]

    play(script, nn.Sequential(nn.Tanh(), classifier()), dynamic=True)
    assert made["load_graph"] == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("pool", [nn.MaxPool1d(2), nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True)])
def test_a_max_pool_of_signals_fixes_no_size(pool, made):
    play(steps([*WARM_UP, *LATER]), Of(lambda x, a: pool(a(x).flatten(2)), conv()))
    assert made["load_graph"] == 3


def test_a_size_that_dynamo_fixes_is_reported_once():
    module = Of(lambda x, a: sum(a(x)[i] for i in range(x.shape[0])), conv())
    with pytest.warns(RuntimeWarning, match="fixes a size.*for i in range") as caught:
        explanation = play(steps(WARM_UP), module)
    assert len(caught) == 1
    assert str(caught[0].message) in str(explanation)


def test_dynamos_limit_on_captures_is_reported_with_its_remedy():
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(RuntimeWarning, match="as often as it may.*dynamic=True"),
    ):
        play(steps(WARM_UP[:2]), pooled(torch.relu), dynamic=False)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_layers_of_other_widths_are_no_fixed_size():
    for channels in 3, 5, 7:
        compiled(Of(lambda x, a: a(x), conv(channels)))(torch.randn(2, channels, 8, 8))


def test_explain_says_what_pins_a_size():
    module = Of(lambda x, a: a(x) / x.shape[2] ** 0.5, conv())
    assert "other plans, for a number" in str(play(steps(WARM_UP), module, dynamic=True))


def test_floats_do_not_cut_a_dynamic_graph():
    explanation = play(steps(WARM_UP[:1]), classifier(), dynamic=True)
    assert str(explanation).count("On weldnn") == 1


@pytest.mark.parametrize("name", ["classifier", "channels last inside", "attention"])
def test_bits_do_not_depend_on_earlier_shapes(name, made):
    module, results = MODULES[name](), []
    for earlier in [], WARM_UP:
        torch.compiler.reset()
        fast = compiled(own := copy.deepcopy(module), dynamic=True)
        steps(earlier)(fast, own, None)
        own.zero_grad()
        made.clear()
        torch.manual_seed(0)
        results.append([*steps(LATER[:1])(fast, own, None), *(p.grad for p in own.parameters())])
    assert not made
    assert all(map(torch.equal, *results))


def test_a_size_that_weldnn_cannot_take_gets_another_partition(made):
    """Where a factor of 1.125 leaves a size as it is, PyTorch's kernels do not agree."""
    fast = compiled(nn.Sequential(conv(), nn.Upsample(scale_factor=(1.125, 1))), dynamic=True)
    for height, is_ours in (18, True), (7, False), (22, True):
        with weldnn.torch.explain() as explanation:
            fast(torch.randn(2, 3, height, 12))
        assert any("resize" in kernel for _, kernel in explanation.kernels) == is_ours


def as_stretch(function, x):
    """Called directly, it has no guards of Dynamo's to lean on."""
    graphs = []
    torch.compile(function, backend=lambda g, _: graphs.append(g) or g, dynamic=True)(x)
    stretch = Stretch(graphs[0], parse_options({})._replace(is_dynamic=True))
    inputs = [node.meta["example_value"] for node in graphs[0].graph.find_nodes(op="placeholder")]
    axes = {str(n): axis for axis, n in enumerate(inputs[-1].shape)}
    return lambda x: stretch(*(x.shape[axes[str(n)]] for n in inputs[:-1]), x)[0]


@pytest.mark.parametrize(
    ("function", "changed"),
    [
        (lambda x: F.avg_pool2d(x, 4).squeeze(2), torch.randn(3, 2, 5, 9)),
        (lambda x: F.avg_pool2d(x[:, :, 7:], 1) + 1, torch.randn(3, 2, 8, 9)),
        (lambda x: F.avg_pool2d(x, 2)[:, :, :4] + 1, torch.randn(3, 2, 6, 9)),
        (lambda x: F.avg_pool2d(x, 2), torch.randn(3, 9, 8, 2).permute(0, 3, 1, 2)),
        (lambda x: F.avg_pool2d(x, 2), torch.randn(3, 2, 9, 16)[..., :8]),
        (lambda x: F.avg_pool2d(x, 2), torch.randn(1, 2, 9, 8)),
    ],
)
def test_what_changes_a_decision_is_traced_anew(function, changed, made):
    inputs = [torch.randn(batch, 2, *sides) for batch, *sides in [*WARM_UP, *LATER]]
    call = as_stretch(function, inputs[0])
    for x in [*inputs, changed]:
        made.clear()
        y, expected = call(x), function(x)
        assert_near(y, expected)
        assert y.stride() == expected.stride()
        assert x is not inputs[-1] or not made
    assert made["trace"]


def test_sizes_from_fractions_are_rounded_as_python_does():
    def crop(x):
        return F.avg_pool2d(x, 1)[:, :, : int(x.shape[2] * 0.7 * 0.7)]

    call = as_stretch(crop, torch.randn(3, 2, 21, 9))
    for height in 21, 23, 27, 31, 100, 200, 300:
        x = torch.randn(3, 2, height, 9)
        assert call(x).shape == crop(x).shape


def test_an_image_that_is_too_small_is_pytorchs_error(made):
    call = as_stretch(lambda x: F.max_pool2d(x, 5), torch.randn(4, 2, 12, 14))
    for batch, *sides in WARM_UP:
        call(torch.randn(batch, 2, *sides))
    with pytest.raises(RuntimeError, match="too small"):
        call(torch.randn(4, 2, 3, 14))


def test_symbols_are_given_up_where_they_do_not_help(made, monkeypatch):
    monkeypatch.setattr(tracer.Symbols, "close", lambda _: 1 / 0)
    shapes = [*WARM_UP, *LATER]
    assert "refuses them" in str(play(steps(shapes), classifier(), dynamic=True))
    assert made["trace"] == len(shapes) + 2


def test_second_derivatives_at_a_later_shape(made):
    def penalties(call, module, _):
        for batch, *sides in [*WARM_UP, *LATER]:
            if call is not module:
                made.clear()
            x = torch.randn(batch, 3, *sides).to(next(module.parameters()).dtype).requires_grad_()
            (slope,) = torch.autograd.grad(call(x).tanh().sum(), x, create_graph=True)
            slope.square().mean().backward()

    play(penalties, MODULES["numbers from sizes"](), dynamic=True)
    assert not made


@pytest.mark.parametrize("is_collecting", [True, False])
def test_planning_collects_no_garbage_and_leaves_the_collector_as_it_was(
    is_collecting, monkeypatch
):
    plan, seen = segment.load_graph, []
    monkeypatch.setattr(
        segment, "load_graph", lambda *a, **k: seen.append(gc.isenabled()) or plan(*a, **k)
    )
    (gc.enable if is_collecting else gc.disable)()
    try:
        compiled(classifier())(torch.randn(2, 3, 8, 8))
        assert (seen, gc.isenabled()) == ([False], is_collecting)
    finally:
        gc.enable()


@pytest.mark.parametrize("pads", [(-1, -2, 1, -1), (-1, -1, -1, -1)])
def test_an_attempt_with_symbols_that_fails_logs_nothing(made, pads, monkeypatch):
    monkeypatch.setattr(strides, "_SYMBOLIC_IN_PYTHON", ())

    def script(call, module, images):
        dtype = images().dtype
        return [call(torch.randn(n, 3, h, w).to(dtype)) for n, h, w in WARM_UP + LATER]

    log, records = logging.getLogger("torch._subclasses.fake_tensor"), BufferingHandler(100)
    log.addHandler(records)
    try:
        play(script, Of(lambda x, a: a(F.pad(x, pads)), conv()))
        log.error("the user's own")
    finally:
        log.removeHandler(records)
    assert [record.msg for record in records.buffer] == ["the user's own"]
    assert made["trace"] > len(WARM_UP + LATER)
