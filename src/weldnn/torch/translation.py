"""Builds weldnn's graph from ATen nodes, and tells which nodes it cannot take."""

import operator
from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import WeldnnError
from weldnn.core.sizes.trace import attributing
from weldnn.graph.autodiff.joint import differentiate
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.conv import Convolution
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.passes.bfloat16 import NARROW
from weldnn.graph.passes.training import fuse_norms
from weldnn.torch.aten import PRODUCTS, SYNC_NORM, TRANSLATORS
from weldnn.torch.aten.arguments import UnsupportedError
from weldnn.torch.forms import DTYPES, INPUT_DTYPES, Form, Sizes
from weldnn.torch.report import LACKING, described, operator_name, path

aten = torch.ops.aten
_CAST, _COPY = aten._to_copy.default, aten.clone.default
_WIDENING = {str(_CAST), *(f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div"))}
"""The operators that convert bytes to their result's type, if that is a float."""


class Translation:
    """A graph that grows as ATen nodes are added to it.

    `views` are translated when they are read. Any other node that was not added is an input.

    Only inputs and outputs are bfloat16. Inside, that type permits products in it, and the passes
    choose which tensors to store so.
    """

    def __init__(self, sizes: Sizes, views: Collection[fx.Node] = ()) -> None:
        self.graph = Graph()
        self.inputs: list[fx.Node] = []
        self._sizes, self._views = sizes, views
        self._values: dict[fx.Node, Any] = {}

    def value(self, node: fx.Node) -> Any:
        for missing in unmade(node, self._values, self._views):
            if missing in self._views:
                self.add(missing)
            else:
                self._add_input(missing)
        return self._values[node]

    def give(self, nodes: Iterable[fx.Node]) -> None:
        """Make these nodes the graph's outputs."""
        for node in nodes:
            if (y := self.value(node)) is None:
                raise UnsupportedError("one of its side results is used")
            self.graph.outputs.append(self._cast(NARROW, y, node))

    def add(self, node: fx.Node) -> None:
        args: Any = fx.map_arg(self._sizes.fill(node.args), self.value)
        kwargs: Any = fx.map_arg(self._sizes.fill(node.kwargs), self.value)
        g, first = Composer(self.graph, path(node)), len(self.graph.nodes)
        if node.target is operator.getitem:
            self._values[node] = operator.getitem(*args)
        elif node.target is _CAST:
            rounding = _rounding(node)
            self._values[node] = g.apply(rounding, *args) if rounding else args[0]
        else:
            with attributing(described(node)):
                self._values[node] = TRANSLATORS[operator_name(node)](g, *args, **kwargs)
        for added in self.graph.nodes[first:]:
            if isinstance(added.op, Convolution) and _dtype(node) == torch.bfloat16:
                added.op = added.op.in_bfloat16()

    @property
    def nodes(self) -> list[fx.Node]:
        """The ATen nodes that have been translated, views included."""
        inputs = set(self.inputs)
        return [node for node in self._values if node not in inputs]

    def check(self, active: Collection[fx.Node]) -> None:
        """Raises WeldnnError unless it has eager mode's shapes, and all gradients that it needs."""
        if wanted := [i for i, source in enumerate(self.inputs) if source in active]:
            differentiate(fuse_norms(self.graph, frozenset()), wanted)
        for node, value in self._values.items():
            if isinstance(value, Value) and value.shape != self._sizes.shape(node):
                raise UnsupportedError("weldnn would give it another shape")

    def _add_input(self, node: fx.Node) -> None:
        x = Value(self._sizes.shape(node), INPUT_DTYPES[_dtype(node)], path(node))
        self.inputs.append(node)
        self.graph.inputs.append(x)
        self._values[node] = Composer(self.graph, path(node)).cast(x, FLOAT32)

    def _cast(self, op: Elementwise, x: Value, node: fx.Node) -> Value:
        return self.graph.add(op, x, name=path(node)) if _dtype(node) == torch.bfloat16 else x


def _dtype(node: fx.Node) -> Any:
    return node.meta["val"].dtype


def _rounding(cast: fx.Node) -> str | None:
    """The elementwise function that stands for a cast, or None if it needs none.

    A product rounds its operands itself, if it gains by that. A norm takes either type.
    """
    (source,) = cast.all_input_nodes
    before = source.all_input_nodes if source.target is operator.getitem else []
    is_norms = any(operator_name(node) == SYNC_NORM for node in (*before, *cast.users))
    if _dtype(cast) == _dtype(source) or (is_norms and len(before or cast.users) == 1):
        return None
    if _dtype(cast) == torch.float32:
        return "keep_float32"
    readers = [*cast.users]
    for reader in readers:
        if reader.target is not _CAST and (is_view(reader) or reader.target is _COPY):
            readers += reader.users
        elif operator_name(reader) not in PRODUCTS:
            return "round_to_bfloat16"
    return None


def unmade(
    node: fx.Node, made: Container[fx.Node], through: Container[fx.Node] | None = None
) -> Iterator[fx.Node]:
    """Yield the node's ancestors that are not in `made`, inputs first, and then the node.

    The caller adds each to `made`. With `through`, only the inputs of those nodes are followed.
    """
    pending = [node]
    while pending:
        sources = pending[-1].all_input_nodes if through is None or pending[-1] in through else []
        if pending[-1] in made:
            pending.pop()
        elif missing := [source for source in sources if source not in made]:
            pending += reversed(missing)
        else:
            yield pending.pop()


def is_view(node: fx.Node) -> bool:
    """Casts count as views, so that a weight's cast stays beside the layer that reads it."""
    is_known = operator_name(node) in TRANSLATORS
    return node.target is _CAST or (is_known and bool(getattr(node.target, "is_view", False)))


def why_unsupported(node: fx.Node, active: Collection[fx.Node], sizes: Sizes) -> str | None:
    """Why weldnn cannot take this node, or None if it can. `active` nodes require gradients."""
    is_known = operator_name(node) in TRANSLATORS or node.target is _CAST
    if not is_known or torch.Tag.inplace_view in node.target.tags:  # type: ignore[union-attr]
        return LACKING
    if operator_name(node) == "aten.clamp.default" and node in active:
        return "weldnn's clip passes no gradient at its bounds"
    if operator_name(node) == SYNC_NORM and node not in active:
        return "it takes no gradient, and only a training plan can pause for other processes"
    used = [*node.users] if isinstance(node.meta["val"], tuple | list) else [node]
    for operand in (*node.all_input_nodes, *used[:1]):
        may_be_bytes = operand not in used and operator_name(node) in _WIDENING
        if reason := _why_not_taken(
            sizes.result(operand), INPUT_DTYPES if may_be_bytes else DTYPES
        ):
            return reason
    if operator_name(node) in PRODUCTS and len({*map(_dtype, node.all_input_nodes)}) > 1:
        return "its operands' dtypes differ"
    trial = Translation(sizes)
    try:
        for part in dict.fromkeys([node, *used]):
            trial.add(part)
        trial.give(used)
        trial.check(active)
    except WeldnnError as error:
        return str(error)
    return None


def _why_not_taken(x: object, dtypes: Container[torch.dtype]) -> str | None:
    if not isinstance(x, Form) or x.strides is None:
        return "an operand is not a dense tensor"
    if x.device.type != "cpu":
        return f"its device is {x.device.type}"
    if x.dtype not in dtypes:
        return f"its dtype is {str(x.dtype).removeprefix('torch.')}"
    return "a tensor is empty" if 0 in x.shape else None
