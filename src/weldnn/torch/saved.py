"""The block that a forward pass saves for its backward pass.

It holds the plan's arena, then copies of the inputs that the caller may overwrite, and last a seal
that shows whether a saved-tensor hook has altered it.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from weldnn.api.functions.digest import DIGEST_BYTES, digest_of
from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import WeldnnError
from weldnn.core.integers import round_up
from weldnn.core.target import CACHE_LINE
from weldnn.graph.plan.training import TrainingPlan, order_of
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Program, Region, Step, external, planning_target
from weldnn.runtime.memory import address_of
from weldnn.runtime.regions import strides_in_order
from weldnn.torch import private
from weldnn.torch.forms import DTYPES

_LARGE_WEIGHT_BYTES = 2**16
_NO_DIGEST = bytes.fromhex("01fe7f80a55a3cc3")  # irregular, so that rounding alters it too


class _Copy(NamedTuple):
    offset: int
    """In bytes, from the start of the block."""
    strides: Shape


class BlockLayout:
    """Where one plan's block has each copy.

    `changeable` are the positions of the inputs that eager mode would let the caller overwrite.
    They are copied even if the plan's backward part does not read them, since a second derivative
    repeats the forward pass.
    """

    def __init__(
        self, plan: TrainingPlan, inputs: Sequence[Tensor], changeable: Collection[int]
    ) -> None:
        self.forms = [(x.shape, x.stride(), x.dtype) for x in inputs]
        """The shape, strides and type of each input."""
        only_packed = set(plan.digested).difference(plan.saved).intersection(changeable)
        self.checked = {i for i in only_packed if inputs[i].nbytes > _LARGE_WEIGHT_BYTES}
        """Large frozen weights, which a second derivative checks by their digests. To copy them
        would add much to every step of fine-tuning."""
        self.copies: dict[int, _Copy] = {}
        steps, regions = list[Step](), list[Region]()
        offset = round_up(plan.program.arena_bytes, CACHE_LINE)
        for i in sorted(set(changeable) - self.checked):
            source, copy = _source_and_copy(inputs[i])
            self.copies[i] = _Copy(offset, tuple(copy.strides))
            steps += reorder_steps(source, copy, planning_target())
            regions += source, copy
            offset += round_up(math.prod(copy.shape) * inputs[i].element_size(), CACHE_LINE)
        self.nbytes = offset + CACHE_LINE
        self.referenced = [i for i in plan.saved if i not in self.copies]
        """The inputs that the backward part reads where they lie."""
        self._program = Program(steps, regions) if steps else None

    def fill(self, block: Array, inputs: Sequence[int]) -> None:
        """Copy the inputs from these addresses, and seal the block."""
        if self._program:
            start = address_of(block)
            pairs = ((inputs[i], start + copy.offset) for i, copy in self.copies.items())
            self._program.run_at([address for pair in pairs for address in pair])
        seal = _digest(block) if private.has_foreign_saving_hooks() else _NO_DIGEST
        block[-DIGEST_BYTES:] = np.frombuffer(seal, np.uint8)

    def read(self, block: Tensor, positions: Collection[int]) -> dict[int, Tensor]:
        """Views of the copies of those inputs that have one. The block starts its storage."""
        typed, views = {dtype: block.view(dtype) for dtype in DTYPES}, {}
        for i in self.copies.keys() & positions:
            (shape, _, dtype), (offset, strides) = self.forms[i], self.copies[i]
            views[i] = typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)
        return views


def check_seal(block: Array) -> None:
    """The block holds indexes and floats as bytes, so no approximation of it is of any use."""
    seal = block[-DIGEST_BYTES:].tobytes()
    if seal != _NO_DIGEST and seal != _digest(block):
        raise WeldnnError(
            "a saved-tensor hook altered the uint8 tensor that the weldnn backend saved: "
            "let it pass tensors that are not floating point as they are"
        )


def _digest(block: Array) -> bytes:
    return digest_of(block[:-DIGEST_BYTES].view(np.float32))


def _source_and_copy(x: Tensor) -> tuple[Region, Region]:
    """Regions for a tensor and for a copy without its gaps. Broadcast axes stay broadcast."""
    shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
    dense = strides_in_order(shape, order_of(x.stride()))
    strides = [new if n > 1 else old for n, old, new in zip(shape, x.stride(), dense, strict=True)]
    source, copy = (external(shape, DTYPES[x.dtype]) for _ in range(2))
    return source.restrided(shape, x.stride()), copy.restrided(shape, strides)
