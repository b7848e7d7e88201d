"""What changes between a forward pass and its backward pass: a module's mode, and its buffers."""

import copy

import pytest
import torch
from eager import Of, assert_near, compiled, images, play, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import weldnn


def normed():
    return unsettled(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=0.5), nn.Tanh()))


def with_inner_checkpoint():
    return Of(lambda x, block: checkpoint(block, x, use_reentrant=False), normed())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("make", [normed, with_inner_checkpoint])
def test_gradients_are_those_of_the_mode_that_the_forward_pass_had(make, trains):
    """Eager mode gives these only if nothing is switched, so its twin is left alone."""
    module, x = make().train(trains), images()
    twin, call = copy.deepcopy(module), compiled(module)
    y = call(x)
    module.train(not trains)
    if make is normed:  # a checkpoint would recompute from the running statistics that this moves
        call(2 * x + 1)
    for result in y, twin(x):
        result.square().sum().backward()
    for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, floor=1)


@pytest.mark.parametrize("trains", [False, True])
def test_an_outer_checkpoint_that_recomputes_in_another_mode_raises(trains):
    """Checkpointing may see no difference between the two plans' blocks, which have one size."""
    module = nn.Sequential(*normed(), nn.Dropout(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    for call in module, compiled(module):
        module.train(trains)
        y = checkpoint(call, images().requires_grad_(), use_reentrant=False)
        module.train(not trains)
        with pytest.raises((CheckpointError, weldnn.WeldnnError), match="checkpoint"):
            y.sum().backward()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = normed()
        self.before, self.after = nn.Buffer(torch.ones(())), nn.Buffer(torch.ones(()))

    def forward(self, x):
        y = self.block(x + self.before.mul_(2))
        self.after.mul_(2)
        return y


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_outer_checkpoint_updates_each_buffer_as_often_as_eager_mode(reentrant):
    def script(call, module, images):
        x = images().requires_grad_()
        checkpoint(call, x, use_reentrant=reentrant).square().sum().backward()
        assert (module.before, module.after) == (4, 4 if reentrant else 2)
        return [x.grad]

    play(script, Counting())
