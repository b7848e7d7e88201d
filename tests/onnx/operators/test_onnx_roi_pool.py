"""MaxRoiPool, beside ONNX Runtime."""

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, parse
from tests.support import signed

rng = np.random.default_rng(0)
NODE = "y = MaxRoiPool<pooled_shape=[3, 7], spatial_scale=0.5>(x, rois)"
MODEL = parse("(float[n, c, h, w] x, float[r, 5] rois) => (float[] y)", NODE)


def boxes(count):
    """Many have corners at ties, are upside down, or leave the image."""
    corners = rng.integers(-12, 70, (count, 4)) / 2
    return np.column_stack([rng.integers(0, 2, count), corners]).astype(np.float32)


def test_boxes_of_any_shape(target):
    sizes = [((2, 19, 9, 14), 200), ((2, 1, 1, 3), 5), ((2, 32, 15, 15), 0)]
    agree(MODEL, *({"x": signed(rng, *x), "rois": boxes(n)} for x, n in sizes), tolerance=0)


def test_constants_fold_to_the_same():
    constants = {"x": signed(rng, 2, 3, 9, 14), "rois": boxes(50)}
    agree(parse("() => (float[] y)", NODE, **constants), {}, tolerance=0)


def test_wild_boxes_stay_in_the_image_and_nan_is_kept():
    model, x = weldnn.load(MODEL, strict=True), np.ones((1, 2, 4, 4), np.float32)
    x[0, 1] = np.nan
    wild = rng.choice([np.nan, np.inf, -np.inf, 3e38, -1e10, 2], (300, 4))
    assert set(model(x, np.pad(wild, [(0, 0), (1, 0)]))[:, 0].flat) <= {0, 1}
    assert np.isnan(model(x, np.float32([[0, 0, 0, 6, 6]]))[0, 1]).all()
    with pytest.raises(weldnn.ArgumentError, match="must name an image of the batch, got 1"):
        model(x, np.float32([[1, 0, 0, 6, 6]]))
