"""Two gloo processes on loopback against one process on the whole batch, in float64."""

import copy
import inspect
import os
import warnings
from datetime import timedelta
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support import assert_close
from weldnn.torch import SyncBatchNorm, explain

convert = SyncBatchNorm.convert_sync_batchnorm


class Case(NamedTuple):
    shards: list  # for each step, the images of each process
    shape: tuple = (19, 5, 6)
    options: dict = {}  # noqa: RUF012
    channels_last: bool = False
    mean: float = 0.0
    compiled: bool = False


CASES = {
    "even and uneven": Case([(2, 2), (1, 4)]),
    "empty": Case([(0, 3), (3, 0), (0, 0)], channels_last=True),
    "cumulative": Case([(2, 3), (3, 1)], options={"momentum": None}, channels_last=True),
    "bare": Case([(1, 5)], (4,), {"affine": False, "track_running_stats": False}),
    "no bias": Case([(2, 3)], options={"bias": False}),
    "volumes": Case([(2, 1)], (3, 2, 4, 5)),
    "far from zero": Case([(1, 3)], mean=1e4),
    "compiled": Case([(2, 3), (2, 0)], (3, 9, 9), channels_last=True, compiled=True),
}


class Shortcut(nn.Module):
    """Its sum could join either norm, and only one choice keeps the order of the exchanges."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 5, 1, bias=False), nn.BatchNorm2d(5)) for _ in range(2)
        )

    def forward(self, x):
        return self.branches[0](x) + self.branches[1](x)


def model_for(case):
    torch.manual_seed(0)
    kind = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(case.shape) - 1]
    model = kind(case.shape[0], **case.options)
    if case.compiled:
        stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU())
        model = nn.Sequential(stem, Shortcut())
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def train(case, model, rank=None):
    """With a rank, on that process's shards. Gradients add up over the steps."""
    torch.manual_seed(1)
    results = {"y": [], "dx": []}
    for sizes in case.shards:
        x = torch.randn(sum(sizes), *case.shape) + case.mean
        bounds = [0, *accumulate(sizes)]
        own = slice(None) if rank is None else slice(*bounds[rank : rank + 2])
        x = x.double() if rank is None else x[own]
        x = x.contiguous(memory_format=torch.channels_last) if case.channels_last else x
        y = model(x.requires_grad_())
        y.backward(torch.randn(sum(sizes), *y.shape[1:])[own].to(y.dtype))
        assert not (case.channels_last and len(y)) or y.stride(1) == 1
        results["y"].append(y.detach())
        results["dx"].append(x.grad)
    return results | {
        "gradients": [p.grad for p in model.parameters()],
        "state": [*model.buffers()],
    }


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "Grad strides")
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    results, group = {}, dist.new_group([0, 1])
    for name, case in CASES.items():
        model = convert(model_for(case), group if case.channels_last else None)
        if case.compiled:
            model = DistributedDataParallel(torch.compile(model, backend="weldnn", fullgraph=True))
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            explain() as explanation,
        ):
            results[name] = train(case, model, rank)
        results[name]["collectives"] = gather.call_count, reduce.call_count
        results[name]["kernels"] = [kernel for _, kernel in explanation.kernels]
        results[name]["plans"] = len(explanation._programs)
    layers = (
        layer for _ in range(2) for layer in (nn.Conv2d(3, 3, 1), SyncBatchNorm(3), nn.Dropout())
    )
    with explain() as explanation:
        torch.compile(nn.Sequential(*layers), backend="weldnn")(torch.randn(2, 3, 4, 4))
    results["plans with dropout"] = len(explanation._programs)
    results["constant"] = SyncBatchNorm(3)(torch.full((rank + 2, 3, 7), 1e10)).detach()
    with pytest.raises(ValueError, match="more than one value"):
        SyncBatchNorm(3)(torch.ones(rank, 3))
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()  # Gloo can deadlock if it ends while its thread frees the last exchange
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_processes_act_as_one(ranks, name):
    case, (first, second) = CASES[name], (results[name] for results in ranks)
    expected = train(case, model_for(case).double())
    tolerance = 1e-3 if case.mean else 1e-4  # the saved mean is rounded to float32
    for key, combine in [
        ("y", lambda a, b: torch.cat([a, b])),
        ("dx", lambda a, b: torch.cat([a, b])),
        ("gradients", lambda a, b: a * 2 if case.compiled else a + b),  # DDP has averaged them
    ]:
        for a, b, whole in zip(first[key], second[key], expected[key], strict=True):
            assert_close(combine(a, b).numpy(), whole.numpy(), 2e-5 if key == "y" else tolerance)
    for a, b, whole in zip(first["state"], second["state"], expected["state"], strict=True):
        assert torch.equal(a, b)
        assert_close(a.numpy(), whole.numpy(), 1e-6)
    calls = len(case.shards) * (3 if case.compiled else 1)
    assert first["collectives"] == second["collectives"] == (calls, calls)


def test_the_compiled_model_ran_on_weldnn(ranks):
    assert sum("weight gradient" in kernel for kernel in ranks[0]["compiled"]["kernels"]) >= 2


def test_the_exchanges_lie_inside_one_plan_beside_a_process_without_data(ranks):
    full, partly_empty = (results["compiled"] for results in ranks)
    assert full["plans"] == partly_empty["plans"] == 1
    assert full["kernels"].count("exchange") == 6


def test_dropout_does_not_wait_for_an_exchange(ranks):
    assert [results["plans with dropout"] for results in ranks] == [1, 1]


def test_a_constant_channel_gives_its_shift(ranks):
    assert not any(results["constant"].any() for results in ranks)


def test_checkpoints_pass_both_ways_and_one_process_needs_no_group():
    plain, synced, x = model_for(Case([])), SyncBatchNorm(19), torch.randn(3, 19, 4, 4)
    plain(x)
    synced.load_state_dict(plain.state_dict())
    for training in True, False:
        torch.testing.assert_close(synced.train(training)(x), plain.train(training)(x))
    nn.BatchNorm2d(19).load_state_dict(copy.deepcopy(synced).state_dict())
    with pytest.raises(ValueError, match="19 channels"):
        synced(x[:, :3])


def test_conversion_keeps_tensors_and_modes():
    norm = nn.BatchNorm2d(4, 1e-3, None).eval().requires_grad_(False)
    model = convert(nn.Sequential(nn.Sequential(norm), norm, nn.SyncBatchNorm(4)))
    for synced in model[0][0], model[1]:
        assert (type(synced), synced.eps, synced.momentum) == (SyncBatchNorm, 1e-3, None)
        assert synced.weight is norm.weight
        assert synced.running_var is norm.running_var
        assert not synced.training
    assert type(model[2]) is SyncBatchNorm


def test_conversion_refuses_what_it_would_change_and_leaves_the_model_whole():
    class Activated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    for odd in Activated(4), nn.LazyBatchNorm2d():
        model = nn.Sequential(nn.BatchNorm2d(4), odd)
        with pytest.raises(TypeError, match=f"cannot convert 1, a {type(odd).__name__}"):
            convert(model)
        assert type(model[0]) is nn.BatchNorm2d


def test_the_constructor_is_pytorchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (SyncBatchNorm, nn.SyncBatchNorm)
    )
    assert ours == theirs
    norm = SyncBatchNorm(4, 1e-3, 0.2, True, True, None, "meta", torch.float64, bias=False)
    assert norm.bias is None
    assert norm.weight.is_meta
    assert norm.weight.dtype == norm.running_var.dtype == torch.float64
