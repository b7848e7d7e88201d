"""Frozen weights are packed once in training, and changes to them are still seen."""

import copy
import gc
import weakref

import pytest
import torch
from eager import Of, assert_near, compiled, images, play, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn

from weldnn.framework.weights import LatestSnapshot


@pytest.fixture
def packings(monkeypatch):
    """The bytes of each set of weights that was packed to be kept."""
    sizes, prepack = [], LatestSnapshot._prepare

    def spy(latest, *arguments):
        sizes.append(latest.nbytes)
        return prepack(latest, *arguments)

    monkeypatch.setattr(LatestSnapshot, "_prepare", spy)
    return sizes


def adapter():
    """Gradients pass through the frozen layers, on their way to the first."""
    frozen = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 8, 1)
    return nn.Sequential(
        nn.Conv2d(3, 16, 1), unsettled(nn.Sequential(*frozen)).requires_grad_(False).eval()
    )


def test_only_the_weights_that_learn_are_packed_on_each_step(packings):
    def script(call, module, images):
        for _ in range(3):
            call(images()).square().mean().backward()
            module[0].weight.data *= 0.9

    explanation = play(script, adapter())
    assert len(packings) == 1
    assert packings[0] > 2 * 16 * 16 * 9 * 4  # for both ways
    assert [kernel for _, kernel in explanation.kernels].count("pack") <= 1


def test_neither_kept_losses_nor_many_shapes_pile_up_packed_weights(monkeypatch):
    made, prepack = [], LatestSnapshot._prepare

    def spy(*arguments):
        packed = prepack(*arguments)
        made.append(weakref.ref(packed.table))
        return packed

    monkeypatch.setattr(LatestSnapshot, "_prepare", spy)
    fast, losses = compiled(adapter(), dynamic=False), []
    for side in range(8, 13):
        losses.append(fast(torch.randn(2, 3, side, 17)).square().mean())
        losses[-1].backward()
    gc.collect()
    assert [memory() is not None for memory in made] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "1.running_var", "3.bias"])
def test_a_change_is_seen_however_it_was_written(name):
    def script(call, module, images):
        results = []
        for _ in range(2):
            results.append(call(images()))
            results[-1].square().mean().backward()
            module[1].state_dict()[name].numpy()[:] *= 1.5
        return results

    play(script, adapter())


def test_a_pass_keeps_its_weights_when_another_module_shares_one():
    first, second = (adapter() for _ in range(2))
    second[1][3] = first[1][3]
    fast = compiled(lambda module, x: module(x))
    x, twin = images(), copy.deepcopy(first).double()
    y = fast(first, x)
    fast(second, x)
    y.square().sum().backward()
    twin(x.double()).square().sum().backward()
    assert_near(first[0].weight.grad, twin[0].weight.grad)


def test_layers_thaw_and_freeze_between_steps():
    def script(call, module, images):
        for learns in False, True, False:
            module[1].requires_grad_(learns)
            call(images()).square().mean().backward()
            module[1][0].weight.data *= 1.25

    play(script, adapter())


def test_a_result_of_frozen_weights_alone():
    def both(x, learning, frozen):
        made = torch.nn.functional.conv2d(frozen.weight, frozen.weight[:, :, :1, :1])
        return learning(x) * made.mean(), made

    def script(call, module, images):
        y, made = call(images())
        y.sum().backward()
        made += 1
        return [y, made, *call(images())]

    play(script, Of(both, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3).requires_grad_(False)))
