"""Finds, before any input is seen, which operations have kernels and which fall back."""

from collections.abc import Iterable

from weldnn.onnx.network import Dtypes, Operation, with_branches
from weldnn.onnx.operators.registry import ELEMENTS, TRANSLATIONS, Need

NEVER_FOLDED = frozenset(
    {
        *("Bernoulli", "Dropout", "Multinomial"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
        *("Loop", "Scan", "SequenceMap"),  # their bodies may be random, or endless
    }
)
SHAPED_BY_DATA = frozenset(
    {
        *("Compress", "ImageDecoder", "NonZero", "StringNormalizer", "StringSplit", "Unique"),
        *("ConcatFromSequence", "Loop", "SequenceAt"),
    }
)
"""The fallbacks whose results may have other sizes in each run, though their inputs do not."""


def find_unsupported(operations: Iterable[Operation], dtypes: Dtypes) -> dict[Operation, str]:
    """For each operation that no kernel can compute, the reason."""
    reasons = {
        op: _why_unsupported(op, dtypes) for op in with_branches(operations) if not op.branches
    }
    return {operation: reason for operation, reason in reasons.items() if reason}


def _why_unsupported(operation: Operation, dtypes: Dtypes) -> str | None:
    if operation.domain or operation.type not in TRANSLATIONS:
        return "no kernel for this operator"
    for name, need in needs(operation):
        if name in dtypes and not need.takes(dtypes[name]):
            return f"no kernel for {dtypes[name]}"
    return TRANSLATIONS[operation.type].objection(operation)


def needs(operation: Operation) -> list[tuple[str, Need]]:
    """Each input's name, with what the operation's translation needs of it."""
    if operation.branches:
        return [(operation.inputs[0], Need.NUMBERS)]
    return list(zip(operation.inputs, TRANSLATIONS[operation.type].needs(), strict=False))


def find_shape_determining(
    operations: Iterable[Operation], unsupported: dict[Operation, str]
) -> frozenset[str]:
    """The tensors whose values some translation needs, such as the sizes of a Reshape."""
    translated = [op for op in with_branches(operations) if op not in unsupported]
    return frozenset(name for op in translated for name, need in needs(op) if need in ELEMENTS)


def find_fallbacks(
    operations: Iterable[Operation],
    unsupported: dict[Operation, str],
    constants: Iterable[str],
    shape_determining: frozenset[str],
) -> dict[Operation, str]:
    """The operations without a kernel that cannot be folded when planning, with the reasons."""
    known, fallbacks = {"", *constants, *shape_determining}, {}
    for operation in with_branches(operations):
        is_foldable = known.issuperset(operation.reads) and operation.type not in NEVER_FOLDED
        if is_foldable or operation.type in {"Shape", "Size"}:
            known.update(operation.outputs)
        elif operation in unsupported:
            fallbacks[operation] = unsupported[operation]
    return fallbacks
