"""What every suite needs: the options, the race, and the check of its results."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import click
from numpy.typing import ArrayLike

from benchmarks.harness.ncnn_peer import NCNN
from weldnn.cli.engines import (
    LAYER_TOLERANCE,
    LOADERS,
    NETWORK_TOLERANCE,
    TUNED_MALLOC,
    relative_error,
)
from weldnn.cli.race import Entrant, Finish, race

__all__ = [
    "LAYER_TOLERANCE",
    "NETWORK_TOLERANCE",
    "TUNED_MALLOC",
    "Entrant",
    "Finish",
    "Options",
    "checked_error",
    "compare",
]

HELD_TO_AVX2 = {"WELDNN_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


@dataclass(frozen=True)
class Options:
    """The command line's options. Where `networks` or `batch` is empty, the suite chooses."""

    networks: tuple[str, ...] = ()
    engines: tuple[str, ...] = (*LOADERS, NCNN)
    threads: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    batch: int | None = None
    avx2: bool = False
    rounds: int = 15
    turn: float = 0.12

    @property
    def environment(self) -> dict[str, str]:
        """The variables that put these options into effect in an engine's process."""
        threads = dict.fromkeys(["WELDNN_NUM_THREADS", "OMP_NUM_THREADS"], str(self.threads))
        return threads | (HELD_TO_AVX2 if self.avx2 else {})

    @property
    def onnx_engines(self) -> list[str]:
        """Those that read ONNX. ONNX Runtime cannot be held to AVX2, so it sits out such races."""
        absent = {NCNN, "onnxruntime"} if self.avx2 else {NCNN}
        return [engine for engine in self.engines if engine not in absent]

    def applied_to(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        """The entrants with these options' environment. Their own variables take precedence."""
        return [Entrant(e.name, e.prepare, {**self.environment, **e.environment}) for e in entrants]

    def race(self, entrants: Sequence[Entrant]) -> dict[str, Finish]:
        return race(self.applied_to(entrants), self.rounds, self.turn)


def checked_error(
    name: str, found: ArrayLike, expected: ArrayLike, tolerance: float = NETWORK_TOLERANCE
) -> float:
    """The error against the largest expected value. A wrong result ends the run."""
    error = relative_error(found, expected)
    if error > tolerance:
        raise click.ClickException(f"{name} is off by {error:.1e}; the limit is {tolerance:.0e}")
    return error


def compare(finishes: Mapping[str, Finish]) -> dict[str, float]:
    """Cells for each entrant's time, and for weldnn's speed as a multiple of the fastest other."""
    cells = {f"{name} ms": finish.seconds * 1e3 for name, finish in finishes.items()}
    peers = [finish.seconds for name, finish in finishes.items() if name != "weldnn"]
    if peers and "weldnn" in finishes:
        cells["speed"] = min(peers) / finishes["weldnn"].seconds
    return cells
