"""Measures the peak arithmetic rate and the memory bandwidth."""

from typing import NamedTuple

from weldnn.cli.race import median_seconds
from weldnn.jit.host import active_target
from weldnn.kernels.movement.stream import stream_rows
from weldnn.kernels.probes import multiply_add
from weldnn.runtime import Program, Step, constant, empty
from weldnn.runtime.pool import get_num_threads

_ROW = 2**14  # elements
_REPEATS = 2**15
_TRIALS, _TRIAL_SECONDS = 8, 0.02


class Limits(NamedTuple):
    gflops: float
    """Float32 multiplications and additions, in billions a second."""
    bandwidth: float
    """Gigabytes a second, read plus written, in a copy too large for the caches."""


def measure_limits() -> Limits:
    target = active_target()
    chains = target.registers * 3 // 4  # enough to hide the latency, too few to spill
    sums = empty((32 * get_num_threads(), chains * target.lanes))
    sums.fill(0)
    arithmetic = multiply_add(constant(sums), 1.0, _REPEATS, chains=chains).over(len(sums))

    rows = min(4 * target.l3, 2**29) // (4 * _ROW)
    src, dst = empty((rows, _ROW)), empty((rows, _ROW))
    src.fill(1)  # untouched pages are all one page of zeros, which would stay in the cache
    copy = stream_rows(constant(src), constant(dst)).over(rows)
    return Limits(
        2 * sums.size * _REPEATS / _best_seconds(arithmetic) / 1e9,
        2 * src.nbytes / _best_seconds(copy) / 1e9,
    )


def _best_seconds(step: Step) -> float:
    program = Program([step])
    return min(median_seconds(program.run, _TRIAL_SECONDS) for _ in range(_TRIALS))
