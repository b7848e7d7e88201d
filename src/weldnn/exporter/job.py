"""One export, from its arguments to its three files."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from weldnn.api.model.model import Model
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.system.files import refuse_to_overwrite, write_outputs
from weldnn.core.window import whole_number
from weldnn.exporter.coverage import cover
from weldnn.exporter.header import header, summary
from weldnn.exporter.native.library import library
from weldnn.exporter.planning import Planner
from weldnn.exporter.shapes import Shapes
from weldnn.exporter.targets import choose_target
from weldnn.exporter.weights import pack_weights
from weldnn.graph.options import disabled_set
from weldnn.onnx import load
from weldnn.onnx.read.reader import model_files
from weldnn.runtime.pool import MAX_THREADS, get_num_threads


class Export:
    """Making one checks the arguments, which are those of `weldnn.export`, and reads the model."""

    def __init__(
        self,
        model: Any,
        output: str | PathLike[str],
        isa: str | None,
        target: str | None,
        threads: int | None,
        precision: str | None,
        disable: str | Iterable[str],
    ) -> None:
        self.paths = _output_paths(output)
        """Of the header, the object and the weights."""
        name = model if isinstance(model, str | PathLike) else getattr(model, "name", None)
        if isinstance(name, str | PathLike) and any(path.exists() for path in self.paths):
            inputs = [*model_files(Path(name))]
            for path in self.paths:
                refuse_to_overwrite("the output", path, inputs)
        loaded = _own_model(model, precision, disabled_set(disable))
        if threads is None:
            threads = loaded._threads or get_num_threads()
        threads = whole_number("threads", threads, least=1, most=MAX_THREADS)
        self._planner = Planner(loaded, choose_target(isa, target)._replace(threads=threads))
        self.inputs = loaded.get_inputs()

    def write(self, shapes: Mapping[str, Any]) -> list[str]:
        """Write the files, and return the lines in which the header describes the model."""
        prefix, target = self.paths[0].stem, self._planner.target
        coverage = cover(self._planner, Shapes(self.inputs, shapes))
        assemblies = [plan.assembly for plan in coverage.plans]
        weights = pack_weights(assemblies, self._planner.streams, target)
        lines = summary(coverage, target)
        contents = (
            header(prefix, lines, coverage).encode(),
            library(prefix, coverage, weights, target),
            weights.contents.data,
        )
        self.paths[0].parent.mkdir(parents=True, exist_ok=True)
        write_outputs(dict(zip(self.paths, contents, strict=True)))
        return lines


def _output_paths(output: object) -> list[Path]:
    if not isinstance(output, str | PathLike):
        raise ArgumentTypeError(f"output must be a path, got {type(output).__name__}")
    path, text = Path(output), fspath(output)
    if not (re.fullmatch("[A-Za-z][A-Za-z0-9_]*", path.name) and text.endswith(path.name)):
        raise ArgumentError(
            "the output's name is the prefix of the C functions, so it must be a letter and then "
            f"letters, digits or underscores, as in out/net; got {text!r}"
        )
    return [path.with_suffix(suffix) for suffix in (".h", ".o", ".weights")]


def _own_model(model: Any, precision: str | None, disabled: frozenset[str]) -> Model:
    """A model that shares no plans or random generators with the caller's."""
    if not isinstance(model, Model):
        return load(model, disable=disabled | {"saved_plans"}, precision=precision or "float32")
    if precision or disabled:
        raise ArgumentError("a Model brings its own precision and disabled optimizations")
    return copy(model)
