"""What `rewrite` does with each kind of answer from a rule."""

from dataclasses import replace

import numpy as np
from graphs import graph_of

from weldnn.graph.ir import constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Transpose
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.rewrite import Dataflow, rewrite

X = np.array([[1, -2], [-3, 4]], np.float32)
NEGATIVE, ABS, ADD = Elementwise.of("negative"), Elementwise.of("abs"), Elementwise.of("add", 2)
FLIP = Transpose((1, 0))


def line_of(*ops):
    def build(graph, x):
        for op in ops:
            x = graph.add(op, x)
        return x

    return graph_of(build, X)


def ops_of(graph):
    return [node.op for node in graph.nodes]


def result_of(graph):
    return graph.evaluate(X)[graph.outputs[0]]


def test_a_rule_sees_only_its_type_of_node():
    graph, seen = line_of(ABS, FLIP, NEGATIVE), []
    assert rewrite(graph, lambda _, node: seen.append(node.op), Elementwise) is graph
    assert seen == [ABS, NEGATIVE]


def test_a_replaced_node_leaves_no_unused_producer():
    def skip_negation(new, node):
        earlier = new.producer(node.operands[0])
        return replace(node, inputs=earlier.inputs) if node.op == ABS else None

    graph = line_of(FLIP, NEGATIVE, ABS)
    assert ops_of(rewrite(graph, skip_negation)) == [FLIP, ABS]
    assert ops_of(graph) == [FLIP, NEGATIVE, ABS]


def test_returned_values_reach_later_nodes_and_the_outputs():
    graph = rewrite(line_of(FLIP, ABS, FLIP), lambda _, node: node.inputs, Transpose)
    assert ops_of(graph) == [ABS]
    np.testing.assert_array_equal(result_of(graph), abs(X))


def test_added_nodes_fold_where_they_read_only_constants():
    def subtract_one(new, node):
        minus_one = new.add(NEGATIVE, constant_value(np.ones((), np.float32)))
        return (new.add(ADD, node.operands[0], minus_one),)

    assert ops_of(rewrite(line_of(ABS), subtract_one)) == [NEGATIVE, ADD]
    graph = rewrite(line_of(ABS), subtract_one, fold=Constants().compute)
    assert ops_of(graph) == [ADD]
    np.testing.assert_array_equal(result_of(graph), X - 1)


def test_the_producer_of_an_output_that_is_also_read_is_not_fusable():
    graph = line_of(FLIP, ABS)
    flip = graph.nodes[0]
    assert Dataflow(graph).fusable_producer(flip.output) is flip
    graph.outputs.append(flip.output)
    assert Dataflow(graph).fusable_producer(flip.output) is None
