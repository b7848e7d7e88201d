"""The kernel language, and the only package that talks to LLVM.

A kernel is a Python function that runs once, to write the machine code. Python's own `for` and
`if` act at that time: they unroll and specialize. `k.loop` and `k.when` act when the kernel runs.
"""

# mypy: implicit-reexport

from typing import TYPE_CHECKING

from weldnn.core.concurrency.imports import lazy_exports

if TYPE_CHECKING:
    from weldnn.jit.language import *  # noqa: F403
else:  # loading code from the disk cache needs none of it
    __getattr__ = lazy_exports(__name__, "language")
