"""Times engines on requests whose sizes vary. It takes means, so slow first runs count too."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from weldnn.cli.engines import Engine, Feeds
from weldnn.cli.race import Entrant, Finish, started, wait_until_idle

UNTIMED_REQUESTS, REQUESTS_IN_A_TURN = 40, 10


class Stream(NamedTuple):
    """A series of requests. Its functions run in the engines' processes, so they must pickle."""

    request: Callable[[int], Feeds]
    """Makes the request that has this number."""
    at_end: Callable[[], Any] = float
    """Takes a last measurement, such as of memory."""


def race_stream(
    entrants: Sequence[Entrant], stream: Stream, rounds: int
) -> tuple[dict[str, Finish], dict[str, Any]]:
    """Return each engine's mean time and each turn's last outputs, and what `at_end` gave."""
    seconds, outputs = {e.name: 0.0 for e in entrants}, {e.name: list[Any]() for e in entrants}
    with started(entrants, partial(_start, stream)) as (processes, _):
        for turn in range(rounds):
            first = UNTIMED_REQUESTS + turn * REQUESTS_IN_A_TURN
            for name, process in processes.items():
                taken, last = process.submit(_serve, stream, first, REQUESTS_IN_A_TURN).result()
                seconds[name] += taken / (rounds * REQUESTS_IN_A_TURN)
                outputs[name] += last
        ends = {name: process.submit(stream.at_end).result() for name, process in processes.items()}
    return {name: Finish(seconds[name], outputs[name]) for name in seconds}, ends


_engine: Engine  # the engine of this process, if it is an entrant's


def _start(stream: Stream, load: Callable[[], Engine]) -> None:
    global _engine
    _engine = load()
    _serve(stream, 0, UNTIMED_REQUESTS)


def _serve(stream: Stream, first: int, count: int) -> tuple[float, list[Any]]:
    requests = [*map(stream.request, range(first, first + count))]
    start = time.perf_counter()
    for feeds in requests:
        outputs = _engine(feeds)
    taken = time.perf_counter() - start
    wait_until_idle()
    return taken, outputs
