"""ONNX's Attention, DFT and STFT."""

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, kernels, parse
from tests.support import assert_close, guarded, signed

rng = np.random.default_rng(0)


def model_of(node, feeds, opset=20, **weights):
    types = {"f": "float", "b": "bool"}
    inputs = (f"{types[x.dtype.kind]}{[*x.shape]} {name}" for name, x in feeds.items())
    return parse(f"({', '.join(inputs)}) => (float[] y)", f"y = {node}", opset, 10, **weights)


def test_attention_with_shared_heads_and_masks_runs_in_blocks():
    feeds = {"q": signed(rng, 2, 9, 32), "k": signed(rng, 2, 9, 16), "v": signed(rng, 2, 9, 16)}
    feeds["mask"] = (rng.random((9, 9)) < 0.7) | np.eye(9, dtype=bool)
    node = "Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=2.0>(q, k, v, mask)"
    model = agree(model_of(node, feeds, 23), feeds, tolerance=2e-5)
    assert "attention" in kernels(model, **feeds)
    feeds["mask"][4, :5], feeds["q"][0, 6] = False, np.nan
    y = model(**feeds)
    assert not y[:, 4].any()
    assert np.isnan(y[0, 6]).all()


@pytest.mark.parametrize("shape", [(2, 203), (2, 203, 1), (2, 203, 2)])
def test_stft(shape):
    x, window = guarded(signed(rng, *shape)), np.hanning(20).astype("f")
    is_real = shape[2:] != (2,)
    node = f"STFT<onesided={int(is_real)}>(x, step, window)"
    model = weldnn.load(model_of(node, {"x": x}, 17, step=5, window=window), strict=True)
    signal = x.reshape(2, 203, -1) @ np.array([1, 1j])[: 2 - is_real]
    frames = np.lib.stride_tricks.sliding_window_view(signal, 20, 1)[:, ::5]
    assert_close(model(x) @ [1, 1j], np.fft.fft(frames * window)[..., : 11 if is_real else 20])
    assert any(kernel.startswith("dense") for kernel in kernels(model, x=x))


def test_the_highest_frequency_of_a_steady_signal_has_a_phase():
    feeds = {"x": np.full((1, 40), 0.25, np.float32)}
    model = weldnn.load(model_of('STFT(x, step, "", length)', feeds, 17, step=5, length=20))
    real, imaginary = model(**feeds)[0, :, -1].T
    assert not real.any()
    assert ((imaginary != 0) & (abs(imaginary) < 1e-15)).all()


def test_stft_without_a_last_axis_or_a_window_agrees():
    feeds = {"x": signed(rng, 2, 100)}
    agree(model_of('STFT(x, step, "", length)', feeds, 17, step=7, length=16), feeds)


@pytest.mark.parametrize("length", [7, 12, 25])
@pytest.mark.parametrize(
    ("attributes", "parts", "transform"),
    [
        ("inverse=0", 2, np.fft.fft),
        ("inverse=1", 1, np.fft.ifft),
        ("onesided=1", 1, np.fft.rfft),
        ("inverse=1, onesided=1", 2, np.fft.irfft),
    ],
)
def test_dft_crops_or_pads_along_any_axis(attributes, parts, transform, length):
    x = guarded(signed(rng, 12, 3, parts))
    model = model_of(f"DFT<{attributes}>(x, length, axis)", {"x": x}, length=length, axis=-3)
    y, signal = weldnn.load(model, strict=True)(x), x @ [1, 1j] if parts == 2 else x[..., 0]
    assert_close(y @ np.array([1, 1j])[: y.shape[-1]], transform(signal, length, axis=0))


@pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
def test_a_long_transform_falls_back_or_is_refused_by_name():
    feeds = {"x": signed(rng, 1, 2**13, 1)}
    agree(model := model_of("DFT(x)", feeds), feeds, strict=False)
    with pytest.raises(weldnn.ModelError, match="no kernel for a transform of length 8,192"):
        weldnn.load(model, strict=True)(**feeds)
    feeds = {"x": feeds["x"][..., 0]}
    y = weldnn.load(model_of("STFT(x, step)", feeds, step=1))(**feeds)
    assert_close(y[:, 0] @ [1, 1j], np.fft.rfft(feeds["x"].astype(float)))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("STFT<onesided=0>(x, zero)", "a positive step"),
        ('STFT<onesided=0>(x, two, "", many)', "frames must have 1 to 8 samples"),
        ("STFT<onesided=0>(x, two, window, two)", r"window must have shape \(2,\)"),
        ("STFT(x, two)", "last axis must have size 1, got 2"),
        ("DFT(x, zero)", "length must be positive"),
        ('DFT(x, "", two)', "axis must not be the last"),
        ("Attention<q_num_heads=3, kv_num_heads=1>(x, x, x)", "three that hold 3 heads"),
        ("Attention<q_num_heads=1, kv_num_heads=2>(x, x, x)", "differ in batch, heads or keys"),
        ("Attention<q_num_heads=1, kv_num_heads=1>(x, x, x, wide)", "attn_mask must broadcast"),
    ],
)
def test_bad_nodes_are_named(node, message):
    weights = {"zero": 0, "two": 2, "many": 9, "window": [1.0] * 3, "wide": [1.0] * 9}
    model = parse("(float[?, ?, ?] x) => (float[] y)", f"y = {node}", 23, 10, **weights)
    with pytest.raises(weldnn.ModelError, match=message):
        weldnn.load(model)(signed(rng, 1, 8, 2))
