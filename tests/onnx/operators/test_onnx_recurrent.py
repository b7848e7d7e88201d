"""RNN, GRU and LSTM, beside ONNX Runtime and their own definition."""

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, kernels, parse, session
from tests.support import assert_close, guarded, signed

rng = np.random.default_rng(0)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = 'direction="bidirectional"'


def layer(kind, attributes="", *, hidden=20, given="b n h c", steps=5, batch=3, constant=False):
    """A model, and inputs for it. `given` names the optional ones."""
    directions, columns = 1 + (BOTH in attributes), GATES[kind] * hidden
    tensors = {
        "x": signed(rng, steps, batch, 7),
        "w": signed(rng, directions, columns, 7) / 3,
        "r": signed(rng, directions, columns, hidden) / hidden,
        "b": signed(rng, directions, 2 * columns) / 3,
        "n": np.int32([steps, *rng.integers(0, steps + 1, batch)])[:batch],
        "h": signed(rng, directions, batch, hidden),
        "c": signed(rng, directions, batch, hidden),
        "p": signed(rng, directions, 3 * hidden),
    }
    known = [*tensors][: 8 if kind == "LSTM" else 6]
    names = [name if name in f"x w r {given}" else '""' for name in known]
    used = {name: tensors[name] for name in names if name in tensors}
    feeds = {name: guarded(used.pop(name)) for name in "xnhc" if name in used and not constant}
    inputs = ", ".join(f"int32[?] {n}" if n == "n" else f"float[?, ?, ?] {n}" for n in feeds)
    outputs = ["y", "last", "memory"][: 2 + (kind == "LSTM")]
    settings = ", ".join(filter(None, [f"hidden_size={hidden}", attributes]))
    body = f"{', '.join(outputs)} = {kind}<{settings}>({', '.join(names)})"
    return parse(f"({inputs}) => (float[] {', float[] '.join(outputs)})", body, **used), feeds


def check(kind, attributes="", **options):
    model, feeds = layer(kind, attributes, **options)
    assert kind.lower() in kernels(agree(model, feeds, tolerance=2e-5), **feeds)


def test_each_instruction_set(target):
    check("LSTM", BOTH, hidden=37, batch=1, given="b n h c p")
    check("GRU", BOTH, hidden=70, batch=29)


OWN_ACTIVATIONS = """
    activations=["HardSigmoid", "LeakyRelu", "ScaledTanh", "Sigmoid", "Elu", "Affine"],
    activation_alpha=[0.3, 0.1, 1.5, 0.6, 0.8], activation_beta=[0.4, 0.7, 0.1]"""
FORMS = [
    ("LSTM", 'direction="reverse", clip=0.4, input_forget=1'),
    ("GRU", "linear_before_reset=1, clip=0.7"),
    ("RNN", f'{BOTH}, clip=0.5, activations=["Relu", "Softsign"]'),
    ("LSTM", f"{BOTH}, {OWN_ACTIVATIONS}"),
    ("GRU", 'activations=["Softplus", "ThresholdedRelu"], activation_alpha=[0.2]'),
]


@pytest.mark.parametrize(("kind", "attributes"), FORMS)
def test_attributes(kind, attributes):
    check(kind, attributes)


@pytest.mark.parametrize(("kind", "attributes"), [*FORMS, ("LSTM", "")])
def test_constant_layers_fold_by_the_definition(kind, attributes):
    model, _ = layer(kind, attributes, given="b n h c p", constant=True)
    agree(model, {}, tolerance=2e-5)


def test_optional_inputs_default_to_zeros_and_full_lengths():
    check("LSTM", hidden=16, batch=1, given="")


def test_the_batch_may_come_first():
    model, feeds = layer("LSTM", BOTH)
    y, *states = session(model).run(None, feeds)
    model.graph.node[0].attribute.add(name="layout", i=1, type="INT")
    swapped = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in feeds.items()}
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for pair in zip(weldnn.load(model, strict=True)(**swapped), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (5, 0)])
def test_empty_sequences_give_zeros(steps, batch):
    model, feeds = layer("LSTM", BOTH, steps=steps, batch=batch)
    y, *states = weldnn.load(model, strict=True)(**feeds)
    assert y.shape == (steps, 2, batch, 20)
    np.testing.assert_array_equal(states, np.zeros((2, 2, batch, 20), "f"), strict=True)


def test_bits_do_not_depend_on_threads(set_threads):
    model, feeds = layer("GRU", batch=2)
    results = []
    for threads in (1, 2):
        set_threads(threads)
        results.append(weldnn.load(model)(**feeds)[0])
    np.testing.assert_array_equal(*results)


def test_nan_stays_in_its_own_sequence():
    model, feeds = layer("LSTM", BOTH)
    feeds["x"][2, 0, 0] = np.nan
    is_nan = np.isnan(weldnn.load(model)(**feeds)[0])
    assert is_nan[:, :, 0].all(-1).T.tolist() == [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]
    assert not is_nan[:, :, 1:].any()


@pytest.mark.parametrize("length", [-1, 6, 2**31 - 1])
def test_lengths_are_checked(length):
    model, feeds = layer("LSTM", BOTH)
    feeds["n"][1] = length
    with pytest.raises(weldnn.ArgumentError, match=f"number of time steps, got {length}"):
        weldnn.load(model)(**feeds)


@pytest.mark.parametrize(
    ("attributes", "changed", "message"),
    [
        ("", {"h": np.ones((1, 2, 20))}, r"initial_h must have shape \(1, 3, 20\)"),
        ("", {"n": np.int32([1])}, r"sequence_lens must have shape \(3,\)"),
        ("", {"x": np.ones((5, 3, 8))}, "W must have shape"),
        ('activations=["Tanh"]', {}, "activations must be 2 names"),
        ('activations=["Tanh", "Sine"]', {}, "got 'Sine'"),
        ("clip=-1.0", {}, "clip must be positive"),
    ],
)
def test_bad_layers_are_named(attributes, changed, message):
    model, feeds = layer("GRU", attributes)
    with pytest.raises(weldnn.ModelError, match=message):
        weldnn.load(model)(**feeds | changed)
