"""Runs kernels: regions of memory, steps over them, plans of steps, and a pool of threads."""

from weldnn.runtime.memory import empty
from weldnn.runtime.openmp import planning_target
from weldnn.runtime.program import Program
from weldnn.runtime.regions import Region, constant, external, external_like, scratch, temporary
from weldnn.runtime.steps import Step, Subroutine, fuse, kernel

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
