"""An ONNX model as plain Python objects, which outlive its protocol buffer and can be pickled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from weldnn.api.signature import TensorInfo
from weldnn.core.errors import ModelError, WeldnnError


@dataclass(eq=False, slots=True)
class Operation:
    """One of ONNX's nodes. An optional input or output that is left out has an empty name."""

    name: str
    type: str
    domain: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    reads: tuple[str, ...]
    """The inputs that are present, and what the node's subgraphs take from around them."""
    encoded: bytes
    """The NodeProto, for `onnx.reference`."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.type})"

    def error(self, cause: Exception) -> ModelError:
        return ModelError(f"{self}: {one_line(cause)}")


@dataclass
class Network:
    opsets: dict[str, int]
    operations: list[Operation]
    """In an order that can be run."""
    constants: dict[str, Any]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    overridable: list[TensorInfo] = field(default_factory=list)


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:400]
    return text if text and isinstance(error, ValueError) else f"{type(error).__name__}: {text}"


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """The onnx package answers a damaged model with errors of every type."""
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception as error:
        cause = error if isinstance(error, WeldnnError) else error.__cause__ or error
        raise ModelError(f"{subject}: {one_line(cause)}") from error
