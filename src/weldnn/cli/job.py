"""A model or a problem, as the command line names it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from weldnn.api.model.model import Model
from weldnn.api.model.signature import TensorInfo, conform
from weldnn.cli.inputs import input_files, is_optional, read_feeds, with_drawn_sizes, with_noise
from weldnn.cli.problems import Replay, find_replay
from weldnn.cli.problems.conv import ConvReplay
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError
from weldnn.graph.options import precision_type
from weldnn.onnx import load


@dataclass(frozen=True)
class Job:
    subject: str
    inputs: Sequence[str]
    pixels: str | None
    disable: Sequence[str]
    strict: bool
    precision: str = "float32"

    @property
    def path(self) -> Path:
        return Path(self.subject)

    def replay(self) -> Replay | None:
        """A problem string may come unquoted, and so in several words."""
        words = [self.subject, *self.inputs]
        replay = None if os.path.isfile(self.subject) else find_replay(" ".join(words))  # noqa: PTH113
        if isinstance(replay, ConvReplay):
            replay.precision = precision_type(self.precision)
        return replay

    def load(self, *, noise: bool = True) -> tuple[Model, dict[str, Array]]:
        """With `noise`, that fills the inputs which were not given."""
        model = load(self.path, strict=self.strict, disable=self.disable, precision=self.precision)
        return model, self.feeds(model.get_inputs(), 0, noise=noise)

    def files(self, wanted: Sequence[TensorInfo]) -> Iterator[Path]:
        """All that it reads."""
        from weldnn.onnx.read.external import model_files

        yield from input_files(wanted, self.inputs)
        yield from model_files(self.path)

    def feeds(
        self, wanted: Sequence[TensorInfo], number: int, *, noise: bool = True
    ) -> dict[str, Array]:
        """`number` seeds the sizes that are given as ranges."""
        feeds = read_feeds(wanted, [with_drawn_sizes(w, number) for w in self.inputs], self.pixels)
        missing = [info.name for info in wanted if info.name not in feeds and not is_optional(info)]
        if missing and not noise:
            raise ArgumentError(f"give a file or a shape for each input; missing are {missing}")
        specs = {info.name: info for info in wanted}
        typed = {n: conform(specs[n], x) if n in specs else x for n, x in feeds.items()}
        return with_noise(wanted, typed)  # in the model's own types, on which peers insist
