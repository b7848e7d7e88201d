"""Gives a plan's kernels their machine code."""

import ctypes
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from weldnn.core.concurrency.imports import import_whole
from weldnn.core.system import system
from weldnn.jit.code import Code, Source
from weldnn.jit.compiler import load, load_routine, load_stored, loading_ahead
from weldnn.jit.host import active_target
from weldnn.runtime.pool import Execute, pool, worker_code

_PROGRESS_DELAY = 0.5  # seconds


def load_kernels(kernels: Any) -> list[Code]:
    """From sources or `StoredCode`. What has to be compiled is, on as many threads as may run."""
    if kernels and not isinstance(kernels[0], Source):
        return load_stored(kernels)
    target, helpers = active_target(), min(pool.allowed_threads(), system.allowed_cpus()) - 1
    with loading_ahead(kernels, target, helpers):
        native_entry()  # a first run needs these too, so they compile beside the kernels
        if helpers:
            worker_code()
        return [load(source, target) for source in _with_progress(kernels)]


@cache
def native_entry() -> Execute:
    code = load_routine("weldnn.runtime.entry", "run_phase")
    entry: Execute = code.function(ctypes.c_int64, ctypes.c_char_p)
    return entry


def _with_progress(sources: Sequence[Source]) -> Iterator[Source]:
    """Show a bar on a terminal once loading proves slow, and spare quick loads the import."""
    started, left = time.monotonic(), iter(sources)
    for done, source in enumerate(left, 1):
        yield source
        if time.monotonic() - started > _PROGRESS_DELAY and sys.stderr and sys.stderr.isatty():
            import_whole("tqdm")
            from tqdm import tqdm

            yield from tqdm(
                left, "Compiling", len(sources), initial=done, unit="kernel", leave=False
            )
