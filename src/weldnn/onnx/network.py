"""An ONNX model as plain Python objects, which outlive its protocol buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.api.model.signature import Metadata, TensorInfo
from weldnn.core.errors import ModelError


class NotOnnxError(ModelError):
    """The input is not an ONNX model, or is truncated."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Operation:
    """One of ONNX's nodes. An optional input or output that is left out has an empty name."""

    name: str
    type: str
    domain: str
    opset: int
    """The version of its domain. A node that came from a function has that function's."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    reads: tuple[str, ...]
    """The inputs that are present, and the outer tensors that its subgraphs read."""
    encoded: bytes
    """The NodeProto, for the fallback and for pickles."""
    branches: tuple[list[Operation], ...] = ()
    """An If's nodes for false and for true. Their tensors are renamed to be unique in the model."""
    used_outputs: int = 0
    """The number of outputs, not counting those at the end that nothing reads."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.type})"


@dataclass
class Network:
    opsets: dict[str, int]
    operations: list[Operation]
    """In an order that can be run."""
    constants: dict[str, Any]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    overridable: list[TensorInfo]
    metadata: Metadata


Dtypes = dict[str, np.dtype[Any]]


def with_branches(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Every operation, each after those of its branches."""
    pending, backwards = list(operations), []
    while pending:
        backwards.append(pending.pop())
        pending += (operation for branch in backwards[-1].branches for operation in branch)
    return reversed(backwards)


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Turn any error in the block into a one-line `ModelError` that names `subject`.

    On a damaged model, the onnx package raises errors of any type, often of many lines.
    """
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception as error:  # noqa: BLE001
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, ModelError):
            cause = cause.__cause__
        text = " ".join(str(cause).partition("==> Context")[0].split())[:400]
        # A traceback would print the cause as it is, with any control characters from the model.
        shown = error if str(error).replace("\n", "").isprintable() else None
        raise ModelError(f"{subject}: {text or type(cause).__name__}") from shown
