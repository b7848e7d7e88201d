"""What a front end gives to `Model`: the inputs and outputs, and a way to build graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from weldnn.api.model.signature import Metadata, TensorInfo
from weldnn.core.arrays import Array, Shape
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.dtype import DType
from weldnn.core.stored.state import State

if TYPE_CHECKING:
    from weldnn.graph.ir import Graph

Tensors = dict[str, Any]
"""Arrays by name. ONNX has sequences and maps too, which only fallbacks look into."""

Build = Callable[[Mapping[str, Any]], tuple["Graph", "Partition"]]
"""It may depend on the tensors' names, shapes and types, and on shape-determining elements.

A tensor with open sizes comes as an `OpenTensor`.
"""

_MOST_DETERMINING_ELEMENTS = 256


class OpenTensor(NamedTuple):
    """Stands for an array while planning, with symbols for its sizes or for its elements."""

    shape: Shape
    dtype: DType
    elements: Array | None = None
    """Of dtype object."""


@dataclass(frozen=True, eq=False)
class Continuation:
    """The rest of a model, from one partition on."""

    build: Build
    open_axes: Mapping[str, Shape]
    """For each tensor, the axes whose sizes may differ from run to run."""
    sizes: frozenset[str] = frozenset()
    """The tensors that hold sizes, besides the model's shape-determining ones."""
    key: str = ""
    """Those with equal keys are alike, and share their plans, also between processes."""


@dataclass(frozen=True)
class Partition:
    """What surrounds one graph. A model is one partition, unless part of it has no kernels."""

    inputs: Mapping[str, DType]
    outputs: Sequence[str]
    finish: Callable[[Tensors], Tensors] | None = None
    """Runs after the graph, and returns the tensors that are still needed."""
    fallbacks: Sequence[str] = ()
    """A line for each operation that `finish` computes."""
    following: Continuation | None = None
    nbytes: int = 0
    needs_python: str = ""
    """The first node that the graph cannot complete, and why. It is empty if there is none."""


@dataclass(frozen=True)
class ModelSource:
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    build: Build
    state: Callable[[], tuple[str, State]]
    """The arguments from which `restored` makes this source again."""
    overridable: Sequence[TensorInfo] = ()
    """Inputs that have a default."""
    shape_determining: frozenset[str] = frozenset()
    """The small tensors whose elements shape a graph, such as the sizes of a reshape."""
    metadata: Metadata = field(default_factory=Metadata)


_FRONT_ENDS = {"onnx": "weldnn.onnx", "builder": "weldnn.api.builder.builder"}
"""They are named and not imported, since they lie above the model that calls them."""


def restored(front_end: str, state: State) -> ModelSource:
    source: ModelSource = import_whole(_FRONT_ENDS[front_end]).restore_source(**state)
    return source


def determines_shapes(names: frozenset[str], name: str, tensor: object) -> bool:
    return (
        name in names
        and isinstance(tensor, np.ndarray)
        and tensor.size <= _MOST_DETERMINING_ELEMENTS
    )
