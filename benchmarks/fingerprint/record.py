"""Plans every case with the weldnn on the path, compiles and runs nothing, and writes JSON.

What is recorded is each native call that a case would make. It thus plays no part whether the
steps that pack weights, or those of a backward pass, share a program with the others.
"""

import gzip
import hashlib
import json
import runpy
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import weldnn
from benchmarks.fingerprint.cases import Case, all_cases
from benchmarks.fingerprint.targets import TARGETS
from weldnn.core.sizes.size import Opcode, Size
from weldnn.jit.host import using_target

HOOKS = Path(__file__).with_name("hooks.py")


def record(cases: Iterable[Case], hooks_file: Path = HOOKS) -> dict:
    """`plans` has an entry for each case and target, and `listings` the code of their kernels."""
    hooks, plans, listings = SimpleNamespace(**runpy.run_path(str(hooks_file))), {}, {}

    @cache
    def code_of(source, target: str) -> str:
        text = hooks.listing_of(source, TARGETS[target])
        listings[key := _digest(text.encode())] = text
        return key

    for case in cases:
        for target in case.targets:
            calls = _Calls(hooks)
            weldnn.primitive_cache.clear()
            with using_target(TARGETS[target]), hooks.intercepting(calls.add, calls.add_trace):
                case.run()
            plans[f"{case.name}, {target}"] = {
                "target": target,
                "steps": [step | {"code": code_of(source, target)} for source, step in calls.steps],
                "guards": sorted(calls.guards),
                "constants": sorted(calls.constants),
            }
    return {"plans": plans, "listings": listings}


class _Calls:
    """The native calls of one case on one target, without names or addresses."""

    def __init__(self, hooks: SimpleNamespace) -> None:
        self.steps, self.guards, self.constants = [], set(), set()
        self._hooks, self._formulas, self._seen, self._arrays = hooks, {}, {}, {}

    def add(self, steps: Sequence) -> None:
        """A repeated call counts once. Buffers are numbered by their first use in the call."""
        if (key := tuple(map(id, steps))) in self._seen:
            return
        self._seen[key], hooks, buffers = steps, self._hooks, {}
        for leaf in (leaf for step in steps for leaf in step.leaves()):
            kernel = hooks.kernel_of(leaf)
            description = {
                "kernel": f"{kernel.__module__}.{kernel.__name__}",
                "arguments": " ".join(map(self._text, hooks.numbers_of(leaf))),
                "buffers": [buffers.setdefault(b, len(buffers)) for b in hooks.buffers_of(leaf)],
            }
            self.steps.append((leaf.source, description))
            for array in hooks.constants_of(leaf):
                self._add_constant(array)

    def add_trace(self, trace: object, rows: Sequence[tuple[Opcode, int, int]]) -> None:
        """Each row gets a digest of its formula, in which the order of the rows plays no part."""
        formulas = self._formulas[trace] = []
        for code, a, b in rows:
            operands = (a,) if code <= Opcode.SYMBOL else (formulas[a], formulas[b])
            formulas.append(_digest(repr((code.name, operands)).encode()))
            if code >= Opcode.IS_LESS:
                self.guards.add(formulas[-1])

    def _add_constant(self, array) -> None:
        """Arrays of zeros are left out: most of them wait for a kernel to fill them."""
        if id(array) not in self._arrays:
            self._arrays[id(array)], content = array, array.tobytes()
            if content.count(0) < len(content):
                self.constants.add(_digest(content))

    def _text(self, number) -> str:
        if type(number) is Size and number.trace in self._formulas and not number.is_pinned:
            return self._formulas[number.trace][number.row]
        return str(number)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


if __name__ == "__main__":
    path, hooks_file, *networks = sys.argv[1:]
    weldnn.set_num_threads(1)
    text = json.dumps(record(all_cases(networks), Path(hooks_file)))
    Path(path).write_bytes(gzip.compress(text.encode(), compresslevel=1))
