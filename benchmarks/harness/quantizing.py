"""ONNX Runtime's quantizer, and photographs to calibrate and to judge with."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.photographs import photograph
from weldnn.cli.images import to_tensor

Images = Sequence[NDArray[np.float32]]

# scikit-image ships these, and credits each in its documentation.
CALIBRATION = "astronaut", "chelsea", "rocket", "brick", "coins", "immunohistochemistry"
HELD_OUT = "coffee", "camera", "hubble_deep_field", "retina", "grass", "clock"
CROPS = 6


def photographs(names: Sequence[str], side: int) -> Images:
    """Seeded crops of each."""
    rng, tensors = np.random.default_rng(0), []
    for name in names:
        image = photograph(name)
        for _ in range(CROPS):
            size = int(min(image.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(whole - size + 1)) for whole in image.size)
            crop = image.crop((left, top, left + size, top + size))
            tensors.append(to_tensor(crop, (side, side), 3, "imagenet").astype(np.float32))
    return tensors


def quantize_with_onnxruntime(model: Path, samples: Images, result: Path) -> None:
    """As its manual advises: batch norms folded first, then QDQ with a scale for each channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": x} for x in samples)

        def get_next(self) -> dict[str, NDArray[np.float32]] | None:
            return next(self.feeds, None)

    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        folded = Path(folder, "folded.onnx")
        quantization.quant_pre_process(model, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            result,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )


def distance(found: Images, expected: Images) -> float:
    """The norm of the differences, over the norm of the expected values."""
    return float(np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected))
