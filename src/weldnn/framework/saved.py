"""The block that a forward pass saves for its backward pass.

It holds the plan's arena, then copies of the inputs that the caller may overwrite, and last the
plan's signature and a seal that shows whether the framework has altered it.
"""

import copy
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.functions.digest import DIGEST_BYTES, digest_of
from weldnn.core.arrays import MAX_ELEMENTS, Array, Shape
from weldnn.core.errors import WeldnnError
from weldnn.core.integers import round_up
from weldnn.core.sizes.size import Probes
from weldnn.core.sizes.trace import SizeTrace
from weldnn.core.target import CACHE_LINE
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Program, Region, empty, external, planning_target
from weldnn.runtime.assembly import Draft, Port, assemble
from weldnn.runtime.memory import RECYCLED_BYTES, address_of
from weldnn.runtime.plan import BACKWARD, FORWARD, PREPARE, OpenSize, Plan, Role, Slot
from weldnn.runtime.regions import order_of, strides_in_order

_LARGE_WEIGHT_BYTES = 2**16
_ALIGNED_BYTES = 2**16  # `empty` aligns no smaller array
_MOST_RESERVED_BYTES = RECYCLED_BYTES * 7 // 8  # which leaves room for results and gradients
_USUAL_COUNT = 2**18
_NO_DIGEST = bytes.fromhex("01fe7f80a55a3cc3")  # irregular, so that rounding alters it too


class Copy(NamedTuple):
    offset: int
    """In bytes, from the start of the block."""
    strides: Shape


class BlockLayout:
    """Where one plan's block has each copy.

    `changeable` are the positions of the inputs that the framework lets the caller overwrite.
    They are copied even if the backward phase does not read them, since a second derivative
    repeats the forward pass.
    """

    def __init__(self, program: Program, changeable: Collection[int]) -> None:
        plan = program.plan
        slots: Any = plan.phases[FORWARD].slots
        saved = plan.phases[BACKWARD].positions(Role.ACTIVATION, Role.WEIGHT)
        only_packed = {*plan.phases[PREPARE].positions(Role.WEIGHT)}.difference(saved)
        self.checked = {
            i
            for i in only_packed.intersection(changeable)
            if external(slots[i].shape, slots[i].dtype).nbytes > _LARGE_WEIGHT_BYTES
        }
        """Large frozen weights, which a second derivative checks by their digests. To copy them
        would add much to every step of fine-tuning."""
        copied = sorted(set(changeable) - self.checked)
        self.referenced = [i for i in saved if i not in copied]
        """The inputs that the backward phase reads where they lie."""
        self._fixed = {i: _source_and_copy(slots[i]) for i in copied if not _is_open(slots[i])}
        self._open = {i: slots[i] for i in copied if i not in self._fixed}
        self._program = (
            _copying([*self._fixed.values()], [*self._open.values()]) if copied else None
        )
        self._capacity = [0]
        """The bytes that are reserved for a block at any open sizes. All copies share it."""
        if not plan.symbols:
            self._place(program)

    def at(self, program: Program) -> "BlockLayout":
        """The layout for a copy of the program at some open sizes."""
        layout = copy.copy(self)
        layout._place(program)
        if layout._nbytes > self._capacity[0]:
            self._capacity[0] = min(layout._nbytes * 5 // 4, _MOST_RESERVED_BYTES)
        return layout

    def _place(self, program: Program) -> None:
        forms = {i: (kept.nbytes, tuple(kept.strides)) for i, (_, kept) in self._fixed.items()}
        counts = tuple(math.prod(program.sized(slot.shape)) for slot in self._open.values())
        for (i, slot), count in zip(self._open.items(), counts, strict=True):
            forms[i] = count * slot.dtype.itemsize, program.sized(slot.strides)
        self.copies: dict[int, Copy] = {}
        offset = round_up(program.arena_bytes, CACHE_LINE)
        for i, (nbytes, strides) in forms.items():
            self.copies[i] = Copy(offset, strides)
            offset += round_up(nbytes, CACHE_LINE)
        self._nbytes = max(offset + CACHE_LINE, _ALIGNED_BYTES)
        if self._program and counts:
            self._program = self._program.at(counts)
            assert self._program, "a flat copy has no guard"

    def new_block(self) -> Array:
        """All sizes reserve the same memory, so that each reuses the pages of the last.

        Those that no pass has touched cost nothing.
        """
        return empty([max(self._nbytes, *self._capacity)], np.uint8)[: self._nbytes]

    def fill(self, block: Array, inputs: Sequence[int], *, seal: bool) -> None:
        """Copy the inputs from these addresses. Only with `seal` can `check_seal` find a change."""
        if self._program:
            start = address_of(block)
            pairs = ((inputs[i], start + place.offset) for i, place in self.copies.items())
            self._program.run_at([address for pair in pairs for address in pair])
        block[-DIGEST_BYTES:] = np.frombuffer(_digest(block) if seal else _NO_DIGEST, np.uint8)


def check_seal(block: Array) -> None:
    """The block holds indexes and floats as bytes, so no approximation of it is of any use."""
    seal = block[-DIGEST_BYTES:].tobytes()
    if seal != _NO_DIGEST and seal != _digest(block):
        raise WeldnnError(
            "a saved-tensor hook altered the uint8 tensor that the weldnn backend saved: "
            "let it pass tensors that are not floating point as they are"
        )


def sign(block: Array, plan: Plan) -> None:
    """Note in the block which plan fills it. Do this before it is sealed."""
    _signature(block)[:] = hash(plan.words)


def check_signature(block: Array, plan: Plan) -> None:
    """Checkpointing fills the block anew, and compares only its size with the first one's."""
    if _signature(block)[0] != hash(plan.words):
        raise WeldnnError(
            "checkpointing repeated the forward pass in another way than it first ran, as it does "
            "after a switch between train() and eval(): switch only after the backward pass"
        )


def _signature(block: Array) -> Array:
    return block[-2 * DIGEST_BYTES : -DIGEST_BYTES].view(np.int64)


def _digest(block: Array) -> bytes:
    return digest_of(block[:-DIGEST_BYTES].view(np.float32))


def _is_open(slot: Slot) -> bool:
    return OpenSize in map(type, slot.shape)


def _copying(fixed: Sequence[tuple[Region, Region]], open_slots: Sequence[Slot]) -> Program:
    """Copies each pair of regions, and then each open slot, whose count of elements is a symbol.

    An open slot is dense, so its copy is flat.
    """
    trace, pairs = SizeTrace(), [*fixed]
    trace.finds_constants = False
    for slot in open_slots:
        count = trace.counter(_USUAL_COUNT, Probes(1, _USUAL_COUNT, MAX_ELEMENTS), 1, MAX_ELEMENTS)
        pairs.append((external([count], slot.dtype), external([count], slot.dtype)))
    steps = [step for pair in pairs for step in reorder_steps(*pair, planning_target())]
    ports = [Port(region) for pair in pairs for region in pair]
    return Program.load(assemble({FORWARD: Draft(steps, ports)}, trace=trace))


def _source_and_copy(slot: Any) -> tuple[Region, Region]:
    """Regions for a slot and for a copy without its gaps. Broadcast axes stay broadcast."""
    shape = [size if stride else 1 for size, stride in zip(slot.shape, slot.strides, strict=True)]
    dense = strides_in_order(shape, order_of(slot.strides))
    kept = [new if n > 1 else old for n, old, new in zip(shape, slot.strides, dense, strict=True)]
    source, target = (external(shape, slot.dtype) for _ in range(2))
    return source.restrided(shape, slot.strides), target.restrided(shape, kept)
