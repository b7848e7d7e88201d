"""A whole network, planned once for each shape of input that it meets."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np

from weldnn.api.model.plans import Part, Plans, Visit
from weldnn.api.model.run_options import applying
from weldnn.api.model.saved import SavedPlans
from weldnn.api.model.signature import Metadata, TensorInfo, conform
from weldnn.api.model.source import (
    ModelSource,
    Tensors,
    restored,
)
from weldnn.core.errors import ArgumentError, ArgumentTypeError, printable
from weldnn.core.public import public
from weldnn.core.stored import format1
from weldnn.core.stored.state import State, Stored
from weldnn.graph.options import disabled_set, precision_type
from weldnn.runtime.pool import limiting


@public
class Model(Stored):
    """A network that is ready to run, from any number of threads. `weldnn.load` makes one."""

    def __init__(
        self,
        source: ModelSource,
        disable: str | Iterable[str] = (),
        threads: int | None = None,
        precision: str = "float32",
        saved: SavedPlans | None = None,
    ) -> None:
        if not hasattr(source, "state"):  # a pickle of format 1 calls the constructor
            source = restored(*format1.model_source(source))
        self._source, self._disabled, self._threads = source, disabled_set(disable), threads
        self._accepted = {info.name: info for info in (*source.inputs, *source.overridable)}
        self._optional = {i.name: None for i in source.inputs if i.type.startswith("optional(")}
        """What stands for the inputs that may be left out. None is an empty optional."""
        self._input_names, self._precision = [info.name for info in source.inputs], precision
        self._plans = Plans(source, self._disabled, precision_type(precision), saved)

    def _state(self) -> State:
        """Plans hold addresses, so a copy makes its own."""
        front_end, source = self._source.state()
        settings = {"disable": sorted(self._disabled), "threads": self._threads}
        return {"front_end": front_end, "source": source, "precision": self._precision, **settings}

    def _restore(self, **state: Any) -> None:
        source = restored(state["front_end"], state["source"])
        precision = state.get("precision", "float32")
        Model.__init__(self, source, state["disable"], state.get("threads"), precision)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{info.name}{info.shape}" for info in infos)
            for infos in (self._source.inputs, self._source.outputs)
        )
        return printable(f"<weldnn.Model {inputs} -> {outputs}>")

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        """The output, or a tuple if there are several. Inputs come in order or by name."""
        outputs = self.run(None, self._by_name(inputs, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[Any]:
        """As ONNX Runtime's: the named outputs, or all for None. `run_options` can stop it."""
        if run_options is not None:
            names, tensors = self._checked(output_names, input_feed)
            with applying(run_options, self._source.overridable) as adapted:
                tensors = self._compute(self._conform(tensors | adapted) if adapted else tensors)
            return [tensors[name] for name in names]
        if self._threads is None:
            return self._plans.answer(output_names, input_feed, self._checked)
        with limiting(self._threads):
            return self._plans.answer(output_names, input_feed, self._checked)

    def get_inputs(self) -> list[TensorInfo]:
        """The inputs that every run needs."""
        return deepcopy(list(self._source.inputs))

    def get_outputs(self) -> list[TensorInfo]:
        return deepcopy(list(self._source.outputs))

    def get_overridable_initializers(self) -> list[TensorInfo]:
        """The inputs that have a default."""
        return deepcopy(list(self._source.overridable))

    def get_modelmeta(self) -> Metadata:
        return deepcopy(self._source.metadata)

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def explain(self, /, *inputs: object, **named: object) -> str:
        """A table of the steps for these inputs, or else of the latest run."""
        if not (feeds := self._by_name(inputs, named)):
            with limiting(self._threads) if self._threads else nullcontext():
                if parts := self._plans.parts_of_latest_run():
                    return "\n".join(map(Part.explain, parts))
        lines: list[str] = []
        tensors = self._conform(feeds or self._blank_feeds())
        self._compute(tensors, lambda part: lines.append(part.explain()))
        return "\n".join(lines)

    def _parts(self, feeds: Mapping[str, object]) -> list[Part]:
        """Runs the model. There is one part, unless some operations fall back."""
        parts: list[Part] = []
        self._compute(self._conform(feeds), parts.append)
        return parts

    def _compute(self, tensors: Tensors, visit: Visit | None = None) -> Tensors:
        with limiting(self._threads) if self._threads else nullcontext():
            return self._plans.run(tensors, visit)

    def _checked(self, names: Any, feeds: Any) -> tuple[Sequence[str], Tensors]:
        return self._output_names(names), self._conform(feeds)

    def _by_name(self, inputs: Sequence[object], named: dict[str, object]) -> dict[str, object]:
        names = self._input_names
        if len(inputs) > len(names):
            raise ArgumentError(f"the model takes the inputs {names}, got {len(inputs)} arrays")
        if twice := named and named.keys() & names[: len(inputs)]:
            raise ArgumentError(f"input {min(twice)!r} came both in order and by name")
        return dict(zip(names, inputs, strict=False)) | named

    def _conform(self, feeds: Mapping[str, object]) -> Tensors:
        if not isinstance(feeds, Mapping):
            raise ArgumentTypeError(
                f"input_feed must map names to arrays, got {type(feeds).__name__}"
            )
        for name in feeds:
            if name not in self._accepted:
                names = self._input_names
                raise ArgumentError(f"the model has no input {name!r}; its inputs are {names}")
        if self._optional:
            feeds = {**self._optional, **feeds}
        for info in self._source.inputs:
            if info.name not in feeds:
                raise ArgumentError(f"input {info.name!r} is missing; got {list(feeds)}")
        return {n: conform(info, feeds[n]) for n, info in self._accepted.items() if n in feeds}

    def _output_names(self, asked: Sequence[str] | None) -> Sequence[str]:
        names = [info.name for info in self._source.outputs]
        if asked is None:
            return names
        if isinstance(asked, str) or not isinstance(asked, Iterable):
            raise ArgumentTypeError(f"output_names must be a list of names or None, got {asked!r}")
        asked = list(asked)
        for name in asked:
            if name not in names:
                raise ArgumentError(f"the model has no output {name!r}; its outputs are {names}")
        return asked or names

    def _blank_feeds(self) -> dict[str, object]:
        feeds: dict[str, object] = {}
        for info in self._source.inputs:
            if info.name in self._optional:
                continue
            # An open batch is no reason to refuse.
            declared: list[Any] = [n if isinstance(n, int) else 1 for n in info.shape[:1]]
            shape: Any = *declared, *info.shape[1:]
            if not (
                info.has_rank and info.dtype is not None and all(type(n) is int for n in shape)
            ):
                raise ArgumentError(
                    f"explain needs an example of input {info.name!r}, whose shape {info.shape} "
                    "is open: pass one, or run the model first"
                )
            feeds[info.name] = np.zeros(shape, info.dtype)
        return feeds
