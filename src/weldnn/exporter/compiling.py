"""Compiles many kernels to object files, for any target."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tqdm import tqdm

from weldnn.core.system import system
from weldnn.core.target import Target
from weldnn.jit.code import Source
from weldnn.jit.compiler import object_file
from weldnn.jit.llvm_access import COMPILER_SLOTS


def object_files(sources: Iterable[Source], target: Target) -> dict[Source, bytes]:
    """On several threads, and with a bar on a terminal if that is slow."""
    unique = [*dict.fromkeys(sources)]
    threads = ThreadPoolExecutor(min(COMPILER_SLOTS, system.usable_cpus()))
    try:
        images = threads.map(partial(object_file, target=target), unique)
        bar = tqdm(images, "Compiling", len(unique), False, unit="kernel", disable=None, delay=0.5)
        return dict(zip(unique, bar, strict=True))
    finally:
        threads.shutdown(cancel_futures=True)
