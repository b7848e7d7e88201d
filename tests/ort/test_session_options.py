"""Session options that change a model, whichever package they come from and whatever loads it."""

import pickle
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import weldnn
from tests.onnx_models import parse, session

X = {"x": np.float32([10, 20])}
STORED, OTHER = np.float32([1, 2]), np.float32([7, 8])
SIGNATURE = "(float[2] x) => (float[2] y)"
FOLDER_KEY = "session.model_external_initializers_file_folder_path"
DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"
VALUES = []
"""ONNX Runtime's options do not keep their values alive."""


@pytest.fixture(params=[weldnn.ort, onnxruntime], ids=["weldnn", "onnxruntime"])
def ort(request):
    return request.param


@pytest.fixture(params=[weldnn.load, weldnn.ort.InferenceSession], ids=["load", "session"])
def load(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    onnx.save(parse(SIGNATURE, "y = Add(x, w)", w=STORED), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def split(tmp_path):
    """y = x + w + b, with both in external data. b is [100, 200]."""
    model = parse(SIGNATURE, "s = Add(x, w) y = Add(s, b)", w=STORED, b=100 * STORED)
    settings = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(model, tmp_path / "split.onnx", **settings)
    return tmp_path / "split.onnx"


def replacing(ort, **arrays):
    options = ort.SessionOptions()
    for name, array in arrays.items():
        options.add_initializer(name, value := ort.OrtValue.ortvalue_from_numpy(array))
        VALUES.append(value)
    return options


def answer(model, **feeds):
    return model.run(None, X | feeds)[0].tolist()


def test_an_initializer_is_replaced_whatever_plans_are_saved(ort, load, path):
    for _ in range(2):
        assert answer(load(path)) == [11, 22]
        assert answer(load(path, replacing(ort, w=OTHER, of_another_model=STORED))) == [17, 28]
        assert answer(load(path, ort.SessionOptions())) == [11, 22]


def test_the_onnx_backend_obeys_the_options(ort, path):
    prepared = weldnn.onnx.backend.prepare(onnx.load(path), sess_options=replacing(ort, w=OTHER))
    assert prepared.run(X)[0].tolist() == [17, 28]


def test_every_form_of_a_model_is_changed_and_pickles_so(ort, path):
    message, options = onnx.load(path), replacing(ort, w=OTHER)
    with path.open("rb") as file:
        for source in str(path), path.read_bytes(), file, message:
            model = weldnn.load(source, sess_options=options)
            assert answer(model) == answer(pickle.loads(pickle.dumps(model))) == [17, 28]
    assert message == onnx.load(path)


BRANCHES = (
    "c = Constant<value = bool {1}>() y = If(c)<"
    "then_branch = a () => (float[2] r) <float[2] w = {1, 2}> { r = Add(x, w) },"
    "else_branch = b () => (float[2] s) { s = Neg(x) }>"
)


@pytest.mark.parametrize(
    "body",
    [
        "w = Constant<value = float[2] {1, 2}>() y = Add(x, w)",
        "w = Constant<value_floats = [1.0, 2.0]>() y = Add(x, w)",
        "w = Constant<value = float[2] {1, 2}>() n = Neg(w) y = Sub(x, n)",
        BRANCHES,
    ],
)
def test_constants_are_initializers_too(ort, body):
    assert answer(weldnn.load(parse(SIGNATURE, body), replacing(ort, w=OTHER))) == [17, 28]


def test_a_sparse_initializer_and_a_default_are_replaced(ort):
    model = parse("(float[2] x, float[2] d) => (float[2] y)", "y = Sum(x, w, d)", d=STORED)
    parts = map(onnx.numpy_helper.from_array, (STORED[:1], np.int64([1])), "wi")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    loaded = weldnn.load(model, replacing(ort, w=OTHER, d=OTHER))
    assert (answer(loaded), answer(loaded, d=STORED)) == ([24, 36], [18, 30])


def test_an_initializer_of_another_type_is_refused(ort, load, path):
    with pytest.raises(weldnn.ArgumentError, match="'w' is float32, and the options give int32"):
        load(path, replacing(ort, w=np.int32([7, 8])))


def test_external_initializers(ort, load, split):
    assert answer(load(split, ort.SessionOptions())) == [111, 222]
    assert answer(load(split, replacing(ort, b=OTHER))) == [18, 30]
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(OTHER)
    options.add_external_initializers(["w"], [value])
    assert answer(load(split, options)) == [117, 228]
    with pytest.raises(weldnn.ModelError, match=r"weights\.bin"):
        load(split.read_bytes(), options)
    options.add_external_initializers(["b"], [value])
    assert answer(load(split.read_bytes(), options)) == [24, 36]


@pytest.mark.parametrize(("name", "array"), [("absent", OTHER), ("w", OTHER[:1])])
def test_an_external_initializer_must_fit(ort, split, name, array):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
    options.add_external_initializers([name], [value])
    with pytest.raises(weldnn.ModelError, match="absent" if name == "absent" else "shape|dimens"):
        weldnn.load(split, options)


def test_external_data_from_memory(ort, load, split):
    def giving(name, length):
        options = ort.SessionOptions()
        options.add_external_initializers_from_files_in_memory([name], [data], [length])
        return options

    data = np.tile(OTHER, 2).tobytes()
    for source in split, split.read_bytes():
        assert answer(load(source, giving("./weights.bin", 16))) == [24, 36]
    with pytest.raises(weldnn.ModelError, match=r"weights\.bin"):
        load(split, giving("another.bin", 16))
    with pytest.raises(weldnn.ModelError, match=r"lacks 8 bytes|out of bounds"):
        load(split, giving("weights.bin", 12))


def test_external_data_from_another_folder(ort, split, tmp_path):
    (folder := tmp_path / "other").mkdir()
    np.tile(OTHER, 2).tofile(folder / "weights.bin")
    options = ort.SessionOptions()
    options.add_session_config_entry(FOLDER_KEY, str(folder))
    for source in split, split.read_bytes():
        assert answer(weldnn.load(source, options)) == [24, 36]


def test_free_dimensions(ort, load):
    model = parse("(float[n, ?, k, 2] x) => (float[n, ?, k, 2] y)", "y = Neg(x)")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    options.add_free_dimension_override_by_denotation("Data_Channel", 4)
    loaded = load(model.SerializeToString(), options)
    assert loaded.get_inputs()[0].shape == loaded.get_outputs()[0].shape == [3, 4, "k", 2]
    assert answer(loaded, x=np.ones((3, 4, 1, 2), np.float32))[2][3] == [[-1, -1]]
    with pytest.raises(weldnn.ArgumentError, match="must have shape"):
        answer(loaded, x=np.ones((2, 4, 1, 2), np.float32))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_CHANNEL"
    with pytest.raises(weldnn.ArgumentError, match=r"'n' the sizes \[3, 4\]"):
        load(model.SerializeToString(), options)


def test_bad_additions_are_refused():
    options = replacing(weldnn.ort, w=OTHER)
    with pytest.raises(weldnn.ArgumentError, match="'w' has already been added"):
        options.add_initializer("w", VALUES[-1])
    with pytest.raises(weldnn.ArgumentError, match="must be an OrtValue, got ndarray"):
        options.add_initializer("b", OTHER)
    with pytest.raises(weldnn.ArgumentError, match="2 names and 1 values"):
        options.add_external_initializers(["a", "b"], VALUES[-1:])


def test_reading_real_options_leaves_no_trace(path, tmp_path, capfd):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.log_severity_level = 0
    assert answer(weldnn.load(path, options)) == [11, 22]
    assert (options.enable_profiling, options.log_severity_level) == (True, 0)
    assert (list(tmp_path.iterdir()), capfd.readouterr().err) == ([path], "")


def test_real_options_where_a_program_has_replaced_the_session(load, path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", load)
    assert answer(onnxruntime.InferenceSession(path, replacing(onnxruntime, w=OTHER))) == [17, 28]


def test_the_written_model_stands_alone_and_has_the_overrides(ort, load, split, tmp_path):
    (folder := tmp_path / "out").mkdir()
    options = replacing(ort, w=OTHER)
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    assert answer(load(split, options)) == [117, 228]
    (written,) = folder.iterdir()
    onnx.checker.check_model(written, full_check=True)
    assert answer(session(written)) == answer(weldnn.load(written)) == [117, 228]


def test_the_written_model_may_have_external_data(ort, tmp_path):
    model = parse("(float[n] x) => (float[512] y)", "y = Add(x, w)", w=np.ones(512, np.float32))
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.add_session_config_entry(DATA_FILE_KEY, "optimized.bin")
    for _ in range(2):
        weldnn.load(model, options)
        assert (tmp_path / "optimized.bin").stat().st_size == 2048
    assert answer(session(tmp_path / "optimized.onnx"), x=OTHER[:1]) == [8] * 512


def test_the_source_is_never_written_over(ort, split, tmp_path):
    def load_writing(source, target, **arrays):
        options = replacing(ort, **arrays)
        options.optimized_model_filepath = str(target)
        return weldnn.load(source, options)

    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    refused = partial(pytest.raises, weldnn.ArgumentError, match="would overwrite")
    assert answer(load_writing(split, split)) == [111, 222]
    for source in split, split.read_bytes():
        with refused():
            load_writing(source, split, w=OTHER, b=OTHER)
    with refused():
        load_writing(split, tmp_path / "weights.bin")
    with pytest.warns(UserWarning, match="own format"):
        load_writing(split, tmp_path / "model.ort")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
