"""The order of the passes."""

from weldnn.graph.ir import Graph
from weldnn.graph.lowering import Lowering
from weldnn.graph.passes.activations import recognize_activations
from weldnn.graph.passes.attention import recognize_attention
from weldnn.graph.passes.bfloat16 import store_in_bfloat16
from weldnn.graph.passes.chains import form_chains
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.dead_code import drop_unused
from weldnn.graph.passes.denormals import permit_flushing
from weldnn.graph.passes.epilogues import fuse_epilogues
from weldnn.graph.passes.filters import restrict_algorithms
from weldnn.graph.passes.formulas import merge_formulas, norms_to_formulas, simplify_powers
from weldnn.graph.passes.geometry import reshape_layers
from weldnn.graph.passes.layer_norms import recognize_layer_norms
from weldnn.graph.passes.learning import mark_learning
from weldnn.graph.passes.norms import fuse_gradient_gates, recompute_norms
from weldnn.graph.passes.quantized.requantization import (
    conversions_to_formulas,
    fuse_requantization,
)
from weldnn.graph.passes.quantized.storage import QUANTIZED, run_on_integers
from weldnn.graph.passes.quantized.tables import replace_by_tables
from weldnn.graph.passes.rewrite import contains
from weldnn.graph.passes.scales import fold_scales_forward
from weldnn.graph.passes.schedules import choose_schedules
from weldnn.graph.passes.slicing import form_sliced_groups
from weldnn.graph.passes.views import move_views, rejoin_slices
from weldnn.graph.passes.winograd_groups import group_around_winograd
from weldnn.graph.passes.zeros import expect_zeros


def optimize(graph: Graph, plan: Lowering) -> Graph:
    """The graph after all passes that are not disabled, with its schedules chosen."""
    constants = Constants(plan.derive)
    graph = constants.fold(drop_unused(graph))
    graph = constants.fold(move_views(simplify_powers(graph)))
    is_quantized = contains(graph, QUANTIZED)
    if is_quantized:
        graph = constants.fold(run_on_integers(graph, plan, constants))
    if "fuse_attention" not in plan.disabled:
        graph = recognize_attention(graph)
    if "fuse_elementwise" not in plan.disabled:
        graph = constants.fold(recognize_layer_norms(graph))
    graph = restrict_algorithms(graph, plan)
    if "fuse_activation" not in plan.disabled:
        graph = recognize_activations(graph)
    graph = fuse_epilogues(graph, plan.disabled, constants)
    if is_quantized:
        if "integers" not in plan.disabled:
            graph = replace_by_tables(graph)
        graph = conversions_to_formulas(fuse_requantization(graph, plan.disabled, constants))
    if "reshape_layers" not in plan.disabled:
        graph = reshape_layers(graph, plan.target, constants)
    if "concat_in_place" not in plan.disabled:
        graph = rejoin_slices(graph)
    if "fold_norm" not in plan.disabled:
        graph = fold_scales_forward(graph, constants)
    graph = constants.fold(norms_to_formulas(graph))
    if "fuse_elementwise" not in plan.disabled:
        graph = merge_formulas(graph)
    if "recompute" not in plan.disabled:
        graph = recompute_norms(graph)
    if plan.target.gains_by_skipping:
        graph = expect_zeros(graph)
    if plan.target.costs.adds_beside_fma:
        graph = mark_learning(graph)
    graph = store_in_bfloat16(choose_schedules(permit_flushing(graph), plan))
    if "fuse_training" not in plan.disabled:
        graph = form_sliced_groups(fuse_gradient_gates(graph), plan)
    graph = group_around_winograd(graph, plan)
    if "chains" not in plan.disabled:
        graph = form_chains(graph, plan)
    return graph
