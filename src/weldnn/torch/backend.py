"""The backend: cuts Dynamo's graph at what must run as written, and compiles each stretch between.

A stretch is traced when it is called, for the shapes and the modes of that call.
"""

import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from weldnn.core.concurrency.collector import collector_paused
from weldnn.core.concurrency.lru import LruCache
from weldnn.torch import private
from weldnn.torch.capturing import report_fixed_sizes
from weldnn.torch.checkpointing import run_checkpointed
from weldnn.torch.forms import kind_of, numbers_of
from weldnn.torch.options import Options, parse_options
from weldnn.torch.report import fallback, record_fallbacks
from weldnn.torch.specialization import Specialization
from weldnn.torch.tracer import Tracer

_MOST_SHAPES, _MOST_BYTES = 64, 256 * 2**20
_MOST_FLOATS = _MOST_CUTS = 4
_PYTORCHS_MODULES = re.compile(r"(_?operator|builtins|math|torch(?!\._dynamo))\b")
_HAS_FUNCTIONAL_TWIN = {
    *("add_", "sub_", "mul_", "div_", "clamp_", "clip_", "sigmoid_", "tanh_"),
    *("relu_", "leaky_relu_", "elu_", "hardtanh_"),
    *("bernoulli_", "uniform_", "normal_", "floor_"),
}


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="weldnn")` calls. Every `mode` gives the same kernels."""
    private.try_graphs_in_order()
    report_fixed_sizes(graph)
    chosen = parse_options(options or {})._replace(is_dynamic=private.opens_all_sizes())
    return _cut(graph, chosen, _why_as_written)


class _Call(NamedTuple):
    """Comparing a call with the last one, in C++, is far quicker than making its key."""

    modes: Hashable
    guards: private.TensorGuards
    specialization: Specialization


class Stretch(torch.nn.Module):
    """Consecutive nodes of Dynamo's graph that a trace may be able to stand for."""

    def __init__(self, written: fx.GraphModule, options: Options) -> None:
        super().__init__()
        self._written, self._options = written, options
        self._specializations = LruCache(_MOST_SHAPES, _MOST_BYTES)
        self._tracer = Tracer(written, is_dynamic=options.is_dynamic)
        # Shapes share the stretches between cuts, and so those stretches' traces.
        self._cut_at = lru_cache(_MOST_CUTS)(partial(_cut_at, written, options))
        self._last: _Call | None = None
        self._floats: set[Hashable] = set()
        self._around_floats: Callable[..., Any] | None = None

    def forward(self, *arguments: Any) -> Any:
        if self._around_floats:
            return self._around_floats(*arguments)
        modes = _modes()
        if (last := self._last) and last.modes == modes and last.guards.check(*arguments):
            return last.specialization(*arguments)
        # Native code trusts the key, so Dynamo's guards are not relied on.
        key = (modes, *map(kind_of, arguments), *map(numbers_of, arguments))
        specialization = self._specializations.get(key, lambda: self._specialize(arguments))
        if specialization.takes_plain_tensors:
            guards = private.TensorGuards(
                *arguments, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
            self._last = _Call(modes, guards, specialization)
        return specialization(*arguments)

    def _specialize(self, arguments: Sequence[Any]) -> Specialization:
        self._floats.add(tuple(entry for entry in arguments if isinstance(entry, float)))
        if len(self._floats) > _MOST_FLOATS:  # a schedule, which would be traced without end
            self._around_floats = _cut(self._written, self._options, _why_not_constant)
        find_trace = partial(self._tracer.find, arguments, _modes())
        with collector_paused():
            return Specialization(self._written, arguments, self._options, find_trace, self._cut_at)


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), autocast, private.is_transformed()


def _why_as_written(node: fx.Node) -> str | None:
    """Why a node cannot be part of a trace, if it cannot."""
    while node.target is operator.getitem and _is_sequence(node.args[0]):
        node = node.all_input_nodes[0]
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if node.op == "call_module" or isinstance(node.target, private.HigherOrderOperator):
        return "it holds code of its own"
    if node.meta.get("example_value") is None:
        return "it is called for its effect"
    if name == "item" or "unbacked_bindings" in node.meta:
        return "a number or a shape depends on its data"
    if name == "_get_data_attr":
        return "autograd does not see it"
    if _may_have_own_gradient(node):
        return "it was allowed in the graph whole, and may have a gradient of its own"
    is_in_place = name.endswith("_") and not name.endswith("__")
    if "out" in node.kwargs or (is_in_place and name not in _HAS_FUNCTIONAL_TWIN):
        return "it writes in place"
    return None


def _may_have_own_gradient(node: fx.Node) -> bool:
    """A trace would lose the hooks that a user's function puts on its tensors."""
    results = private.tree_leaves(node.meta["example_value"])
    is_foreign = not _PYTORCHS_MODULES.match(getattr(node.target, "__module__", None) or "torch")
    return is_foreign and any(isinstance(y, Tensor) and y.requires_grad for y in results)


def _why_not_constant(node: fx.Node) -> str | None:
    examples = (source.meta.get("example_value") for source in node.all_input_nodes)
    varies = any(isinstance(example, float | torch.SymFloat) for example in examples)
    return "one of its numbers keeps changing" if varies else None


def _is_sequence(node: Any) -> Any:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("example_value"), tuple | list)


def _cut(
    module: fx.GraphModule, options: Options, why: Callable[[fx.Node], str | None]
) -> Callable[..., Any]:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    attributes = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.nodes
        if node.op in {"get_attr", "call_module"}
    }
    *nodes, output = (node for node in module.graph.nodes if not private.only_logs(node))
    given = [node for node in nodes if node.op in {"placeholder", "get_attr"}]
    copies.update((node, graph.node_copy(node)) for node in given)
    reasons = {node: why(node) for node in _with_fewest_cuts(nodes) if node not in copies}
    for is_traced, run in groupby(reasons, lambda node: not reasons[node]):
        if not is_traced:
            for node in run:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.target is private.tag_activation_checkpoint:
                    copies[node].target = _checkpointing(
                        attributes[node.all_input_nodes[0].target], options
                    )
            continue
        written, inputs, outputs = _extract(dict.fromkeys(run))
        attributes[name := f"weldnn_stretch_{len(attributes)}"] = Stretch(written, options)
        call = graph.call_module(name, tuple(copies[node] for node in inputs))
        for i, node in enumerate(outputs):
            copies[node] = graph.call_function(operator.getitem, (call, i))
    graph.node_copy(output, copies.__getitem__)
    forward = fx.GraphModule(attributes, graph).forward
    fallbacks = [
        fallback(node, reason)
        for node, reason in reasons.items()
        if reason and node.target not in {operator.getitem, private.tag_activation_checkpoint}
    ]

    def run_graph(*arguments: Any) -> Any:
        record_fallbacks(fallbacks)
        return forward(*arguments)

    return run_graph


def _cut_at(
    module: fx.GraphModule, options: Options, reasons: frozenset[tuple[fx.Node, str]]
) -> Callable[..., Any]:
    return _cut(module, options, dict(reasons).get)


def _checkpointing(body: fx.GraphModule, options: Options) -> Callable[..., Any]:
    compiled = _cut(body, options, _why_as_written)

    def checkpointed(*arguments: Any, **settings: Any) -> Any:
        return run_checkpointed(compiled, *arguments, **settings)

    return checkpointed


def _with_fewest_cuts(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Under `dynamic=True` each layer reads its floats from tensors, which can come first.

    `SyncBatchNorm`'s updates wait until the end, unless others read them.
    """
    floats = {read for node in nodes if private.is_wrapped_float(node) for read in node.users}
    first = {node for node in floats if node.target == "item"}
    tracking = {n for n in nodes if n.target is torch.ops.weldnn.track_statistics.default}
    written: Any = [x for node in tracking for x in private.tree_leaves(node.args[:2])]
    may_wait = all(tracking.issuperset(x.users) for x in written)
    return sorted(nodes, key=lambda node: (node not in first, may_wait and node in tracking))


def _extract(nodes: dict[fx.Node, None]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """These nodes as a module, with what they read from others and what others read of them."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inputs = [*{x: None for node in nodes for x in node.all_input_nodes if x not in nodes}]
    outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["example_value"] = node.meta.get("example_value")
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule({}, graph), inputs, outputs
