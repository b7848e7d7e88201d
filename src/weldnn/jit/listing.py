"""The LLVM text of the function being written.

Text is several times quicker to produce than llvmlite's IR objects, which shortens start-up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from weldnn.core.target import Target

ENTRY_POINT = "weldnn_kernel"


class Listing:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self.stack_slots: list[str] = []
        self.lines: list[str] = []
        self._serial = count(1)  # 0 is the first block

    def fresh(self, prefix: str) -> str:
        """A name that no other value or label of the function has."""
        return f"{prefix}{next(self._serial)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def compute(self, instruction: str) -> str:
        """Append an instruction that has a result, and return the result's name."""
        name = f"%{next(self._serial)}"  # LLVM keeps no table of names that are numbers
        self.lines.append(f"{name} = {instruction}")
        return name

    def reserve(self, llvm_type: str, align: int) -> str:
        name = self.fresh("%slot")
        self.stack_slots.append(f"{name} = alloca {llvm_type}, align {align}")
        return name

    def module(self, parameters: list[str]) -> str:
        # Without these, LLVM splits 512-bit vectors in two.
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        if not self.target.is_x86:
            # The default models an in-order core, for which LLVM loads so early that tiles spill.
            attributes += ' "tune-cpu"="neoverse-n1"'
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"',
                *self.declarations,
                f"define i64 @{ENTRY_POINT}({', '.join(parameters)}) {attributes} {{",
                *self.stack_slots,
                *self.lines,
                "}",
                "!0 = !{i32 1}",
            ]
        )


_current: ContextVar[Listing] = ContextVar("listing")
current = _current.get


@contextmanager
def writing(target: Target) -> Iterator[Listing]:
    listing = Listing(target)
    token = _current.set(listing)
    try:
        yield listing
    finally:
        _current.reset(token)
