"""The PyTorch backend: weights that change, tensors of any form, and what is left to PyTorch."""

import gc
import importlib.util
import multiprocessing
import re
import subprocess
import sys
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from eager import Of, assert_near, check, compiled, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from eager import no_kernels as no_kernels
from torch import fx, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import weldnn
from weldnn.framework.weights import LatestSnapshot
from weldnn.runtime import Program
from weldnn.runtime.pool import pool
from weldnn.torch.backend import Stretch
from weldnn.torch.options import parse_options


def images(batch=2):
    return torch.randn(batch, 3, 8, 8)


def folding(channels):
    """It gives its weight less its mean, which start as 2 and 0, for an input of ones."""
    conv, norm = nn.Conv2d(1, channels, 1, bias=False), nn.BatchNorm2d(channels, eps=0.25)
    nn.init.constant_(conv.weight, 2)
    nn.init.constant_(norm.running_var, 0.75)
    return nn.Sequential(conv, norm).eval()


def only_value(module):
    (value,) = module(torch.ones(1, 1, 2, 2)).unique().tolist()
    return value


def replace_data(tensor, value):
    tensor.data = torch.full_like(tensor, value)


WRITERS = {
    "in place": nn.init.constant_,
    "data": lambda tensor, value: tensor.data.fill_(value),
    "numpy": lambda tensor, value: tensor.detach().numpy().fill(value),
    "new data": replace_data,
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("channels", [3, 8, 17, 24])
def test_changed_weights_are_seen(channels, gradients):
    for write in WRITERS.values():
        module = folding(channels)
        fast = compiled(module)
        with torch.set_grad_enabled(gradients):
            assert only_value(fast) == 2
            write(module[0].weight, 3)
            assert only_value(fast) == 3
            write(module[1].running_mean, 1)
            assert only_value(fast) == 2


@torch.no_grad()
def test_the_smallest_changes_are_seen(target):
    dense = nn.Linear(70, 71, bias=False)
    fast, cells = compiled(nn.Sequential(dense)), dense.weight.data.view(-1)
    fast(torch.eye(70))
    for i in 0, 1, 2047, 2048, 4968, 4969:
        cells.view(torch.int32)[i] ^= 1
        assert torch.equal(fast(torch.eye(70)), dense.weight.T)
        cells[[i, i - 16]] = cells[[i - 16, i]]
        assert torch.equal(fast(torch.eye(70)), dense.weight.T)


@torch.no_grad()
def test_unchanged_weights_are_not_packed_again(monkeypatch):
    fast, runs, run_at = compiled(folding(8)), [], Program.run_at
    with weldnn.torch.explain() as explanation:
        only_value(fast)
    assert "pack" not in str(explanation)
    monkeypatch.setattr(Program, "run_at", lambda *a, **k: runs.append(run_at(*a, **k)))
    only_value(fast)
    assert len(runs) == 2  # the check, and the layer


@torch.no_grad()
def test_what_follows_from_weights_alone_is_kept_whole():
    def with_table(x, conv):
        table = conv.weight.view(1, 3, 3, 3).tanh()
        return table, torch.cat([conv(x) + table, table], 1), conv(F.pad(table * 2, (1, 1)))

    module = Of(with_table, nn.Conv2d(3, 3, (1, 3), padding=(0, 1)))
    fast = compiled(module)
    for change in 0, 0, 1, 0:
        module.layers[0].weight.data += change
        x = torch.randn(1, 3, 3, 3)
        for ours, theirs in zip(fast(x), module(x), strict=True):
            assert_near(ours, theirs)


@torch.no_grad()
def test_freezing_skips_the_check_but_tells_modules_apart():
    first, second = folding(8), folding(8)
    second[0].weight.fill_(5)
    fast = [compiled(module, options={"freeze": True}) for module in (first, second)]
    assert [*map(only_value, fast)] == [2, 5]
    first[0].weight.fill_(3)
    assert [*map(only_value, fast)] == [2, 5]


@torch.no_grad()
def test_packed_weights_die_with_their_module():
    def packings():
        gc.collect()
        return weakref.WeakSet(x for x in gc.get_objects() if type(x) is LatestSnapshot)

    before, module = packings(), folding(8)
    only_value(compiled(module))
    ours = packings() - before
    assert len(ours) == 1
    del module
    torch.compiler.reset()
    gc.collect()
    assert not ours


@pytest.mark.parametrize("gradients", [False, True])
def test_weights_that_are_views(gradients):
    table = torch.arange(16.0).view(1, 1, 4, 4)
    conv = compiled(lambda x, weight: F.conv2d(x, weight))  # noqa: PLW0108
    with torch.set_grad_enabled(gradients):
        for first, expected in (0, 20), (1, 40):
            weight = nn.Parameter(table[..., first::2, first::2])
            assert conv(torch.ones(1, 1, 2, 2), weight).item() == expected


FORMS = {
    "channels-last": lambda: images().contiguous(memory_format=torch.channels_last),
    "transposed": lambda: images().transpose(2, 3),
    "with gaps": lambda: torch.randn(2, 4, 17, 16)[:, 1:, 1::2, ::2],
    "repeated": lambda: images(1).expand(2, -1, -1, -1),
    "no batch axis": lambda: images()[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_inputs_of_any_strides(form):
    module = Of(lambda x, conv: conv(x).tanh() + x, nn.Conv2d(3, 3, 3, padding=1))
    assert not check(module, FORMS[form](), dtype=torch.float32).fallbacks


def test_results_alias_what_they_alias_in_eager_mode():
    def views(x, conv):
        y = conv(x.relu_())
        return x, y, y[0], y.clone()

    module, x = compiled(Of(views, nn.Conv2d(3, 3, 1))), images()
    with torch.no_grad():
        same, y, first, copy = module(x)
        again = module(x)[1]
    assert same is x
    assert x.min() == 0
    assert first.data_ptr() == y.data_ptr()
    assert len({y.data_ptr(), copy.data_ptr(), again.data_ptr()}) == 3


@torch.no_grad()
def test_inputs_that_overlap_and_change():
    conv = nn.Conv2d(3, 3, 1)
    for function in lambda a, b: (a.add_(1), conv(b)), lambda a, b: (a.add_(1)[0], conv(b)):
        fast = compiled(function)
        for overlap in False, True:
            a, b = images(), images()
            twin_a, twin_b = a.clone(), b.clone()
            changed, y = fast(a, a[:] if overlap else b)
            assert_near(y, function(twin_a, twin_a[:] if overlap else twin_b)[1])
            assert changed.data_ptr() == a.data_ptr()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


def without_gradients(y):
    with torch.no_grad():
        scale = y.sigmoid()
    return y * scale


def overwritten(y):
    y[:, 0] = y[:, 1]
    y[:, 2].zero_()
    y[:, 3:5] *= 2
    y[:, 5].relu_()
    return y


def hooked(y):
    y.register_hook(lambda dy: dy * 2)
    return y


BETWEEN = {
    "an operator": lambda y: y.cumsum(2),
    "a dtype": lambda y: y.to(torch.float64).tanh().to(y.dtype),
    "pooling indices": lambda y: F.max_unpool2d(*F.max_pool2d(y, 2, return_indices=True), 2),
    "dropout": lambda y: F.dropout(y, 0.5) + F.dropout2d(y.cos(), 0.5),
    "unbind": lambda y: torch.stack(y.unbind(1)[::-1], 1),
    "random slopes": lambda y: F.rrelu(y, training=True),
    "a learned mask": lambda y: F.scaled_dot_product_attention(y, y, y, attn_mask=y * 2),
    "singular values": lambda y: y + torch.linalg.svdvals(y)[..., None],
    "a custom gradient": Reversed.apply,
    "no_grad": without_gradients,
    "a custom gradient allowed in the graph": torch.compiler.allow_in_graph(
        lambda y: Reversed.apply(y)  # noqa: PLW0108 - a function, which Dynamo can be told about
    ),
    "no_grad allowed in the graph": torch.compiler.allow_in_graph(
        lambda y: y * torch.no_grad()(torch.cos)(y)
    ),
    "a clamped length": lambda y: y * F.cosine_similarity(y / 4, y + 1, eps=1.0)[:, None],
    "an inverse": lambda y: (y @ y.mT + torch.eye(y.shape[2])).inverse(),
    "detach": lambda y: y * y.detach() + y.data,
    "writing in place": overwritten,
    "checkpoint": lambda y: checkpoint(torch.sin, y, use_reentrant=False),
    "a hook": hooked,
    "a hook allowed in the graph": torch.compiler.allow_in_graph(lambda y: hooked(y * 1)),
    "a norm": lambda y: y / y.norm(dim=1, keepdim=True) + torch.linalg.matrix_norm(y, 2)[0, 0],
    "eigenvalues": lambda y: y + torch.linalg.eigvalsh(y + y.mT)[..., None],
    "a constant": lambda y: y[:, [7, 6, 5, 4, 3, 2, 1, 0]] * torch.tensor([[[2.0]]]),
    "bags": lambda y: (
        y + F.embedding_bag(torch.tensor([[0, 3]]), y[0, 0], mode="max", max_norm=None)
    ),
    "a graph break": lambda y: y * 2 if y.abs().sum() > 0 else y,
}


@pytest.mark.parametrize("what", BETWEEN)
def test_pytorch_runs_what_lies_between_layers(what):
    between, convs = BETWEEN[what], (nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3))
    module = Of(lambda x, first, second: second(between(first(x))), *convs)
    explanation = check(module, images(), dtype=torch.float32)
    assert len([kernel for _, kernel in explanation.kernels if "weight gradient" in kernel]) == 2


def test_an_operator_still_checks_its_result():
    fast = compiled(Of(lambda x, conv: conv(x).inverse(), nn.Conv2d(3, 8, 3, bias=False)))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        fast(images() * 0)


@pytest.mark.usefixtures("no_kernels")
def test_a_failure_to_trace_warns_once(monkeypatch):
    monkeypatch.setattr(weldnn.torch.tracer, "trace", lambda *_: 1 / 0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3))
    fast, inputs = compiled(module), [images(), images(), images(3)]
    with pytest.warns(RuntimeWarning, match="cannot trace.*division by zero") as caught:
        results = [*map(fast, inputs)]
    assert all(map(torch.equal, results, map(module, inputs)))
    assert sum("weldnn" in str(warning.message) for warning in caught) == 1


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    "name", ["torch._C._has_storage", "torch.autograd.forward_ad._current_level"]
)
def test_a_pytorch_without_a_private_name_is_refused(name, monkeypatch):
    monkeypatch.delattr(name)
    spec = importlib.util.find_spec("weldnn.torch.private")
    with pytest.raises(ImportError, match=f"PyTorch 2.* lacks .*{name.rpartition('.')[2]}"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.usefixtures("no_kernels")
def test_pytorchs_private_names_are_in_one_module():
    private = re.compile(r"(?<!weldnn\.)\b(torch|dist)(\.\w+)*(\.| import )_[a-zA-Z]")
    files = Path(weldnn.torch.__file__).parent.rglob("*.py")
    assert {file.name for file in files if private.search(file.read_text())} == {"private.py"}


def test_the_explanation_names_kernels_fusions_and_fallbacks():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Sequential(nn.Mish())
    explanation = check(nn.Sequential(*layers).eval(), images(), gradients=False)
    assert explanation.fallbacks == [("aten.mish.default", "3.0", "weldnn lacks this operator")]
    assert "batch norm, relu" in str(explanation)
    assert "1 × aten.mish.default in 3.0: weldnn lacks this operator" in str(explanation)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dtype": torch.float64}, "its dtype is float64"),
        ({"device": "meta"}, "its device is meta"),
    ],
)
@pytest.mark.usefixtures("no_kernels")
def test_other_dtypes_and_devices_are_pytorchs(settings, reason):
    module, x = nn.Sequential(nn.Conv2d(3, 8, 3, **settings)), images().to(**settings)
    with weldnn.torch.explain() as explanation:
        torch.testing.assert_close(compiled(module)(x), module(x))
    assert explanation.fallbacks == [("aten.convolution.default", "0", reason)]


def test_a_norm_that_pytorch_runs_between_layers():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8).double()
    module = Of(lambda x, conv, norm: norm(conv(x).double()), *layers)
    assert check(module, images()).kernels
    assert not layers[1].running_mean.requires_grad


def test_other_modes():
    module, x = nn.Sequential(nn.Conv2d(3, 8, 3)), images()
    fast = compiled(module)
    with torch.inference_mode(), weldnn.torch.explain() as explanation:
        assert_near(fast(x.clone()), module(x))
    assert not explanation.fallbacks
    assert_near(compiled(torch.vmap(module))(x), module(x))


@torch.no_grad()
def test_a_changing_number_is_not_traced_without_end(monkeypatch):
    traces, trace = [], weldnn.torch.tracer.trace
    monkeypatch.setattr(weldnn.torch.tracer, "trace", lambda *a: traces.append(0) or trace(*a))
    conv, x = nn.Conv2d(3, 8, 3), images()
    fast = compiled(lambda x, rate: conv(conv(x)[:, :3] * (1 - rate)))
    for step in range(30):
        with weldnn.torch.explain() as explanation:
            assert_near(fast(x, step / 7), conv(conv(x)[:, :3] * (1 - step / 7)))
    assert len(explanation.kernels) >= 2
    assert len(traces) < 15


def test_threads_may_share_a_module():
    module = unsettled(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16))).eval()
    fast, inputs = torch.no_grad()(compiled(module)), [images() for _ in range(40)]
    fast(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        for x, y in zip(inputs, threads.map(fast, inputs), strict=True):
            assert_near(y, module(x))


@torch.no_grad()
def test_pytorchs_threads_do_the_work_except_in_a_forked_child(set_threads):
    set_threads(2)
    module, x = nn.Sequential(nn.Conv2d(3, 32, 3)), torch.randn(4, 3, 64, 64)
    fast = compiled(module)
    fast(x)
    pool.stop()
    y = fast(x).numpy()
    assert not pool._teams
    assert_near(torch.from_numpy(y), module(x))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not (fast(x).numpy() == y).all()), daemon=True
    )
    child.start()
    child.join(20)
    assert child.exitcode == 0


def test_an_optimization_can_be_turned_off():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU()
    options = {"disable": ["fuse_activation", "chains"]}
    explanation = check(nn.Sequential(*layers), images(), gradients=False, options=options)
    assert explanation.kernels[1] == ("1", "elementwise relu")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frozen": True}, "'frozen'"), ({"freeze": "no"}, "freeze must"), ({"disable": "x"}, "'x'")],
)
@pytest.mark.usefixtures("no_kernels")
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(folding(3), options=options)(torch.ones(1, 1, 2, 2))


@pytest.mark.usefixtures("no_kernels")
def test_the_entry_point_needs_no_import_and_no_compiler(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    entry = EntryPoint("weldnn", project["entry-points"]["torch_dynamo_backends"]["weldnn"], "")
    (info := tmp_path / "weldnn-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: weldnn\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nweldnn = {entry.value}\n")
    script = """
import os, sys, torch
os.environ.update(PATH="", CXX="absent")
module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3))
y = torch.compile(module, backend="weldnn")(torch.ones(1, 3, 8, 8))
y.sum().backward()
print(type(y.grad_fn).__name__, module[0].bias.grad[0].item())
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.stdout == "_DifferentiableBackward 36.0\n", run.stderr


@pytest.mark.parametrize("training", [False, True])
def test_hugging_faces_resnet(training):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1], "num_labels": 5}
    model = unsettled(ResNetForImageClassification(ResNetConfig(hidden_act="silu", **sizes)))
    module = Of(lambda x, model: model(x, labels=torch.arange(4)).to_tuple(), model)
    explanation = check(module.train(training), torch.randn(4, 3, 32, 32), gradients=training)
    left = {fallback.operator for fallback in explanation.fallbacks}
    assert left <= {"aten.add.Tensor", "aten.arange.default", "aten.nll_loss_forward.default"}
    convs = {name for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d)}
    assert convs <= {name for name, _ in explanation.kernels}


@pytest.mark.parametrize("gradients", [False, True])
def test_a_long_line_of_views_needs_no_deep_stack(gradients):
    graph = fx.Graph()
    y = graph.call_method("softmax", (graph.placeholder("x"), 0))
    for _ in range(sys.getrecursionlimit() // 2):
        y = graph.call_method("t", (graph.call_method("t", (y,)),))
    graph.output((graph.call_method("softmax", (y, 1)), graph.call_method("sin", (y,))))
    module, x = fx.GraphModule({}, graph), torch.randn(3, 4, requires_grad=gradients)
    torch.testing.assert_close(Stretch(module, parse_options({}))(x), module(x))
