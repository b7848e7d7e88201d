"""The order of the passes."""

from weldnn.graph.ir import Graph
from weldnn.graph.lowering import Lowering
from weldnn.graph.passes.chains import form_chains
from weldnn.graph.passes.epilogues import fuse_epilogues
from weldnn.graph.passes.formulas import merge_formulas, spell_out_norms
from weldnn.graph.passes.tidy import drop_unused, fold_constants


def optimize(graph: Graph, plan: Lowering) -> Graph:
    graph = fold_constants(drop_unused(graph), plan)
    graph = drop_unused(fuse_epilogues(graph, plan.disabled))
    graph = fold_constants(spell_out_norms(graph), plan)
    if "fuse_elementwise" not in plan.disabled:
        graph = drop_unused(merge_formulas(graph))
    if "chains" not in plan.disabled:
        graph = form_chains(graph, plan)
    return graph
