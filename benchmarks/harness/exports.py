"""ONNX files of the networks, with float64 PyTorch's answers, made once and kept in a cache."""

import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from benchmarks.harness.photographs import photograph_batch
from benchmarks.networks import NETWORKS, build

FOLDER = platformdirs.user_cache_path("weldnn-benchmarks")
DISTINCT_IMAGES = 3  # a batch repeats these, since float64 is slow


@dataclass(frozen=True)
class Export:
    """A model whose input is named x, an input for it, and the right output."""

    path: Path
    x: NDArray[np.float32]
    expected: NDArray[np.float64]


def export(
    name: str,
    batch: int = 1,
    size: tuple[int, int] | None = None,
    *,
    any_size: bool = False,
    noise: bool = False,
) -> Export:
    """With `any_size`, the file leaves batch, height and width symbolic.

    Published weights get photographs unless `noise` is asked for, and seeded ones always get noise.
    """
    height, width = size or NETWORKS[name].size
    path = FOLDER / f"{name}-{batch}x3x{height}x{width}{'-any' * any_size}.onnx"
    answers, distinct = path.with_suffix(".npz"), min(batch, DISTINCT_IMAGES)
    if not (path.exists() and answers.exists() and np.load(answers)["source"] == _source_digest()):
        images = np.random.default_rng(0).standard_normal((distinct, 3, height, width), np.float32)
        if NETWORKS[name].published:
            images = np.concatenate([images, photograph_batch(distinct, (height, width))])
        expected = _write_model(name, path, images, batch, any_size)
        np.savez(answers, x=images, expected=expected, source=_source_digest())
    with np.load(answers) as saved:
        first = 0 if noise else len(saved["x"]) - distinct
        chosen = first + np.arange(batch) % distinct
        return Export(path, saved["x"][chosen], saved["expected"][chosen])


def _write_model(
    name: str, path: Path, images: NDArray[np.float32], batch: int, any_size: bool
) -> NDArray[np.float64]:
    import torch

    network = build(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            network,
            (torch.zeros(batch, *images.shape[1:]),),
            path,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}} if any_size else None,
            dynamo=False,
            do_constant_folding=False,  # folding the batch norms is each engine's own job
        )
        return np.concatenate([network.double()(x[None]) for x in torch.tensor(images).double()])


def _source_digest() -> str:
    sources = sorted((Path(__file__).parents[1] / "networks").glob("*.py"))
    sources.append(Path(__file__).with_name("photographs.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
