"""Training whose pointwise work runs slice by slice inside its convolutions.

Results are compared with PyTorch's eager mode in float64, and `explain` shows what was fused.
"""

import copy
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import weldnn.torch
from tests.eager import Of, compiled, fresh_compiler, unsettled  # noqa: F401
from tests.support import assert_close, guarded, signed
from weldnn.core.window import make_window
from weldnn.graph.fusion.slices import Slicing, can_slice
from weldnn.jit.host import active_target, using_target
from weldnn.reference.gradients import conv_transpose, conv_weight_gradient

MOBILE_SHAPE = 2, 16, 29, 14
NORM_KERNELS = {"statistics", "normalize", "activation gradient", "norm sums", "norm gradient"}


def layer(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU, rank=2):
    conv, norm = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm"))
    first = conv(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(first, norm(outputs), activation())


def with_skip(*layers):
    return Of(lambda x, body: body(x) + x, nn.Sequential(*layers))


def mobile(activation=nn.ReLU6, rank=2):
    """Seven layers: two inverted residual blocks, and a last one."""
    curved, linear = ({"activation": kind, "rank": rank} for kind in (activation, nn.Identity))
    first = layer(16, 36, **curved), layer(36, 36, 3, 2, 36, **curved), layer(36, 16, **linear)
    second = layer(16, 36, **curved), layer(36, 36, 3, 1, 36, **curved), layer(36, 16, **linear)
    return unsettled(nn.Sequential(*first, with_skip(*second), layer(16, 16, rank=rank)))


def residual():
    main = nn.Sequential(layer(16, 16), layer(16, 16, 3, 2), layer(16, 32, activation=nn.Identity))
    shortcut = layer(16, 32, stride=2, activation=nn.Identity)
    first = Of(lambda x, main, shortcut: main(x) + shortcut(x), main, shortcut)
    second = with_skip(layer(32, 16), layer(16, 32, activation=nn.Identity))
    stem = layer(3, 16, 7, 2), nn.MaxPool2d(3, 2, 1)
    return unsettled(nn.Sequential(*stem, first, nn.ReLU(), second, nn.ReLU()))


class Trained(NamedTuple):
    module: nn.Module
    results: list[np.ndarray]
    """The output, and the gradients of the input and of each parameter."""
    steps: list[tuple[str, list[str]]]
    """A module's path, and the kernels that share one pass over its images."""
    saved_bytes: int

    def has_step(self, *words):
        """Whether one step fuses kernels with all these words in their names."""
        fused = (" ".join(kernels) for _, kernels in self.steps if len(kernels) > 1)
        return any(all(word in names for word in words) for names in fused)

    def unfused_norms(self):
        """The paths of the norms that pass over their images apart from any other layer."""
        return {path for path, kernels in self.steps if NORM_KERNELS.issuperset(kernels)}


def both_ways(module, x):
    y = module(x)
    dy = guarded(signed(np.random.default_rng(1), *y.shape))
    gradients = torch.autograd.grad(y, [x, *module.parameters()], torch.from_numpy(dy).to(y.dtype))
    return [tensor.detach().numpy() for tensor in (y, *gradients)]


def train(module, x, *, cores=2, disable=()):
    """One step of a copy, between guard pages, with caches so small that layers are cut."""
    torch.compiler.reset()
    module, saved = copy.deepcopy(module), []
    for parameter in module.parameters():
        parameter.data = torch.from_numpy(guarded(parameter.detach().numpy()))
    with (
        using_target(active_target()._replace(l2=1024, l3=40_000, threads=cores)),
        torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.nbytes) or t, lambda t: t
        ),
        weldnn.torch.explain() as explanation,
    ):
        fast = compiled(module, options={"disable": disable})
        results = both_ways(fast, torch.from_numpy(guarded(x)).requires_grad_())
    assert all("int64" in f.reason for f in explanation.fallbacks)  # the counts of batches
    steps = [(path, kernel.split(" → ")) for path, kernel in explanation.kernels]
    return Trained(module, results, steps, sum(saved))


def images(shape=MOBILE_SHAPE):
    return signed(np.random.default_rng(0), *shape)


def check(module, shape=MOBILE_SHAPE, **options):
    x = images(shape)
    trained = train(module, x, **options)
    exact = both_ways(copy.deepcopy(module).double(), torch.tensor(x).double().requires_grad_())
    largest = max(np.abs(gradient).max() for gradient in exact[1:])
    for result, expected in zip(trained.results, exact, strict=True):
        if np.abs(expected).max() > 1e-6 * largest:  # a later norm undoes some shifts
            assert_close(result, expected, 1e-4)
    return trained


def test_only_the_last_norm_of_inverted_residuals_takes_passes_of_its_own():
    assert check(mobile()).unfused_norms() == {"4.1"}


def test_residual_blocks_and_their_stem():
    trained = check(residual(), (3, 3, 70, 44))
    before_strided_3x3, last = "2.layers.0.0.1", "4.layers.0.1.1"
    assert trained.unfused_norms() <= {before_strided_3x3, last}
    assert trained.has_step("normalize", "max pool")
    assert trained.has_step("max pool gradient", "norm sums")


@pytest.mark.parametrize("shape", [(1, 16, 300), (2, 16, 9, 4, 8)], ids=str)
def test_signals_and_volumes(shape):
    assert check(mobile(rank=len(shape) - 2), shape).has_step("norm gradient", "transposed")


def test_an_activation_that_no_mask_can_stand_for():
    assert check(mobile(nn.SiLU)).has_step("norm gradient", "transposed")


def test_norms_with_frozen_statistics():
    assert check(mobile().eval()).has_step("weight gradient", "transposed")


def test_a_thin_image_that_lies_in_a_concatenation():
    joined = Of(lambda thin, wide: torch.cat([thin, wide(thin)], 1), layer(3, 40, 3))
    module = unsettled(nn.Sequential(layer(16, 3), joined, layer(43, 16)))
    assert check(module, (2, 16, 30, 12)).has_step("normalize", "first layer")


def test_statistics_from_slices_are_stable():
    module = layer(16, 16, activation=nn.Identity)
    conv, norm, _ = module
    nn.init.dirac_(conv.weight)
    nn.init.ones_(norm.bias)
    norm.momentum = 1.0
    x = images() + np.float32(1e4)
    x[:, 5] = 1e10
    trained = train(module, x)
    assert trained.has_step("1×1", "statistics")
    exact, axes = x.astype(np.float64), (0, 2, 3)
    np.testing.assert_allclose(trained.module[1].running_var, exact.var(axes, ddof=1), rtol=1e-6)
    centred = exact - exact.mean(axes, keepdims=True)
    expected = centred / np.sqrt(exact.var(axes, keepdims=True) + norm.eps) + 1
    np.testing.assert_allclose(trained.results[0], expected, atol=2e-3)
    assert (trained.results[0][:, 5] == 1).all()


def test_with_the_fusions_off_every_norm_takes_passes_of_its_own():
    module = mobile()
    norms = {name for name, part in module.named_modules() if isinstance(part, nn.BatchNorm2d)}
    assert check(module, disable=["fuse_training", "chains"]).unfused_norms() == norms


def test_recomputing_keeps_less_for_the_backward_pass():
    assert check(mobile()).saved_bytes < check(mobile(), disable=["recompute"]).saved_bytes


def test_bits_depend_on_neither_threads_nor_cores(set_threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    module, runs = mobile(), []
    for threads, cores in (1, 1), (3, 64):
        set_threads(threads)
        torch.set_num_threads(threads)
        runs.append(train(module, images(), cores=cores).results)
    for result, same in zip(*runs, strict=True):
        np.testing.assert_array_equal(result, same)


@settings(max_examples=300)
@given(
    *(st.integers(*bounds) for bounds in [(1, 4), (1, 4), (1, 3), (0, 4), (0, 4), (0, 14), (1, 6)])
)
def test_gradients_of_slices_add_up(kernel, stride, dilation, before, after, extra, rows):
    size = (kernel - 1) * dilation + 1 + extra
    window = make_window([size], kernel, stride, [(before, after)], dilation)
    if not can_slice(window):
        return
    rng = np.random.default_rng(0)
    x, dy, weight = (signed(rng, 1, 1, n) for n in (size, *window.output, kernel))
    dx, dweight = [], 0
    slicing = Slicing(window, rows, backward=True)
    for reads, writes, part in map(slicing.slice, range(slicing.count)):
        inputs, outputs = (range(span.start, span.stop) for span in (writes, reads))
        assert part.output == (len(outputs),)
        assert outputs
        assert min(*part.before, *part.after) >= 0
        dx.append(conv_transpose(dy[..., outputs], weight, None, part, 1, None, None))
        dweight += conv_weight_gradient(dy[..., outputs], x[..., inputs], part, 1)
    assert_close(np.concatenate(dx, -1), conv_transpose(dy, weight, None, window, 1, None, None))
    assert_close(dweight, conv_weight_gradient(dy, x, window, 1))
