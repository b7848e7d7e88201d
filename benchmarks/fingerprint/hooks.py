"""All that the fingerprint knows of the runtime's insides.

A commit is recorded with its own copy of this file, so the file changes together with the runtime.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np

from weldnn.api import norm_program
from weldnn.core.sizes.trace import SizeTrace
from weldnn.graph.plan import planner
from weldnn.jit import I64, Kernel, Value
from weldnn.jit.listing import writing
from weldnn.runtime import assembly, program
from weldnn.runtime.plan import FORWARD, PREPARE
from weldnn.runtime.regions import Storage

_STEP_PARAMETERS = 5


@contextmanager
def intercepting(on_run: Callable, on_trace: Callable) -> Iterator[None]:
    """Compile and run nothing.

    Each native call goes to `on_run(steps)` instead, and each trace of a general plan to
    `on_trace(trace, rows)`. Results that no kernel has written are zeros.
    """
    close, steps_by_words = SizeTrace.close, {}

    def assemble(drafts, preparations=(), **options):
        made = assembly.assemble(drafts, preparations, **options)
        steps = {name: [*draft.steps] for name, draft in drafts.items()}
        steps[PREPARE] = [step for _, part in preparations for step in part]
        steps_by_words[id(made.plan.words)] = made.plan.words, steps
        return made

    def run_at(self, addresses, phase=FORWARD, *_, steps=None, **__):
        every = steps_by_words[id(self.plan.words)][1][phase]
        on_run(every if steps is None else every[steps.start : steps.stop])

    def close_trace(self):
        on_trace(self, [*self.rows])
        close(self)

    code = mock.Mock(address=0)
    with (
        mock.patch.object(program.Program, "run_at", run_at),
        mock.patch.object(planner, "assemble", assemble),
        mock.patch.object(norm_program, "assemble", assemble),
        mock.patch.multiple(
            program, assemble=assemble, load_kernels=lambda kernels: [code] * len(kernels)
        ),
        mock.patch.object(SizeTrace, "close", close_trace),
        mock.patch.object(np, "empty", np.zeros),
    ):
        yield


def kernel_of(step) -> Callable:
    """The function that `@kernel` decorated."""
    return dict(step.source.constants).get("emit", step.source.emit)


def numbers_of(step) -> list:
    """Its arguments, its float state and how its work is cut. They are ints, or open sizes."""
    scratch = [buffer.nbytes for buffer in buffers_of(step) if buffer.storage is Storage.SCRATCH]
    work = step.items, step.grain, step.rounds, *map(len, step.bands)
    return [*step.words, int(step.flushes), *work, *scratch]


def buffers_of(step) -> list:
    return [buffer for _, buffer in step.buffers]


def constants_of(step) -> list[np.ndarray]:
    return [buffer.array for buffer in buffers_of(step) if buffer.array is not None]


def listing_of(source, target) -> str:
    """A kernel in LLVM's text, in which the parameters' names play no part."""
    parameters = [Value(I64, f"%p{i}") for i in range(_STEP_PARAMETERS)]
    with writing(target) as listing:
        source.emit(Kernel(), *parameters, **dict(source.constants))
        listing.do("ret i64 0")
    return listing.module([*map(str, parameters)])
