"""A ResNet as Transformers publishes it, built with the graph builder."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weldnn import GraphBuilder, GraphTensor
from weldnn.core.arrays import Array, Shape

Parameters = Callable[[str, Shape], Array]
"""Gives the parameter of this name, which has this shape."""

RESNET_50: Mapping[str, Any] = {
    "embedding_size": 64,
    "hidden_sizes": [256, 512, 1024, 2048],
    "depths": [3, 4, 6, 3],
    "layer_type": "bottleneck",
    "num_labels": 1000,
}


def resnet(
    g: GraphBuilder, x: GraphTensor, config: Mapping[str, Any], parameter: Parameters
) -> GraphTensor:
    """The logits for a batch of images."""

    def conv_norm(x: GraphTensor, name: str, outputs: int, side: int, stride: int) -> GraphTensor:
        weight = parameter(f"{name}.convolution.weight", (outputs, x.shape[1], side, side))
        fields = "weight", "bias", "running_mean", "running_var"
        norm = [parameter(f"{name}.normalization.{field}", (outputs,)) for field in fields]
        return g.batch_norm(g.conv(x, weight, stride=stride, padding=side // 2, name=name), *norm)

    def block(x: GraphTensor, name: str, outputs: int, stride: int) -> GraphTensor:
        layers = [(outputs, 3, stride), (outputs, 3, 1)]
        if config["layer_type"] == "bottleneck":
            first, second = (stride, 1) if config.get("downsample_in_bottleneck") else (1, stride)
            layers = [(outputs // 4, 1, first), (outputs // 4, 3, second), (outputs, 1, 1)]
        y = x
        for index, layer in enumerate(layers):
            y = conv_norm(g.activation(y, "relu") if index else y, f"{name}.layer.{index}", *layer)
        if stride > 1 or x.shape[1] != outputs:
            x = conv_norm(x, f"{name}.shortcut", outputs, 1, stride)
        return g.activation(x + y, "relu")

    x = conv_norm(x, "resnet.embedder.embedder", config["embedding_size"], 7, 2)
    x = g.max_pool(g.activation(x, "relu"), 3, stride=2, padding=1)
    stages = zip(config["hidden_sizes"], config["depths"], strict=True)
    for stage, (width, depth) in enumerate(stages):
        for index in range(depth):
            shrinks = not index and (stage or config.get("downsample_in_first_stage"))
            name = f"resnet.encoder.stages.{stage}.layers.{index}"
            x = block(x, name, width, 2 if shrinks else 1)
    weight = parameter("classifier.1.weight", (config["num_labels"], x.shape[1]))
    bias = parameter("classifier.1.bias", weight.shape[:1])
    return g.dense(g.global_average_pool(x), weight, bias)


def seeded_parameters() -> Parameters:
    """Random parameters, scaled so that activations neither vanish nor explode."""
    random = np.random.default_rng(0)

    def parameter(name: str, shape: Shape) -> Array:
        values = random.random(shape, np.float32) - 0.5
        if len(shape) > 1:
            return values * math.sqrt(12 / math.prod(shape[1:]))
        return values + 1 if name.endswith(("weight", "running_var")) else values / 4

    return parameter
