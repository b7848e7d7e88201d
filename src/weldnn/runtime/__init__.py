"""Runs kernels: regions of memory, steps over them, plans of steps, and a pool of threads."""

from typing import TYPE_CHECKING

from weldnn.core.concurrency.imports import lazy_exports
from weldnn.runtime.memory import empty
from weldnn.runtime.openmp import planning_target
from weldnn.runtime.program import Program
from weldnn.runtime.regions import Region, constant, external, external_like, scratch, temporary

if TYPE_CHECKING:
    from weldnn.runtime.steps import Step, Subroutine, fuse, kernel
else:  # they need the kernel language, which a saved plan does not
    __getattr__ = lazy_exports(__name__, "steps")

__all__ = [
    "Program",
    "Region",
    "Step",
    "Subroutine",
    "constant",
    "empty",
    "external",
    "external_like",
    "fuse",
    "kernel",
    "planning_target",
    "scratch",
    "temporary",
]
