"""Convolutions in frames that Dynamo would skip run on weldnn, or the user is told."""

import warnings

import pytest
import torch
from eager import Of, check, compiled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from eager import no_kernels as no_kernels
from torch import nn

import weldnn.torch


class Reader(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.cnn, self.rnn = nn.Sequential(nn.Conv1d(3, 4, 1), nn.Tanh()), rnn

    def forward(self, x):
        if isinstance(self.rnn, nn.GRU):
            self.rnn.flatten_parameters()
        return self.rnn(self.cnn(x))[0]


class Looping(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList([layer])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = x if x.sum() > 0 else -x
        return x


def wrapped(layer):
    return Of(lambda x, layer: layer(x), layer)


@pytest.mark.filterwarnings("error:Dynamo skips")
@pytest.mark.parametrize("wrap", [lambda rnn: rnn, lambda rnn: nn.Sequential(wrapped(rnn))])
def test_convolutions_in_the_argument_of_a_recurrent_layer_run_on_weldnn(wrap):
    explanation = check(Reader(wrap(nn.GRU(5, 4))), torch.randn(2, 3, 5))
    assert "cnn.0" in dict(explanation.kernels)
    assert not explanation.skipped


def test_other_backends_are_left_as_they_are(no_kernels):
    graphs = []
    module = torch.compile(Reader(nn.GRU(5, 4)), backend=lambda g, _: graphs.append(g) or g)
    module(torch.randn(2, 3, 5))
    assert not graphs
    assert not vars(nn.GRU.forward)


@pytest.mark.parametrize(
    ("make", "function", "cause"),
    [
        (Looping, "Looping.forward", "branching"),
        (lambda conv: nn.Sequential(conv, nn.BatchNorm1d(4, momentum=None)), "Sequential", "item"),
        (lambda conv: nn.Sequential(conv, nn.GRU(5, 4)), "Sequential", "recurrent"),
    ],
)
def test_a_skipped_frame_is_reported_once_and_explained(make, function, cause, no_kernels):
    module, x = compiled(make(nn.Conv1d(3, 4, 1))), torch.randn(2, 3, 5)
    with pytest.warns(RuntimeWarning, match=f"skips {function}.*{cause}.*Remove the") as caught:
        module(x), module(x), module(x[:1])
    assert sum("Dynamo skips" in str(warning.message) for warning in caught) == 1
    with weldnn.torch.explain() as explanation:
        module(x)
    assert not explanation.kernels
    assert function in explanation.skipped[0].function
    assert cause in str(explanation)


def test_the_remedy_for_a_skipped_frame_works():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo skips")
        assert not check(Looping(wrapped(nn.Conv1d(3, 4, 1))), torch.randn(2, 3, 5)).skipped
