"""ONNX Runtime's forms of attention, over lengths, masks and flags, each beside ONNX Runtime."""

import numpy as np
import pytest
from contrib_models import model_of, named

import weldnn
from tests.onnx_models import agree, kernels
from tests.support import signed

rng = np.random.default_rng(0)
BATCH = 2


def test_a_lone_causal_query_sees_all_five_keys():
    feeds = {"q": np.zeros((1, 1, 5), "f"), "k": np.eye(5, dtype="f")[None]}
    body = "y = ms.MultiHeadAttention<num_heads=1, unidirectional=1>(q, k, k)"
    np.testing.assert_allclose(agree(model_of(body, feeds), feeds)(**feeds), 0.2, 1e-6)


MASKS = {
    "none": lambda queries, keys: None,
    "ends": lambda queries, keys: rng.integers(-1, keys + 2, BATCH),
    "ends and offsets": lambda queries, keys: rng.integers(0, keys + 1, 3 * BATCH + 2),
    "keys": lambda queries, keys: rng.integers(-1, 3, (BATCH, keys)),
    "pairs": lambda queries, keys: rng.integers(0, 2, (BATCH, queries, keys)),
}


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_causal_attention_at_any_lengths(mask, has_past):
    """One model meets them all, so the later ones run on plans with open sizes."""
    feeds = []
    for queries, keys, past in (3, 5, 2), (1, 5, 0), (5, 7, 3), (6, 7, 3), (7, 7, 3), (7, 5, 3):
        feed = {"q": signed(rng, BATCH, queries, 8)}
        feed |= {name: signed(rng, BATCH, keys, 8) for name in "kv"}
        feed |= {name: signed(rng, BATCH, 2, past, 4) for name in ("pk", "pv") if has_past}
        if (ones := MASKS[mask](queries, keys + past * has_past)) is not None:
            feed["mask"] = ones.astype(np.int32)
        feeds.append(feed)
    attributes = "num_heads=2, unidirectional=1, mask_filter_value=-3.0"
    inputs = named("q k v bias mask extra pk pv", feeds[0])
    body = f"y, a, b = ms.MultiHeadAttention<{attributes}>({inputs})"
    model = agree(model_of(body, feeds[0], "y,a,b"), *feeds)
    assert "attention" in kernels(model, **feeds[0])


def test_the_standard_operator_with_a_lone_query_or_a_row_masked_by_the_lowest_float():
    feeds = []
    for queries, keys, past in (1, 4, 2), (1, 4, 0), (2, 4, 2), (3, 3, 0):
        feed = {"q": signed(rng, BATCH, 2, queries, 4), "k": signed(rng, BATCH, 2, keys, 4)}
        feed["past"] = signed(rng, BATCH, 2, past, 4)
        feed["mask"] = np.zeros((BATCH, 1, queries, keys + past), np.float32)
        feed["mask"][0, ..., : past + 1] = np.finfo(np.float32).min
        feeds.append(feed)
    body = "y, a, b = Attention<is_causal=1>(q, k, k, mask, past, past)"
    agree(model_of(body, feeds[0], "y,a,b", opset=23), *feeds)


def test_the_scores_are_an_output():
    feeds = {"x": signed(rng, BATCH, 3, 8), "extra": signed(rng, 1, 2, 3, 3)}
    body = 'y, a, b, z = ms.MultiHeadAttention<num_heads=2>(x, x, x, "", "", extra)'
    agree(model_of(body, feeds, "y,z"), feeds)


def test_a_past_counts_without_the_present_outputs():
    """ONNX Runtime drops it then, against its own description of the operator."""
    feeds = {"x": signed(rng, BATCH, 3, 8), "past": signed(rng, BATCH, 2, 2, 4)}
    node = 'ms.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", past, past)'
    expected, *_ = agree(model_of(f"y, a, b = {node}", feeds, "y,a,b"), feeds)(**feeds)
    np.testing.assert_array_equal(weldnn.load(model_of(f"y = {node}", feeds))(**feeds), expected)


@pytest.mark.parametrize(
    ("attributes", "shape", "width"),
    [
        ("interleaved=0", (2, 3, 16), 4),
        ("interleaved=1", (2, 2, 3, 8), 4),
        ("num_heads=2, rotary_embedding_dim=4", (2, 3, 16), 4),
        ("num_heads=2, rotary_embedding_dim=4, interleaved=1", (2, 2, 3, 8), 2),
    ],
)
def test_rotary_embedding(attributes, shape, width):
    feeds = [
        {"x": signed(rng, *shape), "at": at} for at in (np.int64([2]), rng.integers(0, 9, (2, 3)))
    ]
    tables = {name: signed(rng, 9, width) for name in ("cos", "sin")}
    body = f"y = ms.RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    agree(model_of(body, feeds[0], **tables), *feeds)


@pytest.mark.parametrize(
    ("attributes", "inputs", "capacity"),
    [
        ("scale=0.4, softcap=1.5", "q k v", None),
        ("local_window_size=2, do_rotary=1", "q cos sin extra", 8),
        ("do_rotary=1, rotary_interleaved=1", "q k v cos sin at", None),
    ],
)
def test_group_query_attention_through_a_generation(attributes, inputs, capacity):
    """A padded prompt, one more token, and a second prompt, in a cache that grows or is fixed."""
    feeds, inputs = [], [*inputs.split(), "pk", "pv", "last", "total"]
    for tokens, used, last in (3, 0, [1, 2]), (1, 3, [2, 3]), (2, 4, [5]):
        batch, total = len(last), used + tokens
        feed = {"q": signed(rng, batch, tokens, 64 if "k" in inputs else 128)}
        feed |= {name: signed(rng, batch, tokens, 32) for name in "kv"}
        feed |= {name: signed(rng, batch, 2, capacity or used, 16) for name in ("pk", "pv")}
        feed |= {name: signed(rng, 9, 8) for name in ("cos", "sin")}
        feed |= {"last": np.int32(last), "total": np.array(total, np.int32)}
        feed["at"] = rng.integers(0, 5, (batch, tokens))
        feed["extra"] = signed(rng, 1, 4, tokens, total)
        feeds.append({name: feed[name] for name in inputs})
    operands = named("q k v pk pv last total cos sin at extra", inputs)
    node = f"ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>({operands})"
    model = agree(model_of(f"y, a, b = {node}", feeds[0], "y,a,b"), *feeds)
    assert "attention" in kernels(model, **feeds[0])


def test_a_token_past_the_total_length_is_refused():
    feeds = {"x": signed(rng, 1, 1, 8), "past": signed(rng, 1, 1, 2, 8)}
    feeds |= {"last": np.int32([3]), "total": np.array(3, np.int32)}
    node = "ms.GroupQueryAttention<num_heads=1, kv_num_heads=1>(x, x, x, past, past, last, total)"
    with pytest.raises(weldnn.ArgumentError, match=r"node 'y'.* 3"):
        weldnn.load(model_of(f"y = {node}", feeds))(**feeds)
