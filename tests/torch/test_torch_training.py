"""Training through torch.compile behaves as it does in eager mode."""

import copy
import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from eager import Of, assert_same_state, check, compiled, images, play, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from eager import no_kernels as no_kernels
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import weldnn
from benchmarks.networks import mobile, residual
from weldnn.framework.segment import Call


def network(**norm):
    return unsettled(
        nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, **norm), nn.ReLU(inplace=True)),
            *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, **norm), nn.SiLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
        )
    )


def epochs(call, module, images):
    """Each has a smaller last batch, and ends in an evaluation."""
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    results = []
    for _ in range(2):
        module.train()
        for batch in 4, 4, 3:
            optimizer.zero_grad()
            F.cross_entropy(call(images(batch)), torch.arange(batch)).backward()
            optimizer.step()
        module.eval()
        with torch.no_grad():
            results.append(call(images()))
    return results


@pytest.mark.parametrize("dynamic", [None, True])
def test_epochs(dynamic):
    explanation = play(epochs, network(), dynamic=dynamic)
    assert {
        fallback.reason for fallback in explanation.fallbacks if "aten" in fallback.operator
    } == {"its dtype is int64"}


@pytest.mark.usefixtures("no_kernels")
def test_equal_weight_running_statistics():
    play(epochs, network(momentum=None))


def test_running_statistics_move_without_gradients_too():
    def script(call, module, images):
        with torch.no_grad():
            return [call(images()) for _ in range(3)]

    play(script, network(), options={"freeze": True})


def test_gradient_accumulation():
    def script(call, module, images):
        for _ in range(3):
            call(images()).square().sum().backward()

    play(script, network())


def test_two_forward_passes_before_one_backward():
    def script(call, module, images):
        first, second = call(images()), call(images())
        call(images())  # and one whose graph is dropped
        (first * second).sum().backward()

    play(script, network())


def test_statistics_may_move_before_a_frozen_pass_goes_backward():
    module, x = network().eval(), images()
    twin, call = copy.deepcopy(module).double(), compiled(module)
    y = call(x)
    call.train()(x + 1)
    y.square().sum().backward()
    twin(x.double()).square().sum().backward()
    twin.train()(x.double() + 1)
    assert_same_state(module, twin)


@pytest.mark.parametrize("unpacked", [torch.float32, torch.float64])
def test_hooks_may_change_the_type_of_saved_tensors(unpacked):
    module, x = network(), images()
    call, weights = compiled(module), [*module.parameters()]
    expected = torch.autograd.grad(call(x).sum(), weights)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.double, lambda t: t.to(unpacked)):
        y = call(x)
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), weights), expected))


def test_a_weight_replaced_by_a_smaller_one_before_backward_is_an_error():
    module = network()
    y = compiled(module)(images())
    module[3].weight.data = torch.ones(1, 1, 1, 1)
    with pytest.raises(weldnn.WeldnnError, match=r"\(8, 8, 3, 3\) came to the backward pass"):
        y.sum().backward()


def test_dynamo_stays_out_of_a_backward_pass_that_compiled_code_starts(monkeypatch):
    traced, backward = [], Call.backward

    def spy(*arguments, **options):
        traced.append(torch.compiler.is_compiling())
        return backward(*arguments, **options)

    monkeypatch.setattr(Call, "backward", spy)
    module = network()
    compiled(lambda x: module(x).sum().backward())(images())
    assert traced == [False]


def test_a_retained_graph_runs_again():
    def script(call, module, images):
        y = call(images())
        y[0].sum().backward(retain_graph=True)
        y[1].sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            y[2].sum().backward()

    play(script, network())


def test_results_may_be_changed_before_backward():
    def script(call, module, images):
        features, y = call(images())
        (features.mul_(2).sum() + y.add_(1).square().sum()).backward()

    def two_results(x, first, second):
        features = F.relu6(first(x))
        return features, second(features * 3)

    play(script, Of(two_results, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1)))


def test_a_weight_changed_before_backward_is_an_error():
    module = network()
    y = compiled(module)(images())
    with torch.no_grad():
        module[3].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_unused_head_gets_no_gradient():
    def script(call, module, images):
        call(images())[0].sum().backward()

    heads = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 1), nn.Conv2d(8, 2, 1)
    module = Of(lambda x, trunk, *heads: [head(trunk(x)) for head in heads], *heads)
    play(script, module)
    assert heads[2].weight.grad is None


def test_layers_can_be_frozen_and_thawed():
    def script(call, module, images):
        for frozen in module[:8], module[:3], module[8:]:
            module.requires_grad_(True)
            frozen.requires_grad_(False)
            call(images()).square().sum().backward()

    play(script, network())


def test_checkpointing_around_a_compiled_module():
    def script(call, module, images):
        checkpoint(call, images(), use_reentrant=False).square().sum().backward()

    play(script, network())


def test_a_gradient_penalty_takes_second_derivatives_from_pytorch():
    def script(call, module, images):
        x = images().requires_grad_()
        y = call(x).square().sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        (y + slope.square().sum()).backward()
        return [slope, x.grad]

    explanation = play(script, network())
    assert any("create_graph" in reason for _, _, reason in explanation.fallbacks)
    assert any("weight gradient" in kernel for _, kernel in explanation.kernels)


def test_second_derivatives_count_each_path_once():
    def script(call, module, images):
        x = images().requires_grad_()
        (slope,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [slope, x.grad]

    play(script, Of(lambda x, conv: conv(x * x.cumsum(2)) + x, nn.Conv2d(3, 3, 1)))


def test_second_derivatives_of_two_heads_on_one_flattened_image():
    def script(call, module, images):
        x = images().requires_grad_()
        y = sum(head.square().sum() for head in call(x))
        module.requires_grad_(False)
        return torch.autograd.grad(y, x, create_graph=True)

    def heads(x, conv, first, second):
        image = conv(x[:, :, :3, :3]).tanh()
        return first(image.flatten(1)), second(image.flatten(1))

    play(script, Of(heads, nn.Conv2d(3, 4, 1), nn.Linear(36, 1), nn.Linear(36, 5)))


def test_a_pass_whose_result_is_added_to_its_input_is_freed():
    conv, x = nn.Conv2d(3, 3, 1).requires_grad_(False), images().requires_grad_() * 2
    x += compiled(lambda x: conv(x * 2))(x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_second_derivatives_refuse_a_change_that_eager_mode_refuses():
    conv, x = nn.Conv2d(3, 3, 1).requires_grad_(False), images().requires_grad_()
    y = compiled(lambda x: conv(x).tanh())(x)
    conv.weight.add_(1)
    with pytest.raises(weldnn.WeldnnError, match="changed in place"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_batched_gradients_are_refused():
    x = images().requires_grad_()
    with pytest.raises(weldnn.WeldnnError, match="batched"):
        torch.autograd.grad(compiled(network())(x), x, torch.ones(2, 4, 4), is_grads_batched=True)


def test_gradients_lie_as_their_parameters_do():
    module = network().to(memory_format=torch.channels_last)
    weights = [*module.parameters()]
    gradients = torch.autograd.grad(compiled(module)(images()).sum(), weights)
    assert [dw.stride() for dw in gradients] == [w.stride() for w in weights]


def test_the_same_bits_at_any_thread_count(set_threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    module, x, found = compiled(network()), torch.randn(8, 3, 40, 40), []
    for threads in 1, 3:
        set_threads(threads)
        found.append(torch.autograd.grad(module(x).square().sum(), [*module.parameters()]))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("training", [True, False], ids=["batch norms", "frozen norms"])
def test_whole_smooth_networks(training, monkeypatch):
    monkeypatch.setattr(residual.functional, "relu", F.silu)
    monkeypatch.setattr(residual.functional, "max_pool2d", F.avg_pool2d)
    partitions = [(6, 24, 2, 2, 3)]
    inverted = [mobile._inverted_residuals(partitions, nn.SiLU, gated=True)] if training else []
    for module in residual.resnet18(), *inverted:
        explanation = check(unsettled(module).train(training), torch.randn(4, 3, 64, 64))
        assert {fallback.reason for fallback in explanation.fallbacks} <= {"its dtype is int64"}


def tiled(values, channels):
    """One channel's square image, repeated."""
    side = int(len(values) ** 0.5)
    return (
        torch.tensor(values, dtype=torch.float32).view(1, 1, side, side).repeat(1, channels, 1, 1)
    )


def assert_values(actual, expected):
    np.testing.assert_allclose(actual.detach(), np.broadcast_to(expected, actual.shape), atol=1e-5)


@pytest.mark.parametrize("channels", [3, 8, 17, 24])
class TestKnownFaults:
    def test_the_unbiased_variance_is_tracked(self, channels):
        norm = nn.BatchNorm2d(channels)
        y = compiled(nn.Sequential(norm))(tiled([1, 2, 3, 4], channels))
        assert_values(y, [[-1.341635, -0.447212], [0.447212, 1.341635]])
        assert_values(norm.running_mean, 0.25)
        assert_values(norm.running_var, 1.066667)

    def test_dy_and_x_in_different_layouts(self, channels):
        norm, x = nn.BatchNorm2d(channels), tiled([1, 2, 3, 4], channels).requires_grad_()
        dy = tiled([1, 0, 0, 0], channels).contiguous(memory_format=torch.channels_last)
        compiled(nn.Sequential(norm))(x).backward(dy)
        assert_values(x.grad, [[0.268330, -0.357768], [-0.089443, 0.178882]])
        assert_values(norm.weight.grad, -1.341635)
        assert_values(norm.bias.grad, 1)

    @pytest.mark.parametrize("folds", [False, True])
    def test_the_gradient_of_a_frozen_norm(self, channels, folds):
        norm, x = nn.BatchNorm2d(channels, 0.25), tiled([1, 2, 3, 4], channels).requires_grad_()
        conv = nn.Conv2d(channels, channels, 1, bias=False)
        nn.init.dirac_(conv.weight)
        for vector, value in (norm.running_mean, 1), (norm.running_var, 3.75), (norm.weight, 3):
            nn.init.constant_(vector, value)
        y = compiled(nn.Sequential(*[conv] * folds, norm).eval())(x)
        y.sum().backward()
        assert_values(y, [[0, 1.5], [3, 4.5]])
        assert_values(x.grad, 1.5)
        assert_values(norm.weight.grad, 3)
        assert_values(norm.bias.grad, 4)

    def test_each_subset_of_a_convolutions_gradients(self, channels):
        shapes = (1, channels, 3, 3), (channels, channels, 2, 2), (channels,)
        expected = np.outer([1, 2, 1], [1, 2, 1]) * channels, 4, 4
        conv = compiled(lambda x, weight, bias: F.conv2d(x, weight, bias))  # noqa: PLW0108
        for subset in range(1, 8):
            given = [
                torch.ones(s, requires_grad=bool(subset >> i & 1)) for i, s in enumerate(shapes)
            ]
            conv(*given).sum().backward()
            for tensor, gradient in zip(given, expected, strict=True):
                assert tensor.requires_grad == (tensor.grad is not None)
                if tensor.requires_grad:
                    assert_values(tensor.grad, gradient)

    def test_a_strided_depthwise_weight_gradient(self, channels):
        conv = nn.Conv2d(channels, channels, 3, 2, 1, groups=channels)
        compiled(nn.Sequential(conv))(torch.ones(1, channels, 6, 6)).sum().backward()
        assert_values(conv.weight.grad, [[4, 6, 6], [6, 9, 9], [6, 9, 9]])


def test_a_zero_scale_in_a_frozen_norm_still_learns():
    module = network().eval()
    nn.init.zeros_(module[4].weight)
    check(module, images())
    assert module[4].weight.grad.all()


@pytest.mark.usefixtures("no_kernels")
def test_an_empty_batch_leaves_the_statistics():
    def script(call, module, images):
        call(images(0)).sum().backward()

    play(script, network())


@pytest.mark.usefixtures("no_kernels")
def test_one_value_in_a_channel_is_pytorchs_error():
    with pytest.raises(Exception, match="more than 1 value per channel"):
        compiled(network())(torch.randn(1, 3, 3, 3))
