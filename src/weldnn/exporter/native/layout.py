"""The data that an object's functions read: tables in its block, and a model's words in memory.

An offset counts bytes from the block's start. A size is a number, or else `~row` for a result of
the plan's arithmetic.
"""

from typing import NamedTuple


class Table(NamedTuple):
    """Rows of equally many words in the block."""

    offset: int
    rows: int
    width: int


class PlanRow(NamedTuple):
    """The position of each field in the table of plans."""

    words: int = 0
    """Where they start among all the plans' words."""
    statuses: int = 1
    """An offset, as `shapes` is. There is one for each kind of bad data."""
    shapes: int = 2
    """The sizes of all the tensors, end to end."""
    code: int = 3
    """Where the plan's kernels start in `Contents.code`."""
    constants: int = 4
    prepared: int = 5
    """Where these two tables of the plan's start in `Contents.buffers`."""
    arena_bytes: int = 6
    scratch_bytes: int = 7
    """Both are sizes."""
    is_shared: int = 8
    """Whether its runs are worth sharing among threads."""


class TensorRow(NamedTuple):
    """The position of each field in the table of inputs and outputs."""

    name: int = 0
    type: int = 1
    """Both are offsets of strings."""
    itemsize: int = 2
    rank: int = 3
    first_size: int = 4
    """Its position in a plan's `shapes`."""


class ModelWords(NamedTuple):
    """The position of each field of an open model."""

    weights: int = 0
    team: int = 1
    """Null with one thread."""
    threads: int = 2
    process: int = 3
    """The one that has the threads. A forked child has none of them."""
    workspaces: int = 4
    """The first of a list that only grows."""
    addresses: int = 5
    """From here on come those of `Contents.code` and of `Contents.buffers`, and then the plans."""


class WorkspaceWords(NamedTuple):
    """The position of each field of a workspace, which serves one call at a time."""

    next: int = 0
    is_taken: int = 1
    plan: int = 2
    """The address of the row of the plan that has been fitted here, or null."""
    memory: int = 3
    nbytes: int = 4
    """These two are of the arena and the threads' scratch."""


PLAN, TENSOR_ROW, MODEL, WORKSPACE = PlanRow(), TensorRow(), ModelWords(), WorkspaceWords()


class Check(NamedTuple):
    """A plan that computes the digests of the weights file, and what they must come to."""

    words: int
    kernel: int
    keys: int
    digests: Table


class Contents(NamedTuple):
    """Where things lie in the block, and the counts that are compiled into the functions."""

    run_phase: int
    serve: int
    dismiss: int
    ranges: tuple[range, ...]
    """The values of each open size."""
    choices: Table
    """A plan's row, and then the first and the last value of each open size in one of its boxes."""
    inputs: int
    tensors: Table
    code: Table
    """The offsets of all the plans' kernels."""
    buffers: Table
    """The offsets in the weights file of all their constants and prepared buffers."""
    compact_plans: range
    """The offsets of the bytes that all the plans' words are expanded from."""
    plan_words: int
    sized_words: int
    faults: int
    """The most of either that a plan has."""
    messages: tuple[str, ...]
    """For each kind of bad data, in the order of their statuses."""
    weights_bytes: int
    counters: range
    unseeded: range
    """These two are as in `Weights`."""
    check: Check

    @property
    def first_plan(self) -> int:
        """The position of the plans' words in an open model."""
        return MODEL.addresses + self.code.rows + self.buffers.rows
