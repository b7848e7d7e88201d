import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import weldnn
from weldnn.core.system import system
from weldnn.core.target import TARGETS, Costs
from weldnn.jit.host import host_targets, using_target
from weldnn.runtime.pool import MAX_THREADS

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep the tests' kernels out of the user's cache. Parallel workers inherit the folder."""
    if "WELDNN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="weldnn-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["WELDNN_CACHE_DIR"] = folder.name


def targets_to_test():
    """Each instruction set that the host runs, and AVX-512's schedules in any case.

    Where AVX-512 is absent, LLVM splits its vectors into the host's, so its tile shapes, packed
    layouts and tails still run.
    """
    targets = {isa: target._replace(threads=2) for isa, target in host_targets().items()}
    wide = TARGETS["avx512"]
    best = next(iter(targets.values()))
    targets.setdefault("avx512", best._replace(lanes=wide.lanes, registers=wide.registers))
    return targets


def with_usual_core(target, **costs):
    """With default caches and costs in place of the host's, for tests of what those decide."""
    usual = TARGETS["avx512"]
    return target._replace(l1=usual.l1, l2=usual.l2, l3=usual.l3, costs=Costs(**costs))


@pytest.fixture(params=targets_to_test())
def target(request):
    """Runs the test once for each target."""
    chosen = targets_to_test()[request.param]
    with using_target(chosen):
        yield chosen


def integer_targets():
    """Those of `targets_to_test`, and the other dot products, spelled out in the host's vectors."""
    targets = targets_to_test()
    wide, narrow = targets["avx512"], targets["generic"]._replace(registers=32, reserved=6)
    if "amx-int8" in wide.features:
        targets["vnni"] = wide.without_amx()
    if "avx512vnni" not in wide.features:
        targets["imitated vnni"] = wide._replace(imitated=("avx512vnni",))
    if "dotprod" not in next(iter(targets.values())).features:
        targets["imitated dotprod"] = narrow._replace(imitated=("dotprod", "neon"))
    if narrow.is_x86:
        targets["imitated neon"] = narrow._replace(imitated=("neon",))
    return targets


@pytest.fixture(params=integer_targets())
def integer_target(request):
    """Runs the test once for each way of multiplying integers."""
    chosen = integer_targets()[request.param]
    with using_target(chosen):
        yield chosen


def bfloat16_targets():
    """Those of `targets_to_test`, and each product of bfloat16, the host's or spelled out."""
    targets = targets_to_test()
    wide, narrow = targets["avx512"], targets["generic"]._replace(registers=32, reserved=6)
    slow, quick = (wide.costs._replace(has_quick_bfloat16=flag) for flag in (False, True))
    others = {"costs": quick, "imitated": ("avx512bf16",)}
    targets["vdpbf16ps"] = wide.without_amx()._replace(**others)
    targets["bfdot"] = narrow._replace(costs=quick, imitated=("bf16",))
    imitated = {"costs": slow, "imitated": ("avx512vnni", "amx-bf16", "amx-int8")}
    targets["imitated amx"] = wide.without_amx()._replace(**imitated)
    return targets


@pytest.fixture(params=bfloat16_targets())
def bfloat16_target(request):
    chosen = bfloat16_targets()[request.param]
    with using_target(chosen):
        yield chosen


@pytest.fixture(
    params=["imitated amx"] + ["avx512"] * targets_to_test()["avx512"].offers("amx-bf16")
)
def amx_target(request):
    chosen = bfloat16_targets()[request.param]
    with using_target(chosen):
        yield chosen


@pytest.fixture
def set_threads(monkeypatch):
    """`weldnn.set_num_threads`, undone after the test. The threads start even on fewer cores."""
    monkeypatch.setattr(system, "allowed_cpus", lambda: MAX_THREADS)
    before = weldnn.get_num_threads()
    yield weldnn.set_num_threads
    weldnn.set_num_threads(before)
