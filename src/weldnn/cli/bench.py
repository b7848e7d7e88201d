"""`weldnn bench`."""

import re
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from weldnn.cli.engines import (
    BFLOAT16_TOLERANCE,
    FLOAT16_TOLERANCE,
    LOADERS,
    PEERS,
    TUNED_MALLOC,
    model_entrant,
    relative_error,
)
from weldnn.cli.inputs import has_ranges
from weldnn.cli.job import Job
from weldnn.cli.problems import Replay
from weldnn.cli.problems.conv import ConvReplay
from weldnn.cli.race import Call, Entrant, Finish, StartError, race
from weldnn.cli.report import Report
from weldnn.cli.stream import Stream, race_stream
from weldnn.cli.table import format_table
from weldnn.core.errors import ArgumentError, WeldnnError
from weldnn.onnx.network import with_branches
from weldnn.runtime.pool import get_num_threads

_Racer = TypeVar("_Racer")

_AGREEMENT = 1e-3  # both engines round, so this only tells a different function apart
_NARROW_AGREEMENTS = {
    "float16": 2 * FLOAT16_TOLERANCE,
    "bfloat16": 2 * BFLOAT16_TOLERANCE,
    "codes": 2 * BFLOAT16_TOLERANCE,  # they have as many bits
}
_QUANTIZING = re.compile("Quantize|QLinear")


def bench(job: Job, peers: str | None, rounds: int, turn: float) -> Report:
    threads, replay = get_num_threads(), job.replay()
    with tempfile.TemporaryDirectory() as folder:
        if replay:
            entrants = _problem_entrants(replay, job, peers, threads, Path(folder, "problem.onnx"))
            finishes = _race(entrants, rounds, turn)
        elif any(map(has_ranges, job.inputs)):
            finishes = _race_stream(job, _choose(peers, PEERS), threads, rounds)
        else:
            entrant = partial(
                model_entrant,
                path=job.path,
                feeds=job.load()[1],
                threads=threads,
                precision=job.precision,
            )
            entrants = [
                entrant("weldnn", disable=job.disable),
                *map(entrant, _choose(peers, PEERS)),
            ]
            finishes = _race(entrants, rounds, turn)
    own, rows = finishes["weldnn"], []
    for name, finish in finishes.items():
        row: dict[str, Any] = {"engine": name, "ms": finish.seconds * 1e3}
        if replay and replay.flops:
            row["GFLOP/s"] = replay.flops / finish.seconds / 1e9
        if finish is not own:
            theirs = finish.output
            if replay and name in PEERS:
                theirs = [np.moveaxis(y, -1, 1) for y in theirs]
            row["weldnn's speed"] = finish.seconds / own.seconds
            row["difference"] = _difference(own.output, theirs)
        rows.append(row)
    subject = str(replay or job.subject)
    lines = [f"{subject}, threads: {threads}", format_table(rows)]
    difference = max(row.get("difference", 0) for row in rows)
    passed = difference <= _AGREEMENT or difference <= _agreement(job, replay)
    if not passed:
        lines.append("The results differ. `weldnn check` compares weldnn's with the reference.")
    return Report(
        "\n".join(lines), {"subject": subject, "threads": threads, "engines": rows}, passed
    )


def _agreement(job: Job, replay: Replay | None) -> float:
    """Engines round to a model's narrow types at different points, and break ties differently."""
    from weldnn.onnx.read.dtypes import infer_dtypes
    from weldnn.onnx.read.reader import read_network

    types = {job.precision}
    if not replay:
        network = read_network(job.path)
        types |= {dtype.name for dtype in infer_dtypes(network).values()}
        operations = with_branches(network.operations)
        types |= {"codes" for operation in operations if _QUANTIZING.search(operation.type)}
    return max(_NARROW_AGREEMENTS.get(name, _AGREEMENT) for name in types)


def _choose(peers: str | None, able: Sequence[str]) -> list[str]:
    installed = [peer for peer in able if find_spec("torch" if peer == "pytorch" else peer)]
    if peers is None:
        return installed
    chosen = [peer for peer in dict.fromkeys(peers.replace(",", " ").split()) if peer != "none"]
    if set(chosen) - set(installed):
        raise ArgumentError(
            f"--peers must be among those that are installed and run this, {installed}; got {peers}"
        )
    return chosen


def _problem_entrants(
    replay: Replay, job: Job, peers: str | None, threads: int, path: Path
) -> list[Entrant]:
    own = partial(replay.prepare, frozenset(job.disable))
    entrants = [Entrant("weldnn", own, {"WELDNN_NUM_THREADS": str(threads)})]
    is_forward = isinstance(replay, ConvReplay) and replay.kind == "conv"
    for peer in _choose(peers, [*PEERS, "pytorch"] if is_forward else ["pytorch"]):
        if peer == "pytorch":
            entrants.append(Entrant(peer, partial(_pytorch, replay, threads), TUNED_MALLOC))
        else:
            from weldnn.cli.problems.onnx_file import write_model

            assert isinstance(replay, ConvReplay)
            write_model(replay, path)
            feeds = {name: np.moveaxis(image, 1, -1) for name, image in replay.images().items()}
            entrants.append(model_entrant(peer, path, feeds, threads, precision=job.precision))
    return entrants


def _pytorch(replay: Replay, threads: int) -> Call:
    from weldnn.cli.problems.pytorch import prepare

    return prepare(replay, threads)


def _race(entrants: Sequence[Entrant], rounds: int, turn: float) -> dict[str, Finish]:
    quiet = {
        e.name: replace(e, environment={**e.environment, "PYTHONWARNINGS": "ignore"})
        for e in entrants
    }
    return _with_those_that_start(quiet, lambda left: race([*left.values()], rounds, turn))


def _with_those_that_start(
    racers: Mapping[str, _Racer], run: Callable[[Mapping[str, _Racer]], dict[str, Finish]]
) -> dict[str, Finish]:
    while True:
        try:
            return run(racers)
        except StartError as error:
            if error.entrant == "weldnn":
                raise WeldnnError(error.__cause__) from error
            warnings.warn(str(error), stacklevel=1)
            racers = {name: racer for name, racer in racers.items() if name != error.entrant}


def _race_stream(job: Job, peers: Sequence[str], threads: int, rounds: int) -> dict[str, Finish]:
    loaders = {"weldnn": partial(LOADERS["weldnn"], job.path, threads, job.disable, job.precision)}
    loaders |= {peer: partial(LOADERS[peer], job.path, threads, job.precision) for peer in peers}
    stream = Stream(partial(job.feeds, job.load()[0].get_inputs()))
    quiet = {"PYTHONWARNINGS": "ignore"}
    return _with_those_that_start(loaders, lambda left: race_stream(left, stream, rounds, quiet)[0])


def _difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """Sequences, maps and text are not compared."""
    pairs = zip(ours, theirs, strict=True)
    numeric = [
        (a, b) for a, b in pairs if isinstance(a, np.ndarray) and np.can_cast(a.dtype, float)
    ]
    return max((relative_error(b, a) for a, b in numeric), default=0.0)
