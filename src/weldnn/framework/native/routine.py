"""A routine: one phase of a program at fixed sizes, with all that native code needs to run it."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import UINT8, DType
from weldnn.framework.native.words import ROUTINE
from weldnn.framework.weights import Digester
from weldnn.runtime import Program
from weldnn.runtime.memory import Pages, Slabs, address_of
from weldnn.runtime.plan import BACKWARD, FORWARD, PREPARE, Role
from weldnn.runtime.pool import Team
from weldnn.runtime.words import CALL

_workspaces = WeakSet[Pages]()


class Form(NamedTuple):
    """The shape and the type of a C-contiguous tensor."""

    shape: Shape
    dtype: DType


class PreparedWeights:
    """Memory for a program's prepared weights, which routines fill whenever the weights change."""

    def __init__(self, program: Program) -> None:
        self.program, self.digester, slabs = program, Digester(program), Slabs()
        parts = program.plan.preparations if self.digester.program else ()
        sizes = sorted(result for part in parts for result in part.results.items())
        self._buffers = [slabs.empty([nbytes], UINT8) for _, nbytes in sizes]
        self.table = np.array([*map(address_of, self._buffers)], np.int64)
        self.nbytes = program.nbytes + sum(nbytes for _, nbytes in sizes)
        self.digests = np.zeros((2, self.digester.bounds[-1] + 1), np.int64)
        """Of the latest weights, and of those that were prepared."""
        self.digests[0, -1] = 1  # so that they differ at first, whatever the weights are
        self.held = np.array([(position, 0) for position in self.digester.positions], np.int64)


class Routine:
    """Takes a graph's inputs, and gives its outputs.

    In a plan with gradients, the forward routine also gives an arena. The backward one takes the
    inputs, the gradients of the first `differentiable` outputs, and that arena. It gives the
    inputs' gradients, and the arena that it has used up.
    """

    def __init__(
        self,
        program: Program,
        phase: str,
        weights: PreparedWeights,
        team: Team,
        differentiable: int,
    ) -> None:
        self.weights, self._kept = weights, list[object]([program, team])
        self.plan, self._team, self._bindings = program.plan, team, list[int]()
        phases, self.words = program.plan.phases, np.zeros(len(ROUTINE), np.int64)
        slots, inputs = phases[phase].slots, len(phases[FORWARD].positions(*Role))
        operands = inputs + differentiable + 1 if phase == BACKWARD else inputs
        self.results = [Form(program.sized(s.shape), s.dtype) for s in slots if s.is_output]
        numbers = [
            s.position + inputs * (s.role is Role.GRADIENT) for s in slots if not s.is_output
        ]
        numbers += range(operands, operands + len(self.results))
        call = self._add_call(ROUTINE.running, program, phase, numbers)
        if BACKWARD in phases:
            self._bind(operands + len(self.results), call, CALL.arena)
            self.results.append(Form((program.arena_bytes or 1,), UINT8))
        if phase == BACKWARD:
            self._bind(operands - 1, call, CALL.saved_arena)
            call[CALL.saved_bytes] = program.arena_bytes
            self.words[ROUTINE.reuses_last_operand] = 1
        if weights.digester.program:
            self._follow_weights(program, weights, call)
        forms = [(math.prod(s) * dtype.itemsize, len(s), *s) for s, dtype in self.results]
        self._point(ROUTINE.results, [word for form in forms for word in form])
        self._point(ROUTINE.buffers, [0] * (operands + len(self.results)))
        self._point(ROUTINE.bindings, self._bindings)
        self.words[[ROUTINE.operand_count, ROUTINE.result_count]] = operands, len(self.results)
        self.words[ROUTINE.binding_count] = len(self._bindings) // 2

    @property
    def address(self) -> int:
        return address_of(self.words)

    def _follow_weights(self, program: Program, weights: PreparedWeights, running: Array) -> None:
        digester, (latest, prepared) = weights.digester, weights.digests
        assert digester.program
        digesting = self._add_call(ROUTINE.digesting, digester.program, FORWARD, digester.positions)
        preparing = self._add_call(ROUTINE.preparing, program, PREPARE, digester.positions)
        digesting[-1] = self.words[ROUTINE.digests] = address_of(latest)
        preparing[CALL.prepared] = running[CALL.prepared] = address_of(weights.table)
        self.words[ROUTINE.prepared_digests] = address_of(prepared)
        self.words[ROUTINE.digest_count] = len(latest)
        self.words[[ROUTINE.held, ROUTINE.held_count]] = address_of(weights.held), len(weights.held)

    def _add_call(self, word: int, program: Program, phase: str, buffers: Sequence[int]) -> Array:
        """A call of the plans' entry, whose first slots are the buffers with these numbers."""
        call, arena = program.native_call(phase, self._team)
        arena = 0 if BACKWARD in program.plan.phases else arena
        workspace = _workspace(arena + self._team.threads * int(call[CALL.scratch_bytes]))
        call[CALL.arena], call[CALL.scratch] = workspace.address, workspace.address + arena
        for slot, number in enumerate(buffers, len(CALL)):
            self._bind(number, call, slot)
        self._kept += call, workspace
        self.words[word] = address_of(call)
        return call

    def _bind(self, buffer: int, call: Array, word: int) -> None:
        self._bindings += buffer, address_of(call[word:])

    def _point(self, word: int, contents: Sequence[int]) -> None:
        array = np.array(contents, np.int64)
        self._kept.append(array)
        self.words[word] = address_of(array)


def _workspace(nbytes: int) -> Pages:
    """Routines run one at a time, so they share these. Room to grow is free until it is touched."""
    if found := next((pages for pages in [*_workspaces] if pages.nbytes >= nbytes), None):
        return found
    pages = Pages(2 * max(nbytes, 1))
    _workspaces.add(pages)
    return pages
