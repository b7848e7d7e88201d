"""The real plans of the benchmark's networks, for more threads than this machine has cores."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from unittest import mock

import weldnn
from benchmarks.harness.exports import export
from benchmarks.harness.pytorch import set_up
from weldnn.framework import segment
from weldnn.graph.plan.planner import load_graph
from weldnn.jit.host import active_target, using_target
from weldnn.runtime import Program

Planner = Callable[[int], Program]
"""Gives one graph's plan for so many threads."""


def planning_for(threads: int) -> AbstractContextManager[None]:
    """Without skipping: a simulated thread's inputs are stale, and lack a real run's zeros."""
    return using_target(active_target()._replace(threads=threads, skips_zeros=False))


def inference(network: str, batch: int) -> Planner:
    case = export(network, batch)
    model = weldnn.load(case.path, strict=True)

    def plan(threads: int) -> Program:
        with planning_for(threads):
            (part,) = model._parts({"x": case.x})
        return part.program

    return plan


def training(network: str, batch: int) -> Planner:
    """The forward and the backward pass. The loss and the optimizer are PyTorch's."""
    module, x = set_up("weldnn", network, batch)
    stopping = mock.patch.object(segment, "load_graph", side_effect=_TracedError)
    with stopping as spy, suppress(_TracedError):
        module.train()(x)
    arguments, options = spy.call_args

    def plan(threads: int) -> Program:
        with planning_for(threads):
            return load_graph(*arguments, **options)

    return plan


class _TracedError(Exception):
    """Ends a forward pass once its graph is known, since running it would take long."""
