"""Chooses how to run a convolution or a gradient: a pure function of the problem and the target."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.errors import ArgumentError, check_choice
from weldnn.core.sizes.symbolic import is_open, varies_widely
from weldnn.core.target import Target
from weldnn.kernels.amx.forward import schedule_on_matrix_unit
from weldnn.kernels.amx.gradient import schedule_gradient_on_matrix_unit
from weldnn.kernels.common.schedule import Algorithm, Declined, Schedule, cycles_of_class
from weldnn.kernels.conv.data_gradient import schedule_phases
from weldnn.kernels.conv.direct import schedule_direct
from weldnn.kernels.conv.direct_gradient import schedule_direct_gradient
from weldnn.kernels.conv.first_layer import schedule_first_layer
from weldnn.kernels.conv.first_layer_gradient import schedule_first_layer_gradient
from weldnn.kernels.conv.narrow import schedule_narrow
from weldnn.kernels.conv.narrow_gradient import schedule_narrow_gradient
from weldnn.kernels.conv.strided_depthwise import schedule_strided_depthwise
from weldnn.kernels.conv.zero_fill import schedule_empty_gradient
from weldnn.kernels.gemm.dot import fitting_dots, matrix_dot
from weldnn.kernels.winograd.first_layer import schedule_first_winograd
from weldnn.kernels.winograd.forward import schedule_winograd
from weldnn.kernels.winograd.gradient import schedule_winograd_gradient
from weldnn.kernels.winograd.phased_gradient import schedule_phased_gradient

ALGORITHMS = {
    "auto": Algorithm(),
    "direct": Algorithm(tiles=()),
    "winograd": Algorithm(is_forced=True),
    "winograd_f4": Algorithm((4,), is_forced=True),
    "winograd_f2": Algorithm((2,), is_forced=True),
}
_RESTRICTED = {"auto_f2": Algorithm((2,))}  # chosen only by core/filters.py, never by a user
_MOST_WEIGHTS_TO_EXPAND = 2**18
"""At open sizes, larger layers keep their weights compact, since their maps may be tiny."""


class Direction(Enum):
    """Which pass of a convolution to run. Each value is the first word of a problem string."""

    FORWARD = "conv"
    DATA_GRADIENT = "conv_transpose"
    WEIGHT_GRADIENT = "conv_backward_weight"


class Candidate(NamedTuple):
    direction: Direction
    schedule: Callable[[ConvProblem, Target, Algorithm], Schedule | Declined]
    is_winograd: bool = False
    takes_any_dot: bool = False
    """Whether it also multiplies integers or bfloat16, and not float32 alone."""


@lru_cache(maxsize=1024)
def choose_schedule(
    problem: ConvProblem,
    target: Target,
    algorithm: str = "auto",
    direction: Direction = Direction.FORWARD,
) -> Any:
    """The best `ImageSchedule`, or for a weight gradient the best `GradientSchedule`.

    The choice never depends on the number of threads, because it changes the result's bits.
    """
    allowed = (ALGORITHMS | _RESTRICTED)[algorithm]
    schedule = _choose(direction, problem, target, allowed)
    if isinstance(schedule, Declined):
        raise ArgumentError(f"algorithm={algorithm!r} cannot run this: {schedule.reason}")
    return schedule


def check_algorithm(algorithm: object) -> None:
    check_choice("algorithm", algorithm, ALGORITHMS)


def _choose(
    direction: Direction, problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Any:
    """Choose between float32 and, if it is permitted and quicker, bfloat16."""
    schedule = _choose_for_types(direction, problem, target, algorithm)
    if problem.dtypes[0] != BFLOAT16:
        return schedule
    wide = _choose_for_types(
        direction, problem._replace(dtypes=(FLOAT32, FLOAT32)), target, algorithm
    )
    if isinstance(schedule, Declined) and not isinstance(wide, Declined):
        has_dot = fitting_dots(*problem.dtypes, target) or matrix_dot(*problem.dtypes, target)
        reason = schedule.reason if has_dot else "this processor has no instruction for it"
        return _with_note(wide, f"no bfloat16: {reason}")
    return _quickest(wide, schedule, "no bfloat16: float32 is as quick")


def _choose_for_types(
    direction: Direction, problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Any:
    """Choose a schedule for the problem's own types, on vectors or on AMX."""
    if direction is not Direction.DATA_GRADIENT and is_open(problem):  # its phases choose so
        is_heavy = math.prod(problem.weight_shape) > _MOST_WEIGHTS_TO_EXPAND
        if is_heavy and any(map(varies_widely, problem.window.size)) and not algorithm.is_forced:
            algorithm = algorithm._replace(is_compact=True)
        chosen = _choose_for_types(direction, problem.of_class(), target, algorithm)
        return chosen if isinstance(chosen, Declined) else replace(chosen, problem=problem)
    on_vectors = _first_to_accept(direction, problem, target, algorithm)
    if algorithm.is_forced or direction not in _ON_MATRIX_UNIT:
        return on_vectors
    on_matrix_unit = _ON_MATRIX_UNIT[direction](problem, target, algorithm)
    return _quickest(on_vectors, on_matrix_unit, "no AMX: vectors are as quick")


def _quickest(
    usual: Schedule | Declined, special: Schedule | Declined, note: str
) -> Schedule | Declined:
    """The quicker of two schedules. If `special` could run but loses, `usual` gets the note."""
    if isinstance(usual, Declined) or isinstance(special, Declined):
        return usual if isinstance(special, Declined) else special
    return special if cycles_of_class(special) < cycles_of_class(usual) else _with_note(usual, note)


def _with_note(schedule: Schedule, note: str) -> Schedule:
    return replace(schedule, notes=(*schedule.notes, note))


def _first_to_accept(
    direction: Direction, problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Any:
    """The first candidate's schedule. A gradient that cannot use a forced Winograd falls back."""
    is_float32 = set(problem.dtypes) == {FLOAT32}
    fitting = [
        c for c in CANDIDATES if c.direction is direction and (is_float32 or c.takes_any_dot)
    ]
    if algorithm.is_forced:
        others = [] if direction is Direction.FORWARD else fitting
        fitting = [candidate for candidate in fitting if candidate.is_winograd] + others
    declined, note = Declined("only the matrix unit takes this in bfloat16"), ""
    for candidate in fitting:
        schedule = candidate.schedule(problem, target, algorithm)
        if not isinstance(schedule, Declined):
            return _with_note(schedule, note) if note else schedule
        declined = schedule
        if candidate.is_winograd and algorithm.tiles and _windows_overlap(problem):
            note = f"no Winograd: {declined.reason}"
    return declined


def _windows_overlap(problem: ConvProblem) -> bool:
    """Whether neighbouring windows share inputs, without which Winograd saves nothing."""
    return any(map(operator.gt, problem.window.kernel, problem.window.stride))


def _winograd_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Schedule | Declined:
    is_strided = max(problem.window.stride, default=1) > 1
    schedule = schedule_phased_gradient if is_strided else schedule_winograd_gradient
    return schedule(problem, target, algorithm)


_by_phases = partial(schedule_phases, choose=partial(_choose_for_types, Direction.FORWARD))

CANDIDATES = (
    Candidate(Direction.FORWARD, schedule_narrow, takes_any_dot=True),
    Candidate(Direction.FORWARD, schedule_first_winograd),
    Candidate(Direction.FORWARD, schedule_first_layer, takes_any_dot=True),
    Candidate(Direction.FORWARD, schedule_winograd, is_winograd=True, takes_any_dot=True),
    Candidate(Direction.FORWARD, schedule_direct, takes_any_dot=True),
    Candidate(Direction.DATA_GRADIENT, schedule_strided_depthwise),
    Candidate(Direction.DATA_GRADIENT, _by_phases, takes_any_dot=True),
    Candidate(Direction.WEIGHT_GRADIENT, schedule_empty_gradient),
    Candidate(Direction.WEIGHT_GRADIENT, schedule_narrow_gradient),
    Candidate(Direction.WEIGHT_GRADIENT, schedule_first_layer_gradient),
    Candidate(Direction.WEIGHT_GRADIENT, _winograd_gradient, is_winograd=True),
    Candidate(Direction.WEIGHT_GRADIENT, schedule_direct_gradient),
)
"""In each direction the first that accepts is taken, so the general ones come last."""
_ON_MATRIX_UNIT = {
    Direction.FORWARD: schedule_on_matrix_unit,
    Direction.WEIGHT_GRADIENT: schedule_gradient_on_matrix_unit,
}
"""AMX's schedules, which replace the choice among `CANDIDATES` where they are quicker."""
