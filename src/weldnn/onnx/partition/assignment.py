"""Assigns operations to partitions at load, so that planning one need not scan the rest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weldnn.onnx.network import Operation, with_branches


@dataclass(frozen=True, eq=False)
class Assignment:
    """The earliest partition of each operation. A partition may still defer some to the next."""

    operations: list[list[Operation]]
    """For each partition."""
    constants: list[dict[str, Any]]
    """Those that each partition's operations read."""
    last_read: dict[str, int]
    """For each tensor, the last partition that reads it."""
    numbered: list[Operation]
    """Every operation, also those in branches, in an order that is the same in any process."""
    numbers: dict[Operation, int]


def assign_partitions(
    operations: Sequence[Operation],
    constants: Mapping[str, Any],
    outputs: Sequence[str],
    fallbacks: Collection[Operation],
) -> Assignment:
    """A fallback joins the partition that makes its inputs, and kernels after it the next."""
    partitions: list[list[Operation]] = [[]]
    # The first partition in which each tensor is available.
    for_fallbacks: dict[str, int] = {}
    for_kernels: dict[str, int] = {}
    for operation in operations:
        falls_back = operation in fallbacks
        ready = for_fallbacks if falls_back else for_kernels
        number = max((ready.get(name, 0) for name in operation.reads), default=0)
        for_fallbacks |= dict.fromkeys(operation.outputs, number)
        for_kernels |= dict.fromkeys(operation.outputs, number + falls_back)
        if number == len(partitions):
            partitions.append([])
        partitions[number].append(operation)
    reads = [[name for op in with_branches(ops) for name in op.reads] for ops in partitions]
    reads[-1] += outputs
    numbered = [*with_branches(operations)]
    return Assignment(
        partitions,
        [{name: constants[name] for name in names if name in constants} for names in reads],
        {name: number for number, names in enumerate(reads) for name in names},
        numbered,
        {operation: number for number, operation in enumerate(numbered)},
    )
