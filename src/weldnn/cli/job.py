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
        """The replay of a problem string, or None for a model. Unquoted, it is several words."""
        words = [self.subject, *self.inputs]
        replay = None if os.path.isfile(self.subject) else find_replay(" ".join(words))  # noqa: PTH113
        if isinstance(replay, ConvReplay):
            replay.precision = precision_type(self.precision)
        return replay

    def load(self, *, noise: bool = True) -> tuple[Model, dict[str, Array]]:
        """Return the model and its feeds. With `noise`, inputs that were not given get noise."""
        model = load(self.path, strict=self.strict, disable=self.disable, precision=self.precision)
        return model, self.feeds(model.get_inputs(), 0, noise=noise)

    def files(self, declared: Sequence[TensorInfo]) -> Iterator[Path]:
        """Every file that the job reads."""
        from weldnn.onnx.read.reader import model_files

        yield from input_files(declared, self.inputs)
        yield from model_files(self.path)

    def feeds(
        self, declared: Sequence[TensorInfo], number: int, *, noise: bool = True
    ) -> dict[str, Array]:
        """The feeds of request `number`, which seeds the sizes that are given as ranges."""
        words = [with_drawn_sizes(word, number) for word in self.inputs]
        feeds, infos = read_feeds(declared, words, self.pixels), {i.name: i for i in declared}
        missing = [name for name in infos if name not in feeds and not is_optional(infos[name])]
        if missing and not noise:
            raise ArgumentError(f"give a file or a shape for each input; missing are {missing}")
        typed = {n: conform(infos[n], x) if n in infos else x for n, x in feeds.items()}
        return with_noise(declared, typed)  # peers take only the model's own types
