"""A file's plans serve a later load, give the same bits, and are never stale."""

import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import parse

import weldnn
from weldnn.api.model import saved
from weldnn.api.model.plans import Plans
from weldnn.core.system import snapshot, system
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


@pytest.fixture
def plannings(monkeypatch):
    found, build = [], Plans.build
    monkeypatch.setattr(Plans, "build", lambda *a, **k: found.append(None) or build(*a, **k))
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
    unneeded = [
        "onnx",
        "weldnn.kernels",
        *["weldnn.jit.kernel", "llvmlite", "ml_dtypes"] * (not system.linking.llvm_linker),
    ]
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


def tabulated():
    """Its activation becomes a table."""
    return parse(
        "(float[1,32,12,12] x) => (float[?,?,?,?] y)",
        """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  t = Tanh(d)
        r = QuantizeLinear(t, u, z)  e = DequantizeLinear(r, u, z)  a = Conv(e, w, b)
        y = Conv(a, v, c)""",
        s=np.float32(0.02),
        u=np.float32(0.008),
        z=np.uint8(128),
        w=weights(8, 32, 1, 1),
        b=weights(8),
        v=weights(8, 8, 1, 1),
        c=weights(8),
    )


@pytest.mark.parametrize("make", [network, halves, small_vectors, quantized, tabulated])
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


def test_external_data_is_part_of_the_key(readings, tmp_path):
    path = write(network(), tmp_path, save_as_external_data=True, location="data")
    before, model = weldnn.load(path)(X), weldnn.load(path)
    (2 * np.fromfile(tmp_path / "data", np.float32)).tofile(tmp_path / "data")
    assert np.array_equal(model(X), before)
    assert len(readings) == 1
    assert np.array_equal(weldnn.load(path)(X), weldnn.load(onnx.load(path))(X))
    assert not np.array_equal(weldnn.load(path)(X), before)
    (tmp_path / "data").unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(model))(X), before)
    with pytest.raises(weldnn.ModelError, match="missing"):
        weldnn.load(path)


def test_plans_for_other_sizes_are_saved_and_share_their_weights(readings, plannings, tmp_path):
    path = write(network("n,32,h,w"), tmp_path)
    inputs = [X, X[:, :, :11].copy(), np.asfortranarray(X), X[:, :, :10].copy()]
    expected = [*map(weldnn.load(path), inputs)]
    plannings.clear()
    model = weldnn.load(path)
    assert all(map(np.array_equal, map(model, inputs), expected))
    assert (len(readings), len(plannings)) == (1, 0)
    model(np.concatenate([X, X], 2)[:, :, :, ::-1].transpose(0, 1, 3, 2))
    assert plannings
    programs = [slot.entry.program for slot in model._plans._slots.values()]
    largest = {id(max(p.prepared.entries, key=lambda e: e.arrays[0].size)) for p in programs}
    assert len(programs) > 2
    assert len(largest) == 1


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
    assert (len(draws), len(readings)) == (3, 1)


def test_restored_and_new_plans_draw_from_one_seeded_stream(readings, tmp_path):
    model = parse("(float[a,b] x) => (float[?,?] y)", "y = RandomUniformLike<seed=3.0>(x)")
    inputs = [np.zeros(shape, np.float32) for shape in [(2, 9), (2, 9), (700, 1), (2, 9)]]
    weldnn.load(path := write(model, tmp_path))(inputs[0])
    draws, expected = (map(weldnn.load(source), inputs) for source in (path, model))
    assert all(map(np.array_equal, draws, expected))


def test_partitions_after_a_size_from_the_data_are_saved(readings, plannings, tmp_path):
    model = parse(
        "(float[n] x) => (float16[?,?] y, float[3] c)",
        """i = NonZero(x)  r = Squeeze(i, zero)  g = Gather(t, r)  p = MatMul(g, w)
        y = Cast<to=10>(p)  c = Neg(k)""",
        zero=np.zeros(1, np.int64),
        t=weights(300, 64),
        w=weights(64, 48),
        k=weights(3),
    )
    path, plain = write(model, tmp_path), weldnn.load(model)
    x, many = np.float32([0, 1, 0, 1] * 70), np.ones(280, np.float32)
    expected = [plain(x), plain(many), plain(x * (np.arange(280) < 2))]
    weldnn.load(path)(x)
    readings.clear(), plannings.clear()
    later = weldnn.load(path)
    results = [later(x)]
    assert (readings, plannings) == ([], [])
    results += later(many), later(x * (np.arange(280) < 2))  # the last partition is planned anew
    assert len(readings) == 1
    for result, wanted in zip(results, expected, strict=True):
        assert all(map(np.array_equal, result, wanted))
        assert result[0].dtype == np.float16


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "int32", "int64", "bool"])
def test_constants_that_are_encoded_as_varints_are_found(readings, tmp_path, dtype):
    table = (RNG.integers(-(2**40), 2**40, (9, 7)) >> RNG.integers(0, 42, (9, 7))).clip(-6e4, 2**40)
    table = (weights(9, 7) if dtype == "float16" else table.astype(np.int64)).astype(dtype)
    model = parse("(int64[3] i) => (float[3,7] y)", "g = Gather(t, i)  y = Cast<to=1>(g)", t=table)
    (tensor,) = model.graph.initializer
    tensor.CopyFrom(onnx.helper.make_tensor("t", tensor.data_type, table.shape, table.ravel()))
    assert not tensor.raw_data
    path = write(model, tmp_path)
    for _ in range(2):
        assert np.array_equal(weldnn.load(path)([8, 0, 3]), table[[8, 0, 3]].astype(np.float32))
    assert len(readings) == 1


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
def test_a_large_table_keeps_its_width(dtype, axis):
    table, scale, picks = (30 * weights(300, 256)).astype(dtype), weights(300), [[5, -1], [0, 77]]
    nodes = f"g = Gather<axis={axis}>(t, i)  y = Cast<to=1>(g)"
    wide, constants = table.astype(np.float32), {"t": table}
    if dtype is np.int8:
        nodes = f"t = DequantizeLinear<axis=0>(q, s)  {nodes}"
        wide, constants = wide * scale[:, None], {"q": table, "s": scale}
    model = weldnn.load(parse("(int64[2,2] i) => (float[?,?,?] y)", nodes, **constants))
    assert np.array_equal(model(picks), np.take(wide, picks, axis))
    (part,) = model._parts({"i": picks})
    assert max(part.program.allocations.values()) == table.nbytes
    with pytest.raises(weldnn.ArgumentError, match="300"):
        model([[5, 300], [0, 0]])


@pytest.mark.parametrize("spoilt", [0, 1e-9, 1e9])
def test_weights_that_float16_holds_are_packed_in_it(readings, tmp_path, target, spoilt):
    w, v = weights(96, 400).astype(np.float16), weights(40, 96, 3, 3).astype(np.float16)
    w[3, :4] = 6e-8, -0.0, 65504, -3e-5
    v = v.astype(np.float32)
    v[-1, -1, -1, -1] = spoilt
    model = parse(
        "(float[n,96] x, float[1,96,5,5] i) => (float[n,400] y, float[1,40,3,3] z)",
        "u = Cast<to=1>(w)  y = MatMul(x, u)  z = Conv(i, v)",
        w=w,
        v=v,
    )
    path, inputs, results = write(model, tmp_path), (weights(13, 96), weights(1, 96, 5, 5)), []
    for is_free in False, True, True:
        with using_target(target._replace(costs=target.costs._replace(widens_beside_fma=is_free))):
            loaded = weldnn.load(path, disable="winograd")
            results.append(loaded(*inputs))
            assert len(readings) == min(len(results), 2)
            if len(results) == 3:
                narrowed = loaded.explain().count("float16 weights")
    assert narrowed == (1 if spoilt else 2) * target.widens_float16
    assert all(np.array_equal(a, b) for r in results for a, b in zip(r, results[0], strict=True))


def test_a_long_chain_of_folded_constants_needs_no_recursion(readings, tmp_path):
    steps = (f"c{i + 1} = Neg(c{i})  x{i + 1} = Max(x{i}, c{i + 1})" for i in range(150))
    model = parse("(float[8] x0) => (float[8] x150)", "  ".join(steps), c0=(c := weights(8)))
    path = write(model, tmp_path)
    for _ in range(2):
        assert np.array_equal(weldnn.load(path)(np.zeros(8, np.float32)), abs(c))
    assert len(readings) == 1


def test_a_loops_body_is_saved(readings, plannings, tmp_path):
    model = parse(
        "(float[2,64] x, int64 n) => (float[2,64] y)",
        """y = Loop(n, "", x) <body = g(int64 i, bool c, float[2,64] s) => (bool d, float[2,64] t) {
            d = Identity(c)  p = MatMul(s, w)  t = Tanh(p) }>""",
        w=weights(64, 64),
    )
    path, x = write(model, tmp_path), weights(2, 64)
    expected = weldnn.load(path)(x, 3)
    plannings.clear()
    assert np.array_equal(weldnn.load(path)(x, 3), expected)
    assert not plannings


def test_a_fallback_warns_at_each_load_and_its_plans_are_saved(readings, plannings, tmp_path):
    model = parse("(float[3,3] x) => (float y)", "a = Relu(x)  d = Det(a)  y = Neg(d)")
    path = write(model, tmp_path)
    for _ in range(2):
        plannings.clear()
        with pytest.warns(UserWarning, match="Det"):
            loaded = weldnn.load(path)
        assert loaded(2 * np.eye(3, dtype=np.float32)) == -8
    assert not plannings


@pytest.mark.parametrize("is_mapped", [False, True])
def test_overwriting_the_file_in_place_changes_nothing(readings, tmp_path, monkeypatch, is_mapped):
    monkeypatch.setattr(snapshot, "LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(snapshot, "_is_on_disk", lambda _: is_mapped)
    path = write(proto := network("n,32,h,w"), tmp_path)
    (planned := weldnn.load(path))(X)
    restored, plain = weldnn.load(path), weldnn.load(proto)
    assert [*tmp_path.iterdir()] == [path]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    for model in planned, restored:
        assert bool(model._plans._saved._journal.files[""]._copy) == (
            is_mapped and sys.platform == "linux"
        )
        for x in X, np.tile(X, (1, 1, 4, 4)):
            assert np.array_equal(model(x), plain(x))
        assert np.array_equal(pickle.loads(pickle.dumps(model))(X), plain(X))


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
    plan = disk_cache.folder() / keys[-1]
    plan.write_bytes(plan.read_bytes()[:-1])
    readings.clear()
    for _ in range(2):
        assert np.array_equal(weldnn.load(path)(X), expected)
    assert len(readings) == 1
