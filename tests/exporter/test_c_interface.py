"""The functions of an exported object give Python's bits, or a status."""

import ctypes
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import weldnn
from tests.exporter.linked import (
    BAD_ARGUMENT,
    BAD_DATA,
    BAD_SIZES,
    Failure,
    Tensor,
    assert_same_bits,
    compile_c,
    exported,
    needs_compiler,
    pointers,
)
from tests.exporter.models import classifier, noise
from tests.onnx_models import kernels, parse
from weldnn.core.system import system

pytestmark = needs_compiler


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The classifier with its batch and sides left open."""
    return exported(classifier("N,3,H,W"), tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def model():
    return weldnn.load(classifier("N,3,H,W"))


def failure(function, *arguments, **options):
    with pytest.raises(Failure) as raised:
        function(*arguments, **options)
    return raised.value.args


def test_each_class_of_sizes_gets_pythons_plan(images, model):
    images.open()
    for n, h, w in (1, 16, 16), (3, 111, 111), (1, 112, 40), (2, 40, 112), (2, 113, 130):
        x = noise(n, 3, h, w)
        assert_same_bits(images.run(x, sizes=(n, h, w)), [model(x)])
    assert any("winograd" in kernel.lower() for kernel in kernels(model, x=x))
    assert '"x": float32 [sizes[0], 3, sizes[1], sizes[2]]' in images.header
    assert '"y": float32 [sizes[0], 10]' in images.header
    assert 'sizes[1] "H": from 16 to 4095' in images.header


@pytest.mark.parametrize("threads", [1, 2])
def test_many_threads_share_a_model(images, model, threads):
    requests = [noise(1 + n % 2, 3, 20 + n, 50) for n in range(6)]
    run = lambda x: images.run(x, sizes=np.delete(x.shape, 1).tolist())[0]  # noqa: E731
    images.open(threads)
    with ThreadPoolExecutor(6) as callers:
        assert_same_bits([*callers.map(run, requests * 20)], [*map(model, requests)] * 20)


@pytest.mark.parametrize("threads", [0, 1, 2, 10**6])
def test_it_starts_the_threads_that_python_would(images, threads):
    images.close()
    before = {*Path("/proc/self/task").iterdir()}
    images.open(threads)
    started = {*Path("/proc/self/task").iterdir()} - before
    assert 1 + len(started) == min(threads or system.usable_cores(), system.allowed_cpus())


@pytest.mark.parametrize("size", [0, -1, 15, 4096, 2**63 - 1, -(2**63)])
def test_a_size_outside_its_range_is_a_status(images, model, size):
    x = noise(1, 3, 32, 32)
    images.open().run(x, sizes=(1, 32, 32))
    for _ in range(2):
        assert images.status([x], [np.empty(10, np.float32)], (1, 32, size)) == BAD_SIZES
    assert_same_bits(images.run(x, sizes=(1, 32, 32)), [model(x)])


def test_bad_arguments_are_a_status(images):
    c, handle, sizes = images.c, images.open().model, (ctypes.c_int64 * 3)(1, 16, 16)
    x, y, tensor = noise(1, 3, 16, 16), np.empty(10, np.float32), ctypes.byref(Tensor())
    good = [handle, sizes, pointers([x]), pointers([y])]
    for position in range(4):
        assert c.net_run(*good[:position], None, *good[position + 1 :]) == BAD_ARGUMENT
    for inputs, outputs in ([None], [y]), ([x], [None]), ([x], [x.ravel()[-1:]]):
        assert images.status(inputs, outputs, sizes) == BAD_ARGUMENT
    for describe in c.net_input, c.net_output:
        for arguments in (-1, tensor), (1, tensor), (0, None):
            assert describe(handle, sizes, *arguments) == BAD_ARGUMENT
        assert describe(None, sizes, 0, tensor) == BAD_ARGUMENT
    assert c.net_run(*good) == 0
    c.net_close(None)
    assert (c.net_open(None, 0), ctypes.get_errno()) == (None, errno.EINVAL)
    assert failure(images.open, -1)[0] == errno.EINVAL
    assert c.net_error(-99) == b"no such status"


def test_a_wrong_or_damaged_file_is_an_error(images, tmp_path):
    weights, bad = (images.folder / "net.weights").read_bytes(), tmp_path / "bad"
    damaged = [b"", weights[:-1], weights + b"\0", bytes(len(weights)), weights[::-1]]
    for at in np.linspace(0, len(weights) - 1, 40).astype(int):
        damaged.append(flipped := bytearray(weights))
        flipped[at] ^= 1 << at % 8
    expected = errno.EBADMSG, "the weights file is damaged, or comes from another export"
    for contents in damaged:
        bad.write_bytes(contents)
        assert failure(images.open, weights=bad) == expected
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe":
        assert failure(images.open, weights=path) == expected
    assert failure(images.open, weights="missing") == (errno.ENOENT, os.strerror(errno.ENOENT))


def test_a_retrained_models_file_is_refused_and_an_open_model_outlives_an_export(tmp_path):
    library, x = exported(classifier(), tmp_path).open(), noise(1, 3, 64, 64)
    size, before = (tmp_path / "net.weights").stat().st_size, library.run(x)
    weldnn.export(classifier(seed=1), tmp_path / "net")
    assert_same_bits(library.run(x), before)
    assert (tmp_path / "net.weights").stat().st_size == size
    assert failure(library.open)[0] == errno.EBADMSG


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_other_precisions_give_pythons_bits(precision, tmp_path):
    x, proto, options = noise(1, 3, 64, 64), classifier(), {"precision": precision}
    if precision == "int8":
        proto, options = weldnn.quantize(proto, [x], tolerance=1, progress=False), {}
    model = weldnn.load(proto, **options)
    if precision == "int8":
        assert "quantize" in model.explain(x)  # without VNNI, its codes are int16
    elif precision not in model.explain(x):
        pytest.skip("bfloat16 is no quicker on this processor")
    assert_same_bits(exported(proto, tmp_path, **options).open().run(x), [model(x)])


def test_bad_indices_and_sizes_that_the_model_rules_out(tmp_path):
    body = """
        [words] a = Gather(table, i)
        [kinds] b = Gather(other, j)
        c = Add(a, b)
        y = Reshape(c, pairs)
    """
    signature = "(int64[N] i, int64[N] j) => (float[M,8] y)"
    proto = parse(signature, body, table=noise(5, 4), other=noise(2, 4), pairs=[-1, 8])
    library = exported(proto, tmp_path, {"i": [range(1, 200, 3)]}).open()
    i = np.arange(4)
    assert_same_bits(library.run(i, i % 2, sizes=[4]), [weldnn.load(proto)(i, i % 2)])
    first = failure(library.run, i + 2, i % 2, sizes=[4])
    assert first == (BAD_DATA, "node 'words' (gather): an index is out of range")
    assert "'kinds'" in failure(library.run, i, i, sizes=[4])[1]
    library.run(i, i % 2, sizes=[4])
    for size in 7, 6:  # an odd one, and one between the steps
        assert failure(library.tensors, "output", [size])[0] == BAD_SIZES
    assert '"N": from 1 to 199, in steps of 3; seen to work from 4 to 196' in library.header
    assert "rules out some sizes" in library.header


def test_sizes_that_the_caller_names_are_one_size(tmp_path):
    signature = "(float[?,?] a, float[?,?] b, float[?,?] c) => (float[?,?] y)"
    proto = parse(signature, "t = Add(a, b)\n y = Mul(t, c)")
    with pytest.raises(weldnn.ArgumentError, match="give one name to those that are equal"):
        weldnn.export(proto, tmp_path / "net")
    shapes = {"a": ("N", "L"), "b": ("N", ("L", range(1, 100))), "c": (1, "L")}
    library = exported(proto, tmp_path, shapes).open()
    for n, length in (1, 1), (3, 1), (5, 99):
        inputs = noise(n, length), noise(n, length, seed=1), noise(1, length)
        assert_same_bits(library.run(*inputs, sizes=(n, length)), [weldnn.load(proto)(*inputs)])
    assert 'sizes[1] "L": from 1 to 99\n' in library.header


def test_outputs_that_no_kernel_computes_and_inputs_that_none_reads(tmp_path):
    inputs = "(float[N,2] x, bool[3] unused, float16[2] h)"
    outputs = "(float[N,2] x, int64[2] s, float[2] k, float[N,2] a, float[N,2] b, float16[2] g)"
    body = "s = Shape(x)\n a = Relu(x)\n b = Identity(a)\n g = Neg(h)"
    proto = parse(f"{inputs} => {outputs}", body, k=[1.0, 2.0])
    library = exported(proto, tmp_path, {"x": (range(4), None)}).open()
    for n in range(4):
        x, flags, h = noise(n, 2), np.ones(3, bool), np.float32([0.5, 3])
        *expected, g = weldnn.load(proto)(x, flags, h)
        assert_same_bits(library.run(x, flags, h, sizes=[n]), [*expected, np.float32(g)])


def test_random_generators_advance_and_only_seeded_ones_repeat(tmp_path):
    body = "a = RandomUniform<shape=[8], seed=3.0>()\n b = RandomUniform<shape=[8]>()"
    proto = parse("() => (float[8] a, float[8] b)", body)
    library, model = exported(proto, tmp_path).open(), weldnn.load(proto)
    runs = [library.run(), library.run(), library.open().run()]
    assert_same_bits([a for a, _ in runs], [first := model()[0], model()[0], first])
    assert len({b.tobytes() for _, b in runs}) == 3


def test_names_from_the_model_stay_text(tmp_path):
    name = 'a */ "\n#error\r\\ ??/\x7f\u202e$net {0} %s é\\'
    node = onnx.helper.make_node("Gather", ["table", name], [name * 2], name=name)
    proto = parse("(int64[N] i) => (float[N] y)", "y = Gather(table, i)", table=[1.0])
    proto.graph.node[0].CopyFrom(node)
    proto.graph.input[0].name, proto.graph.output[0].name = name, name * 2
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    library = exported(proto, tmp_path).open()
    compile_c(tmp_path, "-std=c99", "-fsyntax-only", "net.h")
    assert library.header.replace("\n", "").isprintable()
    assert library.tensors("output", [1])[0].name.decode() == name * 2
    assert repr(name) in failure(library.run, np.int64([1]), sizes=[1])[1]
