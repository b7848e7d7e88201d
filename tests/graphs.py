"""Runs graphs both ways, as a plan and by definition."""

import numpy as np
from support import assert_close, guarded

from weldnn.graph.ir import Graph, Value
from weldnn.graph.plan.planner import load_graph
from weldnn.runtime.regions import strides_in_order


def laid_out(array, order):
    """The same values between guard pages, with their axes lying in `order`."""
    return guarded(array.transpose(order)).transpose(np.argsort(order))


def channels_last(array):
    return laid_out(array, (0, *range(2, array.ndim), 1))


def graph_of(build, *arrays):
    """`build` is an operation, or a function of a graph and its inputs that gives the outputs."""
    graph = Graph([Value(array.shape, array.dtype) for array in arrays])
    made = build(graph, *graph.inputs) if callable(build) else graph.add(build, *graph.inputs)
    graph.outputs = made if isinstance(made, list) else [made]
    return graph


def plan_for(graph, *arrays, disable=(), output_orders=(), **options):
    if output_orders:
        shapes = [value.shape for value in graph.outputs]
        options["output_strides"] = [*map(strides_in_order, shapes, output_orders)]
    strides = [tuple(stride // array.itemsize for stride in array.strides) for array in arrays]
    return load_graph(graph, input_strides=strides, disabled=frozenset(disable), **options)


def run(build, *arrays, **options):
    return plan_for(graph_of(build, *arrays), *arrays, **options).run(*arrays)[0]


def check(build, *arrays, tolerance=2e-5, **options):
    """Compare the plan's results with the definition's, and return the plan."""
    graph = graph_of(build, *arrays)
    plan, known = plan_for(graph, *arrays, **options), graph.evaluate(*arrays)
    for value, actual in zip(graph.outputs, plan.run(*arrays), strict=True):
        assert_close(actual, known[value], tolerance)
    return plan


def kernels(program):
    return [entry.kernel for entry in program.plan.entries]
