"""`weldnn demo`."""

import json
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from weldnn import GraphBuilder, ModelError, get_num_threads
from weldnn.cli.engines import NETWORK_TOLERANCE, relative_error
from weldnn.cli.images import open_image, to_tensor
from weldnn.cli.race import median_seconds
from weldnn.cli.report import Report
from weldnn.cli.resnet import RESNET_50, Parameters, resnet, seeded_parameters
from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import printable
from weldnn.jit.host import active_target

PHOTOGRAPH = Path(__file__).parent / "data" / "espresso.jpg"
PUBLISHED = "microsoft/resnet-50"
_FILES = ("config.json", "model.safetensors")
_SIDE, _MARGIN = 224, 16  # the network was evaluated on the middle of a slightly larger image
_TOP = 5
_SECONDS = 0.5


class _Network(NamedTuple):
    source: str
    config: Mapping[str, Any]
    parameters: Parameters
    labels: Mapping[str, str]


def demo(image: Path | None, weights: str | None) -> Report:
    image = image or PHOTOGRAPH
    whole = to_tensor(open_image(image), (_SIDE + 2 * _MARGIN,) * 2, 3, "imagenet")
    x = whole[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].copy()
    network = _find_network(weights)

    g = GraphBuilder()
    output = resnet(g, g.input("image", x.shape), network.config, network.parameters)
    model = g.compile(output)
    logits = model(x)
    seconds = median_seconds(lambda: model(x), _SECONDS)
    error = relative_error(logits, g.evaluate(output, x))

    top = _likeliest(logits[0], network.labels)
    isa, threads = active_target().isa, get_num_threads()
    lines = [
        f"{image.name}, by {network.source}:",
        *(f"{guess['probability']:8.1%}  {printable(str(guess['label']))}" for guess in top),
        f"time:  {seconds * 1e3:.1f} ms with {isa}, threads: {threads}",
        f"error: {error:.1e} of the largest logit, against the float64 reference",
    ]
    data = {"image": str(image), "weights": network.source, "top": top, "ms": seconds * 1e3}
    data |= {"instruction set": isa, "threads": threads, "error": error}
    (part,) = model._parts({"image": x})
    data["kernels"] = [entry.kernel for entry in part.program.plan.entries]
    return Report("\n".join(lines), data, error <= NETWORK_TOLERANCE)


def _find_network(weights: str | None) -> _Network:
    if weights and os.path.isdir(weights):  # noqa: PTH112
        return _read_network(weights, *(Path(weights, name) for name in _FILES))
    try:
        files = [_download(weights or PUBLISHED, name) for name in _FILES]
    except Exception as error:  # noqa: BLE001  (the client passes on whatever its transport raises)
        if weights:
            raise ModelError(f"{weights} is no folder, and the model hub says: {error}") from None
        warnings.warn(
            f"{PUBLISHED} is out of reach on the model hub ({type(error).__name__}), "
            "so the same network runs on seeded weights, without labels",
            stacklevel=1,
        )
        return _Network("ResNet-50 with seeded weights", RESNET_50, seeded_parameters(), {})
    return _read_network(weights or PUBLISHED, *files)


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def _read_network(source: str, config_file: Path, weights_file: Path) -> _Network:
    try:
        config, tensors = json.loads(config_file.read_bytes()), load_file(weights_file)
    except (SafetensorError, TypeError, ValueError) as error:
        raise ModelError(f"{source} is damaged: {error}") from error
    needed = RESNET_50.keys() - {"num_labels"}
    if not (
        isinstance(config, dict) and needed <= config.keys() and "classifier.1.bias" in tensors
    ):
        raise ModelError(f"{source} is not a ResNetForImageClassification of Transformers")
    if config.get("hidden_act", "relu") != "relu":
        raise ModelError(f"{source} must use relu, got {config['hidden_act']!r}")
    widths, depths = config["hidden_sizes"], config["depths"]
    are_stages = (
        isinstance(widths, list) and isinstance(depths, list) and len(widths) == len(depths)
    )
    if not are_stages or any(
        type(n) is not int for n in [config["embedding_size"], *widths, *depths]
    ):
        raise ModelError(
            f"{source} must give whole numbers for embedding_size, and for each stage's "
            "hidden_sizes and depths"
        )

    def parameter(name: str, shape: Shape) -> Array:
        if name not in tensors or tensors[name].shape != shape:
            raise ModelError(f"{source} has no tensor {name} of shape {shape}")
        return tensors[name]

    config["num_labels"] = len(tensors["classifier.1.bias"])
    return _Network(source, config, parameter, config.get("id2label", {}))


def _likeliest(logits: Array, labels: Mapping[str, str]) -> list[dict[str, Any]]:
    odds = np.exp(logits - logits.max(), dtype=np.float64)
    return [
        {
            "class": index,
            "label": labels.get(str(index), f"class {index}"),
            "probability": float(odds[index] / odds.sum()),
        }
        for index in np.argsort(-logits)[:_TOP].tolist()
    ]
