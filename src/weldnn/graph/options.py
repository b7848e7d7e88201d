"""The switches that turn single optimizations off, and the precisions that may be asked for."""

from collections.abc import Iterable

from weldnn.core.dtype import FLOAT32, DType, bfloat16
from weldnn.core.errors import ArgumentError, check_choice

OPTIMIZATIONS = (
    "winograd",
    "amx",
    "skip_zeros",
    "fold_norm",
    "fuse_pad",
    "fuse_add",
    "fuse_activation",
    "fuse_elementwise",
    "fuse_producers",
    "fuse_attention",
    "concat_in_place",
    "reshape_layers",
    "chains",
    "integers",
    "fuse_training",
    "recompute",
    "saved_plans",
)


PRECISIONS = "float32", "bfloat16"


def precision_type(precision: object) -> DType:
    """The element type that a `precision` argument names."""
    check_choice("precision", precision, PRECISIONS)
    return FLOAT32 if precision == "float32" else bfloat16()


def disabled_set(disable: str | Iterable[str]) -> frozenset[str]:
    """The names in a `disable` argument. Raises ArgumentError for an unknown one."""
    names = frozenset([disable] if isinstance(disable, str) else disable)
    if unknown := names.difference(OPTIMIZATIONS):
        raise ArgumentError(
            f"disable takes names from {', '.join(OPTIMIZATIONS)}; got {min(map(repr, unknown))}"
        )
    return names
