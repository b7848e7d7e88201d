"""Finds the kernels that no case reaches."""

import ast
from collections.abc import Iterator
from pathlib import Path


def unreached(record: dict, source: Path) -> list[str]:
    """The full names of the kernels under the folder `source` that no step of the record has."""
    reached = {step["kernel"] for plan in record["plans"].values() for step in plan["steps"]}
    return sorted({*_kernels(source)} - reached)


def _kernels(source: Path) -> Iterator[str]:
    for file in source.rglob("*.py"):
        module = ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(file.read_bytes())):
            decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
            if any(name.partition("(")[0].rpartition(".")[2] == "kernel" for name in decorators):
                yield f"{module}.{node.name}"
