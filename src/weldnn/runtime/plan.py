"""A plan: all that it takes to run a graph, as plain data with no address, thread or weight in it.

Plans can therefore be compared, stored and exported. `assemble` makes one, and a `Program` is one
that has been given code and memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.dtype import DType
from weldnn.core.errors import printable
from weldnn.jit.code import Source
from weldnn.jit.compiler import StoredCode

PREPARE, FORWARD, BACKWARD = "prepare", "forward", "backward"
"""The names of the phases. Preparing computes all that follows from the weights alone."""
_LEAST_SHARED_WORK = 200_000  # operations and bytes


class Role(Enum):
    ACTIVATION = "activation"
    WEIGHT = "weight"
    """It seldom changes, and the caller prepares it anew when it does."""
    STATE = "state"
    """What one call leaves for another, such as a norm's statistics."""
    GRADIENT = "gradient"


class OpenSize(NamedTuple):
    """The result of this row of the plan's arithmetic on sizes."""

    row: int


class Slot(NamedTuple):
    """A tensor that the caller brings to a phase, to be read or written."""

    name: str
    role: Role
    is_output: bool
    position: int
    """Among the graph's inputs or outputs. A gradient has that of what it is the gradient of."""
    dtype: DType
    shape: tuple[int | OpenSize, ...]
    strides: tuple[int | OpenSize, ...]
    """In elements."""


class Pause(NamedTuple):
    """A point at which a phase stops, so that Python can work on a dense tensor in the arena."""

    interlude: int
    """The number of the function to call."""
    offset: int | OpenSize
    shape: Shape
    dtype: DType


class Phase(NamedTuple):
    """A range of steps that runs in one native call."""

    number: int
    steps: int
    slots: tuple[Slot, ...]
    """In the order of the call."""
    arena_bytes: int | OpenSize
    """The forward and the backward phase share one arena."""
    scratch_bytes: int | OpenSize
    """For each thread."""
    pauses: Mapping[int, Pause]
    """By the number of steps that are done by then."""
    kernels: tuple[int, ...]
    """The numbers of those that its steps use."""

    def positions(self, *roles: Role, is_output: bool = False) -> list[int]:
        """Those of its inputs, or outputs, that have one of these roles."""
        return [s.position for s in self.slots if s.role in roles and s.is_output == is_output]


class Preparation(NamedTuple):
    """A part of the prepare phase that depends on no other."""

    recipe: str | None
    """Equal recipes give equal results from the same sources. None if it is this plan's alone."""
    steps: range
    constants: tuple[int, ...]
    slots: tuple[int, ...]
    """The numbers of the constants, and of the prepare phase's slots, that it reads."""
    results: Mapping[int, int]
    """The size in bytes of each prepared buffer that it fills, by that buffer's number."""


class Entry(NamedTuple):
    """One line of a plan's explanation, which stands for some consecutive steps."""

    name: str
    kernel: str
    shape: Shape = ()
    layout: str = ""
    types: str = ""
    """Of the tensor that it mainly reads and, if that differs, of its result."""
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Why it did not get a kernel that is usually quicker."""
    flops: int = 0
    """As the definition counts them, so that Winograd can pass the processor's peak."""
    nbytes: int = 0
    steps: int = 0


@dataclass(frozen=True)
class Plan:
    words: bytes
    """What the native entry reads: the phases, their steps, and the arithmetic on sizes."""
    kernels: tuple[Source, ...] | StoredCode
    """The source of each or, in a plan that is to be stored, their machine code."""
    phases: Mapping[str, Phase]
    preparations: tuple[Preparation, ...]
    lasting_constants: int
    """So many constants are read by the other phases. Only the prepare phase reads later ones."""
    symbols: int
    """How many open sizes a call brings."""
    faults: tuple[str, ...]
    """The message for each kind of bad data that its kernels can meet."""
    entries: tuple[Entry, ...]
    """Of the forward and the backward phase."""

    @property
    def is_worth_sharing(self) -> bool:
        """False if a run is known to take no longer than handing it to other threads."""
        if self.symbols or not self.entries:  # the entries' figures are for one set of sizes
            return True
        return sum(entry.flops + entry.nbytes for entry in self.entries) > _LEAST_SHARED_WORK

    def explain(self) -> str:
        rows = [("#", "node", "kernel", "shape", "layout", "types", "fused")]
        notes: dict[str, list[str]] = {}
        for number, entry in enumerate(self.entries, 1):
            name, shape = printable(entry.name), "×".join(map(str, entry.shape))
            details = entry.layout, entry.types, ", ".join(entry.fused)
            rows.append((str(number), name, entry.kernel, shape, *details))
            for note in entry.notes:
                notes.setdefault(note, []).append(f"#{number}")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"{', '.join(numbers)}: {note}" for note, numbers in notes.items()]
        return "\n".join(lines)
