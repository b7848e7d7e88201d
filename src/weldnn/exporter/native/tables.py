"""Puts an export's plans and kernels into a block, with the tables that `layout.py` describes."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from weldnn.api.functions.digest import digests_of
from weldnn.core.sizes.size import Opcode
from weldnn.core.target import CACHE_LINE, GENERIC, Target
from weldnn.exporter.compiling import object_files
from weldnn.exporter.coverage import Coverage
from weldnn.exporter.interface import Status
from weldnn.exporter.native.compact import compacted
from weldnn.exporter.native.layout import Check, Contents, PlanRow, Table, TensorRow
from weldnn.exporter.shapes import Open
from weldnn.exporter.weights import Weights
from weldnn.jit.code import Source
from weldnn.jit.linker import Linker
from weldnn.kernels.reduce.digest import digest_steps
from weldnn.runtime import executor, external
from weldnn.runtime.assembly import Draft, Port, assemble
from weldnn.runtime.entry import run_phase
from weldnn.runtime.plan import FORWARD, OpenSize, Plan
from weldnn.runtime.words import HEADER

_ROUTINES = Source(run_phase), Source(executor.serve), Source(executor.dismiss)


def baseline(target: Target) -> Target:
    """For code that has to run on every processor of the target's architecture."""
    return GENERIC._replace(triple=target.triple)


def fill_block(block: Linker, coverage: Coverage, weights: Weights, target: Target) -> Contents:
    plans, shapes = [covering.assembly.plan for covering in coverage.plans], coverage.shapes
    entry, serve, dismiss = _add_code(block, _ROUTINES, baseline(target)).values()
    kernels = _add_code(block, (s for plan in plans for s in _forward_kernels(plan)), target)
    faults = [*dict.fromkeys(message for plan in plans for message in plan.faults)]
    code, buffers, choices = list[int](), list[int](), list[list[int]]()
    words = [_words_for(plan, shapes.symbols) for plan in plans]
    for number, plan in enumerate(plans):
        phase, constants = plan.phases[FORWARD], weights.constants[number]
        row = PlanRow(
            words=sum(map(len, words[:number])),
            statuses=_add_words(block, [Status.BAD_DATA - faults.index(f) for f in plan.faults]),
            shapes=_add_words(block, [_size(size) for slot in phase.slots for size in slot.shape]),
            code=len(code),
            constants=len(buffers),
            prepared=len(buffers) + len(constants),
            arena_bytes=_size(phase.arena_bytes),
            scratch_bytes=_size(phase.scratch_bytes),
            is_shared=plan.is_worth_sharing,
        )
        code += (kernels[source] for source in _forward_kernels(plan))
        buffers += *constants, *weights.prepared[number]
        offset, boxes = _add_words(block, row), coverage.plans[number].boxes
        choices += [[offset, *(values[end] for values in box for end in (0, -1))] for box in boxes]

    start = block.append(compact := b"".join(map(compacted, words)), 1)
    return Contents(
        run_phase=entry,
        serve=serve,
        dismiss=dismiss,
        ranges=tuple(size.values for size in shapes.open),
        choices=_add_table(block, choices),
        inputs=len(shapes.inputs),
        tensors=_add_tensors(block, coverage),
        code=_add_table(block, code),
        buffers=_add_table(block, buffers),
        compact_plans=range(start, start + len(compact)),
        plan_words=sum(map(len, words)),
        sized_words=max(int(own[HEADER.words] + own[HEADER.rows]) for own in words),
        faults=max(len(plan.faults) for plan in plans),
        messages=tuple(re.sub("(:|, got)$", "", text) for text in faults),  # no number follows
        weights_bytes=weights.contents.size,
        counters=weights.counters,
        unseeded=weights.unseeded,
        check=_add_check(block, weights, target),
    )


def _forward_kernels(plan: Plan) -> Sequence[Any]:
    """They are numbered before those that only pack weights."""
    return plan.kernels[: len(plan.phases[FORWARD].kernels)]


def _words_for(plan: Plan, symbols: Sequence[int | Open]) -> Any:
    """The plan's words, whose arithmetic now starts from the sizes that a C caller brings."""
    words = np.frombuffer(plan.words, np.int64).copy()
    for row in words[words[HEADER.words] :][: 3 * words[HEADER.rows]].reshape(-1, 3):
        if row[0] == Opcode.SYMBOL:
            size = symbols[row[1]]
            row[:2] = (
                (Opcode.SYMBOL, size.number) if isinstance(size, Open) else (Opcode.NUMBER, size)
            )
    return words


def _size(size: int | OpenSize) -> int:
    return ~size.row if isinstance(size, OpenSize) else size


def _add_tensors(block: Linker, coverage: Coverage) -> Table:
    rows, first_size = [], 0
    slots = coverage.plans[0].slots
    for info, slot in zip([*coverage.shapes.inputs, *coverage.outputs], slots, strict=True):
        name, type_ = (
            block.append(text.encode(errors="backslashreplace") + b"\0", 1)
            for text in (info.name, slot.dtype.name)
        )
        rows.append(TensorRow(name, type_, slot.dtype.itemsize, len(slot.shape), first_size))
        first_size += len(slot.shape)
    return _add_table(block, rows)


def _add_check(block: Linker, weights: Weights, target: Target) -> Check:
    numbers = weights.contents.view(np.float32)
    file = external(numbers.shape)
    steps, digests = digest_steps([file])
    assembly: Any = assemble({FORWARD: Draft(steps, [Port(file), Port(digests)])})
    (kernel,) = _add_code(block, assembly.plan.kernels, target).values()
    (keys,) = assembly.constants
    return Check(
        block.append(assembly.plan.words, CACHE_LINE),
        kernel,
        block.append(keys.tobytes(), CACHE_LINE),
        _add_table(block, np.frombuffer(digests_of(numbers), np.int64)),
    )


def _add_code(block: Linker, sources: Iterable[Source], target: Target) -> dict[Source, int]:
    images = object_files(sources, target)
    return {source: block.add_object(image) for source, image in images.items()}


def _add_words(block: Linker, words: Any) -> int:
    return block.append(np.asarray(words, np.int64).tobytes(), CACHE_LINE)


def _add_table(block: Linker, rows: Any) -> Table:
    """A row is a sequence of words, or a single one."""
    return Table(_add_words(block, rows), len(rows), math.prod(np.shape(rows)[1:]))
