"""What a backward pass reads: a write that leaves eager mode's gradient alone leaves weldnn's."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
from eager import Of, assert_near, compiled, images, play, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import weldnn
from benchmarks.networks import residual
from weldnn.framework import saved


def conv(inputs=3, outputs=3):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def frozen(*layers):
    return unsettled(nn.Sequential(*layers)).requires_grad_(False).eval()


def before_conv(function):
    return lambda: Of(lambda x, a: a(function(x)).tanh(), conv())


def returned_and_padded(x, first, second):
    features = first(x)
    return features, second(F.pad(features, (1, 1, 1, 1))).tanh()


def masked():
    module = Of(lambda x, a: F.conv2d(x * a.mask, a.weight * a.mask, a.bias).tanh(), conv())
    module.layers[0].register_buffer("mask", torch.rand(3, 1, 1))
    return module


MODULES = {
    "zero pad": lambda: nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 8, 3)),
    "reflection": lambda: nn.Sequential(nn.ReflectionPad2d(1), conv(), nn.Tanh()),
    "scale": before_conv(lambda x: x * 2 + 1),
    "clone": before_conv(torch.clone),
    "contiguous": before_conv(lambda x: x.mT.contiguous()),
    "activation": before_conv(torch.sigmoid),
    "cat": before_conv(lambda x: torch.cat([x, x], 2)),
    "upsampling": before_conv(lambda x: F.interpolate(x, scale_factor=2)),
    "pool": before_conv(lambda x: F.avg_pool2d(x, 2)),
    "a view by pytorch": before_conv(lambda x: x.detach() * 2),
    "two uses": lambda: Of(lambda x, a, b: a(x) * b(x.clone()), conv(), conv()),
    "two parts": lambda: Of(lambda x, a, b: a(x[:2]) * b(x[2:] * 2), conv(), conv()),
    "batch norm": lambda: unsettled(nn.Sequential(nn.BatchNorm2d(3), nn.SiLU(), conv())),
    "frozen norm": lambda: nn.Sequential(frozen(nn.BatchNorm2d(3), nn.ReLU()), conv()),
    "frozen trunk": lambda: nn.Sequential(frozen(conv(), nn.BatchNorm2d(3), nn.Tanh()), conv()),
    "folded norm": lambda: nn.Sequential(frozen(conv()), nn.BatchNorm2d(3).eval(), nn.Tanh()),
    "dense": lambda: Of(lambda x, a: a(x.mT).tanh(), nn.Linear(8, 4)),
    "made weights": masked,
    "returned": lambda: Of(returned_and_padded, conv(), conv()),
    "autocast": lambda: nn.Sequential(conv(3, 32), nn.Tanh(), conv(32, 32), nn.Tanh()),
}


def through_data(x):
    x.data.uniform_(3, 4)


def in_place(x):
    x.detach().uniform_(3, 4)


def gradients(module, call, x, *, autocast, second, write=None, victim=0):
    """Writes to the input, a parameter, a buffer or a result, and afterwards restores the state."""
    state = copy.deepcopy(module.state_dict())
    x = x.detach().clone().requires_grad_(x.requires_grad)
    wanted = [t for t in (x, *module.parameters()) if t.requires_grad]
    with torch.autocast("cpu", enabled=autocast):
        results = call(x)
    results = results if isinstance(results, tuple) else (results,)
    loss = (results[-1] * torch.arange(results[-1].shape[-1])).sum()
    try:
        if write:
            write([x, *module.parameters(), *module.buffers(), *results][victim])
        found = torch.autograd.grad(loss, wanted, create_graph=second)
        if second:
            penalty = sum(g.square().sum() for g in found) + wanted[0].sum()
            found += torch.autograd.grad(penalty, wanted, materialize_grads=True)
        return found
    finally:
        module.load_state_dict(state)


WITH_INPUT_GRADIENT = "reflection", "pool", "two uses", "frozen norm", "dense", "autocast"


@pytest.mark.parametrize(
    ("name", "input_learns"),
    [*((name, False) for name in MODULES), *((name, True) for name in WITH_INPUT_GRADIENT)],
)
def test_a_write_changes_no_gradient_that_it_leaves_alone_in_eager_mode(name, input_learns):
    module, x = MODULES[name](), images().requires_grad_(input_learns)
    fast, compared = compiled(module), 0
    tensors = [x, *module.parameters(), *module.buffers(), x]
    victims = [i for i, t in enumerate(tensors) if t.is_floating_point()]
    for second in False, True:
        settings = {"autocast": name == "autocast", "second": second}
        theirs, ours = (gradients(module, call, x, **settings) for call in (module, fast))
        for actual, expected in zip(ours, theirs, strict=True):
            assert_near(actual, expected, 0.05 if name == "autocast" else 1e-4, floor=1)
        for write, victim in itertools.product([through_data, in_place], victims):
            writing = settings | {"write": write, "victim": victim}
            try:
                after = gradients(module, module, x, **writing)
            except RuntimeError as error:
                assert "inplace operation" in str(error)  # noqa: PT017
                continue
            unchanged = [*map(torch.equal, theirs, after)]
            # A repeated pass and a folded norm share each operand among all their gradients.
            if all(unchanged) or not (second or name == "folded norm"):
                found = map(torch.equal, ours, gradients(module, fast, x, **writing))
                assert all(itertools.compress(found, unchanged)), writing
                compared += 1
    assert compared


LAYOUTS = {
    "dense": lambda x: x,
    "gaps": lambda x: x[:, :, ::2, 1:],
    "broadcast": lambda x: x[:, :1, ::2].expand(-1, 3, -1, -1),
    "overlapping": lambda x: x[:, :, 0].unfold(2, 4, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_buffer_is_refilled_through_numpy_for_several_passes(layout):
    def script(call, module, images):
        buffer, loss = images(), 0
        for _ in range(3):
            loss += call(LAYOUTS[layout](buffer)).square().sum()
            buffer.numpy()[:] = images().numpy()
        loss.backward(retain_graph=True)
        return torch.autograd.grad(loss, [*module.parameters()], create_graph=True)

    play(script, MODULES["zero pad"]())


@pytest.mark.parametrize("second", [False, True])
def test_a_result_may_be_added_to_its_input(second):
    def script(call, module, images):
        leaf = images().requires_grad_()
        x = leaf * 2
        x += call(x)
        (slope,) = torch.autograd.grad(x.square().sum(), leaf, create_graph=second)
        if second:
            slope.square().sum().backward()
        return [slope, leaf.grad]

    play(script, nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 3, 3), nn.Tanh()))


@pytest.fixture
def layouts(monkeypatch):
    made, fill = [], saved.BlockLayout.fill
    monkeypatch.setattr(
        saved.BlockLayout, "fill", lambda *a, **k: made.append(a[0]) or fill(*a, **k)
    )
    return made


def test_a_plain_network_copies_only_vectors_and_its_first_filters(layouts):
    compiled(residual.resnet18())(torch.randn(4, 3, 64, 64))
    (layout,) = layouts
    strides = [copy.strides for copy in layout.copies.values()]
    assert [steps for steps in strides if len(steps) > 1] == [(3 * 7 * 7, 7 * 7, 7, 1)]


def test_a_large_frozen_weight_is_checked_and_not_copied(layouts):
    module = nn.Sequential(frozen(nn.Linear(200, 200), nn.Tanh()), nn.Linear(200, 2))
    y, weight = compiled(module)(torch.randn(4, 200)).square().sum(), module[1].weight
    assert len(layouts[0].checked) == 1
    (expected,) = torch.autograd.grad(y, weight, create_graph=True)
    through_data(module[0][0].weight)
    assert_near(torch.autograd.grad(y, weight, retain_graph=True)[0], expected)
    with pytest.raises(weldnn.WeldnnError, match="changed in place"):
        torch.autograd.grad(y, weight, create_graph=True)


def pooled():
    return unsettled(nn.Sequential(conv(), nn.BatchNorm2d(3), nn.MaxPool2d(2), conv()))


def one_bit_flipped(x):
    if x.dtype == torch.uint8:
        x = x.clone()
        x[100] ^= 1
    return x


LOSSY = {
    "float8": lambda x: x.to(torch.float8_e4m3fn).float(),
    "quantized": lambda x: (x / (step := x.float().abs().max() / 127)).round() * step,
    "dropped": torch.zeros_like,
    "one bit": one_bit_flipped,
}


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("how", LOSSY)
def test_a_hook_that_alters_the_block_is_an_error(how, second):
    module = pooled()
    with saved_tensors_hooks(LOSSY[how], lambda x: x):
        y = compiled(module)(images())
    with pytest.raises(weldnn.WeldnnError, match="hook altered the uint8 tensor"):
        torch.autograd.grad(y.sum(), [*module.parameters()], create_graph=second)


@pytest.mark.parametrize("pack", [torch.Tensor.bfloat16, lambda x: x.half() if x.ndim > 1 else x])
def test_a_hook_may_round_floats(pack):
    module, x = pooled(), images()
    call, weight = compiled(module), module[0].weight
    (expected,) = torch.autograd.grad(call(x).square().sum(), weight)
    with saved_tensors_hooks(pack, lambda x: x):
        y = call(x)
    assert_near(torch.autograd.grad(y.square().sum(), weight)[0], expected, 2**-7)


@pytest.mark.parametrize(("hooks", "digests"), [(nullcontext, 0), (save_on_cpu, 2)])
def test_only_hooks_other_than_checkpointing_cost_a_digest(monkeypatch, hooks, digests):
    def script(call, module, images):
        checkpoint(call, images(), use_reentrant=False).square().sum().backward()
        with hooks():
            call(images()).square().sum().backward()

    taken, digest = [], saved.digest_of
    monkeypatch.setattr(saved, "digest_of", lambda words: taken.append(None) or digest(words))
    play(script, pooled())
    assert len(taken) == digests
