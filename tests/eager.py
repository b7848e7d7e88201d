"""Compares compiled modules with eager PyTorch."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import weldnn.torch
from weldnn.torch import bridge, specialization


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo stops compiling a function that it has seen in too many forms."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def kernels_must_run(request, monkeypatch):
    """Eager mode would agree with itself, so a test fails if its calls never reach a kernel."""
    plans, record = [], bridge.record_program
    monkeypatch.setattr(bridge, "record_program", lambda plan: record(plan) or plans.append(None))
    specialization._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "weldnn cannot trace")
        yield
    assert plans or "no_kernels" in request.fixturenames, "nothing ran on weldnn"


@pytest.fixture
def no_kernels():
    """Asked for by the tests in which PyTorch is meant to run everything."""


def compiled(function, **settings):
    return torch.compile(function, backend="weldnn", **settings)


class Of(nn.Module):
    """A module that calls `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def unsettled(module):
    """The module with batch norms that do something."""
    for norm in module.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for vector in filter(torch.is_tensor, (norm.weight, norm.running_var)):
                nn.init.uniform_(vector, 0.5, 1.5)
            for vector in filter(torch.is_tensor, (norm.bias, norm.running_mean)):
                nn.init.uniform_(vector, -0.5, 0.5)
    return module


def assert_near(actual, expected, tolerance=1e-4, floor=0.0):
    """In norm. `floor` is for gradients that cancel, such as that of a bias before a batch norm."""
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert actual.shape == expected.shape
        error = (actual.double() - expected).norm()
        assert error <= tolerance * max(expected.double().norm(), floor)


def assert_same_state(module, twin, tolerance=1e-4):
    """Parameters, their gradients and buffers."""
    floor = max((p.grad.norm() for p in twin.parameters() if p.grad is not None), default=0) / 10
    for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        assert_near(ours, theirs, tolerance)
        assert_near(ours.grad, theirs.grad, tolerance, floor)
    for ours, theirs in zip(module.buffers(), twin.buffers(), strict=True):
        assert_near(ours, theirs, tolerance)


def check(module, x, *, gradients=True, dtype=torch.float64, **settings):
    """One call agrees with eager mode in all that it returns and changes. Returns what ran."""
    twin = copy.deepcopy(module).to(dtype)
    x, twin_x = (x.detach().to(t).requires_grad_(gradients) for t in (x.dtype, dtype))
    with torch.set_grad_enabled(gradients):
        torch.manual_seed(1)
        with weldnn.torch.explain() as explanation:
            results = tree_leaves(compiled(module, **settings)(x))
        torch.manual_seed(1)
        expected = tree_leaves(twin(twin_x))
    for ours, theirs in zip(results, expected, strict=True):
        assert_near(ours, theirs)
        assert ours.requires_grad == theirs.requires_grad
        assert _strides(ours) == _strides(theirs)
    if gradients:
        weights = [torch.randn(y.shape) for y in results]
        for ys in results, expected:
            sum((y * w).sum() for y, w in zip(ys, weights, strict=True)).backward()
        assert_near(x.grad, twin_x.grad)
    assert_same_state(module, twin)
    return explanation


def play(script, module, **settings):
    """`script(call, module, images)` leaves a compiled module as it leaves an eager one."""
    twin = copy.deepcopy(module).double()
    torch.manual_seed(1)
    with weldnn.torch.explain() as explanation:
        results = script(compiled(module, **settings), module, images)
    torch.manual_seed(1)
    expected = script(twin, twin, lambda *batch: images(*batch).double())
    for ours, theirs in zip(results or [], expected or [], strict=True):
        assert_near(ours, theirs)
    assert_same_state(module, twin)
    return explanation


def images(batch=4):
    return torch.randn(batch, 3, 8, 8)


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
