"""The weights file: all that an object's plans read, packed for its target.

After a signature come the counters of random generators, which runs write to, and then the buffers.
Only the object knows where each lies, and it has a digest of each block of the file.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from weldnn.core.arrays import Array
from weldnn.core.dtype import UINT8
from weldnn.core.integers import round_up
from weldnn.core.random_stream import Stream
from weldnn.core.target import CACHE_LINE, Target
from weldnn.exporter.compiling import object_files
from weldnn.exporter.targets import local_stand_in
from weldnn.jit import Kernel
from weldnn.jit.code import Source
from weldnn.jit.compiler import stored_form
from weldnn.runtime.assembly import Assembly
from weldnn.runtime.memory import Recycler, address_of, array_at
from weldnn.runtime.plan import PREPARE
from weldnn.runtime.program import Prepared, Program
from weldnn.runtime.store import Store

_SIGNATURE = b"weldnn weights\n".ljust(CACHE_LINE, b"\0")


class Weights(NamedTuple):
    contents: Array
    constants: list[list[int]]
    prepared: list[list[int]]
    """These two have, for each plan, the offset of each buffer in that table."""
    counters: range
    unseeded: range
    """The offsets of all the counters' bytes, and of those that each opening draws at random."""


def pack_weights(
    assemblies: Sequence[Assembly], streams: Collection[Stream], target: Target
) -> Weights:
    """Buffers with equal contents are stored once, so plans share what they can."""
    unseeded = [stream for stream in streams if not stream.is_seeded]
    seeded = [stream for stream in streams if stream.is_seeded]
    file = _File()
    file.contents += _SIGNATURE + bytes(8 * len(unseeded))
    file.contents += b"".join(stream.counter.tobytes() for stream in seeded)
    counters = range(len(_SIGNATURE), len(file.contents))
    places = {id(s.counter): at for s, at in zip(unseeded + seeded, counters[::8], strict=True)}

    constants, prepared = [], []
    for assembly, results in zip(assemblies, _prepare(assemblies, target), strict=True):
        lasting: Any = assembly.constants[: assembly.plan.lasting_constants]
        constants.append([places.get(id(array)) or file.add(array) for array in lasting])
        buffers: dict[int, Array] = {}
        for part, entry in zip(assembly.plan.preparations, results.entries, strict=True):
            buffers |= zip(part.results, entry.arrays, strict=True)
        prepared.append([file.add(buffers[number]) for number in range(len(buffers))])
    file.align()
    contents = np.frombuffer(file.contents, UINT8)
    return Weights(contents, constants, prepared, counters, counters[: 8 * len(unseeded)])


def _prepare(assemblies: Sequence[Assembly], target: Target) -> list[Prepared]:
    """Run each plan's own prepare phase, with its kernels compiled for this machine."""
    sources: list[list[Any]] = [
        [
            source if number in plan.phases[PREPARE].kernels else Source(_never_called)
            for number, source in enumerate(plan.kernels)
        ]
        for plan in (assembly.plan for assembly in assemblies)
    ]
    images = object_files((s for own in sources for s in own), local_stand_in(target))
    store, recycler, results = Store(), Recycler(), []
    for assembly, own in zip(assemblies, sources, strict=True):
        plan = replace(assembly.plan, kernels=stored_form([images[source] for source in own]))
        program = Program.load(assembly._replace(plan=plan), store, recycler)
        assert program.prepared
        results.append(program.prepared)
    return results


def _never_called(k: Kernel) -> None:
    """Takes the place of a kernel that only the forward phase uses."""


class _File:
    def __init__(self) -> None:
        self.contents = bytearray()
        self._by_bounds: dict[tuple[int, int], int] = {}
        self._by_digest: dict[bytes, int] = {}

    def add(self, array: Array) -> int:
        """Store the memory that an array spans, and return the offset of its first element.

        The array must outlive all further calls.
        """
        low, high = bounds = byte_bounds(array)
        if bounds not in self._by_bounds:
            memory = array_at(low, (high - low if array.size else 0,), UINT8).data
            if (digest := blake2b(memory).digest()) not in self._by_digest:
                self.align()
                self._by_digest[digest] = len(self.contents)
                self.contents += memory
            self._by_bounds[bounds] = self._by_digest[digest]
        return self._by_bounds[bounds] + address_of(array) - low

    def align(self) -> None:
        self.contents += bytes(round_up(len(self.contents), CACHE_LINE) - len(self.contents))
