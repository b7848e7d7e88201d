"""The block that a forward pass saves for its backward pass.

It holds the plan's arena, then copies of the inputs that the caller may overwrite, and last the
plan's signature and a seal that shows whether the framework has altered it.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.functions.digest import DIGEST_BYTES, digest_of
from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import WeldnnError
from weldnn.core.integers import round_up
from weldnn.core.target import CACHE_LINE
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Program, Region, Step, empty, external, planning_target
from weldnn.runtime.memory import address_of
from weldnn.runtime.plan import BACKWARD, FORWARD, PREPARE, Plan, Role
from weldnn.runtime.regions import order_of, strides_in_order

_LARGE_WEIGHT_BYTES = 2**16
_ALIGNED_BYTES = 2**16  # `empty` aligns no smaller array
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
        self.copies: dict[int, Copy] = {}
        steps, regions = list[Step](), list[Region]()
        offset = round_up(program.arena_bytes, CACHE_LINE)
        for i in sorted(set(changeable) - self.checked):
            source, copy = _source_and_copy(slots[i])
            self.copies[i] = Copy(offset, tuple(copy.strides))
            steps += reorder_steps(source, copy, planning_target())
            regions += source, copy
            offset += round_up(copy.nbytes, CACHE_LINE)
        self.referenced = [i for i in saved if i not in self.copies]
        """The inputs that the backward phase reads where they lie."""
        self._nbytes = max(offset + CACHE_LINE, _ALIGNED_BYTES)
        self._program = Program(steps, regions) if steps else None

    def new_block(self) -> Array:
        return empty([self._nbytes], np.uint8)

    def fill(self, block: Array, inputs: Sequence[int], *, seal: bool) -> None:
        """Copy the inputs from these addresses. Only with `seal` can `check_seal` find a change."""
        if self._program:
            start = address_of(block)
            pairs = ((inputs[i], start + copy.offset) for i, copy in self.copies.items())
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


def _source_and_copy(slot: Any) -> tuple[Region, Region]:
    """Regions for a slot and for a copy without its gaps. Broadcast axes stay broadcast."""
    shape = [size if stride else 1 for size, stride in zip(slot.shape, slot.strides, strict=True)]
    dense = strides_in_order(shape, order_of(slot.strides))
    kept = [new if n > 1 else old for n, old, new in zip(shape, slot.strides, dense, strict=True)]
    source, copy = (external(shape, slot.dtype) for _ in range(2))
    return source.restrided(shape, slot.strides), copy.restrided(shape, kept)
