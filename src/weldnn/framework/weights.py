"""Notices that a framework has changed its weights, and prepares them again.

Frameworks write into their weights without notice, so each call compares a digest of them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.kernels.reduce.digest import digest_count, digest_steps
from weldnn.runtime import Program, external
from weldnn.runtime.memory import Slabs, address_of, shared_recycler
from weldnn.runtime.plan import PREPARE
from weldnn.runtime.program import Prepared


class Digester:
    """Computes the digests of the weights that one program prepares. They must be dense."""

    def __init__(self, program: Program) -> None:
        slots: Any = program.plan.phases[PREPARE].slots
        self.positions = [slot.position for slot in slots]
        """Those of the weights among the program's inputs."""
        weights = [external([prod(slot.shape)], slot.dtype) for slot in slots]
        self.bounds = [*accumulate((digest_count(w.size) for w in weights), initial=0)]
        """Where each weight's digests start and end."""
        steps, digests = digest_steps(weights)
        self.program = Program(steps, [*weights, digests]) if steps else None

    def digests(self, inputs: Sequence[int]) -> Array:
        """`inputs` are the addresses of all the program's inputs."""
        digests = np.empty(self.bounds[-1], np.int64)
        if self.program:
            self.program.run_at([*map(inputs.__getitem__, self.positions), address_of(digests)])
        return digests


class Snapshot(NamedTuple):
    """One state of the weights, prepared. It never changes, so runs need no lock."""

    digests: Array
    prepared: Prepared


class LatestSnapshot:
    """Follows one set of weights for one program."""

    def __init__(self, program: Program, digester: Digester) -> None:
        self._program, self._digester = program, digester
        self._latest: Snapshot | None = None
        self.nbytes = sum(sum(part.results.values()) for part in program.plan.preparations)

    def of(self, inputs: Sequence[int], *, check: bool) -> Snapshot:
        """Without `check`, the weights are prepared only once."""
        latest = self._latest
        if latest and not check:
            return latest
        digests = self._digester.digests(inputs)
        if not (latest and np.array_equal(digests, latest.digests)):
            latest = self._latest = None  # so that its memory can serve again
            latest = self._latest = Snapshot(digests, self._prepare(inputs, digests))
        return latest

    def _prepare(self, inputs: Sequence[int], digests: Array) -> Prepared:
        weights = [inputs[position] for position in self._digester.positions]
        contents = (digests[start:end].tobytes() for start, end in pairwise(self._digester.bounds))
        versions = [*zip(weights, contents, strict=True)]
        return self._program.prepare(weights, versions, Slabs(shared_recycler))
