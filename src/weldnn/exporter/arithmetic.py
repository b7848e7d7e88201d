"""Replays a plan's arithmetic on sizes for thousands of sizes at once, to see which it serves."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weldnn.core.sizes.size import Opcode

_FUNCTIONS: dict[Opcode, Callable[[Any, Any], Any]] = {
    Opcode.ADD: np.add,
    Opcode.SUBTRACT: np.subtract,
    Opcode.MULTIPLY: np.multiply,
    Opcode.DIVIDE: np.floor_divide,
    Opcode.MODULO: np.mod,
    Opcode.MINIMUM: np.minimum,
    Opcode.MAXIMUM: np.maximum,
}
_GUARDS: dict[Opcode, Callable[[Any, Any], Any]] = {
    Opcode.IS_LESS: operator.lt,
    Opcode.IS_NO_LESS: operator.ge,
    Opcode.IS_EQUAL: operator.eq,
    Opcode.IS_UNEQUAL: operator.ne,
}


class Arithmetic:
    """The rows of a `SizeTrace`. Symbols are numbers, or arrays of equal lengths."""

    def __init__(self, rows: Sequence[tuple[Opcode, Any, int]]) -> None:
        self.rows = rows
        self._guards = [number for number, row in enumerate(rows) if row[0] in _GUARDS]
        self._for_guards = self._needed_for(self._guards)

    def holds(self, symbols: Sequence[Any]) -> Any:
        """Whether all the guards hold."""
        results, holds = self._replay(self._for_guards, symbols), True
        for guard in self._guards:
            holds &= results[guard]
        return holds

    def result(self, row: int, symbols: Sequence[Any]) -> Any:
        return self._replay(self._needed_for([row]), symbols)[row]

    def _needed_for(self, wanted: Sequence[int]) -> list[int]:
        needed = set(wanted)
        for number, (code, a, b) in reversed([*enumerate(self.rows)]):
            if number in needed and code > Opcode.SYMBOL:
                needed |= {a, b}
        return sorted(needed)

    def _replay(self, numbers: Sequence[int], symbols: Sequence[Any]) -> dict[int, Any]:
        results: dict[int, Any] = {}
        with np.errstate(all="ignore"):  # sizes that fail a guard may then divide by zero
            for number in numbers:
                code, a, b = self.rows[number]
                if code > Opcode.SYMBOL:
                    function = _FUNCTIONS.get(code) or _GUARDS[code]
                    results[number] = function(results[a], results[b])
                else:
                    results[number] = symbols[a] if code is Opcode.SYMBOL else a
        return results
