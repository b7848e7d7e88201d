"""A file's first plan serves a later load, gives the same bits, and is never stale."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import parse

import weldnn
from weldnn.api.model import saved
from weldnn.core.system import system
from weldnn.graph.passes import constants
from weldnn.jit import disk_cache
from weldnn.jit.host import active_target, using_target
from weldnn.onnx.read import reader

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1, 32, 12, 12), np.float32)


@pytest.fixture
def readings(monkeypatch, tmp_path):
    """Counts the models that were read. Each test's files have plans of their own."""
    found, read = [], reader.read_network
    monkeypatch.setattr(reader, "read_network", lambda file: found.append(None) or read(file))
    monkeypatch.setattr(disk_cache, "planner_digest", lambda: str(tmp_path))
    return found


def weights(*shape):
    return RNG.standard_normal(shape, np.float32)


def network(shape="1,32,12,12"):
    """Weights that are packed, folded, turned, and read as they are."""
    return parse(
        f"(float[{shape}] x) => (float[?,?] y)",
        """a = Conv<pads=[1,1,1,1]>(x, w)  b = BatchNormalization(a, s, m, m, s)  c = Relu(b)
        d = GlobalAveragePool(c)  e = Flatten(d)  t = Transpose(v)  f = MatMul(e, t)
        k = Neg(j)  g = Mul(f, k)  y = Add(g, z)""",
        w=weights(48, 32, 3, 3),
        s=weights(48) ** 2 + 1,
        m=weights(48),
        v=weights(1500, 48),
        j=weights(1500),
        z=weights(1500),
    )


def write(model, folder, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def test_a_later_load_neither_reads_nor_plans(readings, tmp_path, target):
    path = write(network(), tmp_path)
    first, second = (weldnn.load(path)(X) for _ in range(2))
    assert len(readings) == 1
    assert np.array_equal(first, second)


def test_a_new_process_imports_neither_onnx_nor_the_compiler(tmp_path, monkeypatch):
    script = (
        "import sys, numpy, weldnn\n"
        "y = weldnn.load(sys.argv[1])(numpy.ones((1, 32, 12, 12), 'f'))\n"
        "print(y.tobytes().hex(), [m for m in sys.argv[2:] if m in sys.modules])"
    )
    unneeded = ["onnx", "weldnn.kernels", *["llvmlite"] * (not system.linking.llvm_linker)]
    command = [sys.executable, "-c", script, write(network(), tmp_path), *unneeded]
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    first, second = (subprocess.check_output(command, text=True).split(" ", 1) for _ in range(2))
    assert first[0] == second[0]
    assert (first[1].strip(), second[1].strip()) == (str(unneeded), "[]")


def halves():
    """Its weights are widened, and one is transposed too."""
    return parse(
        "(float[1,32,12,12] x) => (float[?,?] y)",
        """h = Cast<to=10>(x)  a = Conv(h, w, b)  d = GlobalMaxPool(a)  e = Flatten(d)
        t = Cast<to=1>(v)  f = Cast<to=1>(e)  y = Gemm<transB=1>(f, t)""",
        w=weights(48, 32, 3, 3).astype(np.float16),
        b=weights(48).astype(np.float16),
        v=weights(300, 48).astype(np.float16),
    )


def small_vectors():
    """Slopes, a norm on its own, a scale that moves into the next filters, and taps of a resize."""
    return parse(
        "(float[1,32,12,12] x) => (float[?,?,?,?] y)",
        """n = BatchNormalization(x, s, m, m, s)  a = Conv(n, w)  p = PRelu(a, slope)
        g = Mul(p, gain)  c = Conv(g, v)  r = Resize<mode="linear">(c, "", scales)
        y = Add(r, image)""",
        s=weights(32) ** 2 + 1,
        m=weights(32),
        w=weights(6, 32, 1, 1),
        slope=weights(6, 1, 1),
        gain=weights(6, 1, 1),
        v=weights(4, 6, 1, 1),
        scales=[1.0, 1.0, 1.5, 1.5],
        image=weights(4, 18, 18),
    )


def quantized():
    return weldnn.quantize(network(), [X], tolerance=1, progress=False)


@pytest.mark.parametrize("make", [network, halves, small_vectors, quantized])
def test_no_weights_reach_the_cache_as_given_or_derived(readings, tmp_path, monkeypatch, make):
    model = weldnn.load(path := write(make(), tmp_path))
    written, write_entry = [], disk_cache.write
    monkeypatch.setattr(disk_cache, "write", lambda *e: write_entry(*e) or written.append(e[1]))
    first = model(X)
    readings.clear()
    assert np.array_equal(weldnn.load(path)(X), first)
    assert not readings

    (part,) = model._parts({"x": X})
    arrays = [onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer]
    arrays += [
        a for held in part.program._derived for a in (*held.arrays, *held.sources) if a is not None
    ]
    runs = [array.ravel("K").tobytes()[:16] for array in arrays if array.size > 1]
    telling = [run for run in runs if len(set(run)) > 8]
    assert len(telling) > 5
    assert not [run for run in telling if any(run in entry for entry in written)]


@pytest.mark.parametrize("way", ["unrecorded", "local", "changed afterward"])
def test_a_plan_is_not_saved_if_an_array_cannot_be_made_again(readings, tmp_path, monkeypatch, way):
    def derived(function, *arguments):
        if way == "local":
            return record(lambda *a: function(*a), *arguments)  # noqa: PLW0108
        result = function(*arguments) if way == "unrecorded" else record(function, *arguments)
        if function is np.asarray and result.flags.owndata:
            result *= 2
        return result

    record, path = constants.derived, write(network(), tmp_path)
    monkeypatch.setattr(constants, "derived", derived)
    assert np.array_equal(weldnn.load(path)(X), weldnn.load(path)(X))
    assert len(readings) == 2


def test_an_upgrade_of_onnx_under_a_process_saves_nothing(readings, tmp_path, monkeypatch):
    model = weldnn.load(path := write(network(), tmp_path))
    with monkeypatch.context() as upgrade:
        upgrade.setattr("weldnn.api.model.saved.installed_version", lambda _: "99")
        model(X)
    weldnn.load(path)(X)
    assert len(readings) == 2


def test_a_changed_weight_is_seen_whatever_the_files_dates(readings, tmp_path):
    model = network()
    path = write(model, tmp_path)
    before, status = weldnn.load(path)(X), path.stat()
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.name == "m")
    bias.raw_data = bias.raw_data[:-4] + np.float32(9).tobytes()
    write(model, tmp_path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = weldnn.load(path)(X)
    assert np.array_equal(after, weldnn.load(model)(X))
    assert not np.array_equal(after, before)


def test_external_data_is_read_each_time(readings, tmp_path):
    path = write(network(), tmp_path, save_as_external_data=True, location="data")
    before = weldnn.load(path)(X)
    (2 * np.fromfile(tmp_path / "data", np.float32)).tofile(tmp_path / "data")
    assert not np.array_equal(weldnn.load(path)(X), before)


@pytest.mark.parametrize(
    "change", ["disable", "precision", "layout", "size", "target", "source", "onnx"]
)
def test_a_plan_serves_only_what_it_was_made_for(readings, tmp_path, monkeypatch, change):
    model = network("1,32,h,w")
    weldnn.load(path := write(model, tmp_path))(X)
    options = {"disable": {"disable": "winograd"}, "precision": {"precision": "bfloat16"}}
    x = {"layout": np.asfortranarray(X), "size": X[:, :, :1].copy()}.get(change, X)
    if change == "source":
        monkeypatch.setattr(disk_cache, "planner_digest", lambda: f"edited {tmp_path}")
    if change == "onnx":
        monkeypatch.setattr(onnx, "__version__", "99")
    target = active_target(weldnn.get_num_threads())
    with using_target(target._replace(l2=2**17) if change == "target" else target):
        y = weldnn.load(path, **options.get(change, {}))(x)
        assert len(readings) == 2
        assert np.array_equal(y, weldnn.load(model, **options.get(change, {}))(x))


def test_a_model_outlives_its_file_and_does_all_that_another_does(readings, tmp_path):
    path = write(network("n,32,h,w"), tmp_path)
    (usual := weldnn.load(path))(X)
    model = weldnn.load(path)
    path.unlink()
    model(X)
    assert (model.get_inputs(), model.get_modelmeta()) == (
        usual.get_inputs(),
        usual.get_modelmeta(),
    )
    assert len(readings) == 1
    for x in X[:, :, :7], X:
        assert np.array_equal(model(x), usual(x))
    assert model.explain(X) == usual.explain(X)
    assert np.array_equal(pickle.loads(pickle.dumps(model))(X), usual(X))
    assert len(readings) == 2


def test_a_bad_index_is_still_an_error(readings, tmp_path):
    model = parse("(int64[2] i) => (float[2,64] y)", "y = Gather(t, i)", t=weights(50, 64))
    path = write(model, tmp_path)
    expected, later = weldnn.load(path)([3, 49]), weldnn.load(path)
    assert np.array_equal(later([3, 49]), expected)
    with pytest.raises(weldnn.ArgumentError, match="50"):
        later([3, 50])
    assert len(readings) == 1


def test_each_load_draws_its_own_numbers(readings, tmp_path):
    path = write(parse("(float[64] x) => (float[64] y)", "y = RandomUniformLike(x)"), tmp_path)
    draws = {weldnn.load(path)(np.zeros(64, np.float32)).tobytes() for _ in range(3)}
    assert len(draws) == 3


def test_what_python_finishes_is_planned_each_time(readings, tmp_path):
    path = write(parse("(float[4] x) => (int64[1,?] y)", "y = NonZero(x)"), tmp_path)
    assert weldnn.load(path)([0, 1, 0, 1]).tolist() == [[1, 3]]
    assert weldnn.load(path)([1, 0, 0, 0]).tolist() == [[0]]


@pytest.mark.parametrize("reason", ["switch", "size", "bytes"])
def test_nothing_is_saved(readings, tmp_path, monkeypatch, reason):
    path = write(network(), tmp_path)
    monkeypatch.setattr(saved, "MOST_ENTRY_BYTES", 1000 if reason == "size" else 2**30)
    for _ in range(2):
        source = path.read_bytes() if reason == "bytes" else path
        weldnn.load(source, disable=["saved_plans"] * (reason == "switch"))(X)
    assert len(readings) == 2


def test_a_damaged_entry_is_made_again(readings, tmp_path, monkeypatch):
    keys, write_entry = [], disk_cache.write
    path = write(network(), tmp_path)
    monkeypatch.setattr(
        disk_cache, "write", lambda *entry: write_entry(*entry) or keys.append(entry[0])
    )
    expected = weldnn.load(path)(X)
    plan = disk_cache.folder() / keys[-2]
    plan.write_bytes(plan.read_bytes()[:-1])
    readings.clear()
    for _ in range(2):
        assert np.array_equal(weldnn.load(path)(X), expected)
    assert len(readings) == 1
