"""Makes the object file: the plans with their kernels, and the functions of the C interface."""

from collections.abc import Callable
from typing import Any

from weldnn.core.target import Target
from weldnn.exporter.coverage import Coverage
from weldnn.exporter.elf import relocatable_object
from weldnn.exporter.native.opening import close_model, open_model
from weldnn.exporter.native.running import describe_tensor, error_text, run_model
from weldnn.exporter.native.tables import baseline, fill_block
from weldnn.exporter.weights import Weights
from weldnn.jit.backend import compile_object
from weldnn.jit.code import Source
from weldnn.jit.linker import Linker


def library(prefix: str, coverage: Coverage, weights: Weights, target: Target) -> bytes:
    block, functions = Linker(), {}
    contents = fill_block(block, coverage, weights, target)

    def add(name: str, emit: Callable[..., Any], **constants: Any) -> None:
        source = Source(emit, (("contents", contents), *constants.items()))
        start = block.add_object(compile_object(source, baseline(target)))
        functions[f"{prefix}_{name}"] = range(start, len(block.contents))

    add("open", open_model, target=target)
    add("run", run_model)
    add("input", describe_tensor, tensors=range(contents.inputs))
    add("output", describe_tensor, tensors=range(contents.inputs, contents.tensors.rows))
    add("error", error_text, target=target)
    add("close", close_model)
    return relocatable_object(block, functions, is_x86=target.is_x86)
