"""`weldnn bench`."""

import math
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli.engines import (
    BFLOAT16_TOLERANCE,
    FLOAT16_TOLERANCE,
    PEERS,
    TUNED_MALLOC,
    Feeds,
    installed_peers,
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

_TOLERANCE = 1e-3  # loose, as both engines round: it only catches a different function
_TOLERANCES_BY_TYPE = {
    "float16": 2 * FLOAT16_TOLERANCE,
    "bfloat16": 2 * BFLOAT16_TOLERANCE,
    "codes": 2 * BFLOAT16_TOLERANCE,  # bytes have as many significant bits as bfloat16
}
_QUANTIZING = re.compile("Quantize|QLinear")


def bench(job: Job, peers: str | None, rounds: int, turn: float) -> Report:
    threads, replay = get_num_threads(), job.replay()
    timed = partial(_race, lambda entrants: race(entrants, rounds, turn))
    if replay:
        with tempfile.TemporaryDirectory() as folder:
            finishes = timed(_problem_entrants(replay, job, peers, Path(folder, "problem.onnx")))
    elif any(map(has_ranges, job.inputs)):
        stream = Stream(partial(job.feeds, job.load()[0].get_inputs()))
        streamed = partial(_race, lambda entrants: race_stream(entrants, stream, rounds)[0])
        finishes = streamed(_model_entrants(job, peers, None))
    else:
        finishes = timed(_model_entrants(job, peers, job.load()[1]))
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
    passed = difference <= _TOLERANCE or difference <= _tolerance(job, replay)
    if not passed:
        lines.append("The results differ. `weldnn check` compares weldnn's with the reference.")
    return Report(
        "\n".join(lines), {"subject": subject, "threads": threads, "engines": rows}, passed
    )


def _tolerance(job: Job, replay: Replay | None) -> float:
    """The difference to allow. Engines round to a model's narrow types at different points."""
    from weldnn.onnx.read.dtypes import infer_dtypes
    from weldnn.onnx.read.reader import read_network

    types = {job.precision}
    if not replay:
        network = read_network(job.path)
        types |= {dtype.name for dtype in infer_dtypes(network).values()}
        operations = with_branches(network.operations)
        types |= {"codes" for operation in operations if _QUANTIZING.search(operation.type)}
    return max(_TOLERANCES_BY_TYPE.get(name, _TOLERANCE) for name in types)


def _choose(peers: str | None, candidates: Sequence[str]) -> list[str]:
    """The peers that `--peers` names, or by default all the candidates that are installed."""
    installed = installed_peers(candidates)
    if peers is None:
        return installed
    chosen = [peer for peer in dict.fromkeys(peers.replace(",", " ").split()) if peer != "none"]
    if set(chosen) - set(installed):
        raise ArgumentError(
            f"--peers must be among those that are installed and run this, {installed}; got {peers}"
        )
    return chosen


def _model_entrants(job: Job, peers: str | None, feeds: Feeds | None) -> list[Entrant]:
    entrant = partial(model_entrant, threads=get_num_threads(), precision=job.precision)
    own = entrant("weldnn", job.path, feeds, disable=job.disable)
    return [own, *(entrant(peer, job.path, feeds) for peer in _choose(peers, PEERS))]


def _problem_entrants(replay: Replay, job: Job, peers: str | None, path: Path) -> list[Entrant]:
    """Peers that read only ONNX get the problem as a model, which is written to `path`."""
    own, threads = partial(replay.prepare, frozenset(job.disable)), get_num_threads()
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


def _race(
    run: Callable[[list[Entrant]], dict[str, Finish]], entrants: list[Entrant]
) -> dict[str, Finish]:
    """Run a race without the engines' warnings. A peer that cannot start is left out."""
    quiet = {"PYTHONWARNINGS": "ignore"}
    try:
        return run([replace(e, environment={**e.environment, **quiet}) for e in entrants])
    except StartError as error:
        if error.entrant == "weldnn":
            raise WeldnnError(error.__cause__) from error
        warnings.warn(str(error), stacklevel=1)
        return _race(run, [entrant for entrant in entrants if entrant.name != error.entrant])


def _difference(ours: Any, theirs: Any) -> float:
    """The largest relative error in a tensor, a map or a list of those. Text must be equal."""
    if isinstance(ours, list | tuple):
        if len(ours) != len(theirs):
            return math.inf
        return max(map(_difference, ours, theirs), default=0.0)
    if isinstance(ours, Mapping):
        ours, theirs = [*ours.values()], [theirs.get(key, math.nan) for key in ours]
    if np.can_cast(np.asarray(ours).dtype, float):
        return relative_error(theirs, ours)
    return 0.0 if np.array_equal(ours, theirs) else math.inf
