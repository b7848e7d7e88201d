"""From a stretch of Dynamo's graph to the ATen operators that eager mode would run for it.

The stretch runs on fake tensors, in the caller's gradient mode, and what reaches the dispatcher
below autograd is recorded. Each such operator has its own derivative, so running the record gives
eager mode's gradients. A call is refused wherever it does something that the record cannot show.
"""

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from weldnn.torch import private
from weldnn.torch.forms import Form, Sizes
from weldnn.torch.report import described, is_in_place
from weldnn.torch.strides import Answers, is_dense, run_with_eager_strides
from weldnn.torch.symbols import STAND_INS, Resized, Symbols

aten = torch.ops.aten
_WRITES_SHARED = "it writes to memory that another tensor shares"
_FORM_ALONE = {
    getattr(aten, name).default for name in ("new_empty", "empty_like", "rand_like", "randn_like")
}
_OWN_GRADIENT = "it has a gradient of its own"


class Input(NamedTuple):
    """A result that is the tensor at this position among the inputs, and no copy of it."""

    position: int


class Trace(NamedTuple):
    graph: fx.Graph
    """From the input tensors, to the new values of `mutated` and then the computed results.

    No node changes another's value: an in-place operator stands for its work on a copy. The
    `val` in a node's `meta` is its result, with a `Form` for each tensor.
    """
    constants: dict[str, Tensor]
    active: set[fx.Node]
    """The nodes that require gradients."""
    exposed: set[fx.Node]
    """The nodes whose memory the caller can write to later: inputs, results and their aliases.

    A `mutated` input is not among them, since a pass with gradients works on a copy of it.
    """
    mutated: list[int]
    statistics: set[int]
    """Those of `mutated` that only batch norms change, which autograd is not told of."""
    repeated: set[int]
    """Those of `mutated` that change before autograd's last saving, where checkpointing stops."""
    writers: dict[fx.Node, str]
    """Calls that change `mutated`. They must run as written if two inputs share memory."""
    results: list[Any]
    """Flattened. `Tensor`, the class, stands for the next computed one."""
    structure: private.TreeSpec
    refused: dict[fx.Node, str]
    """The stretch's calls that must run as written, and why. With any, the rest is of no use."""
    pinned_by: Sequence[str] = ()
    """The calls in which PyTorch has fixed a symbol."""

    def results_at(self, sizes: Sizes) -> list[Any]:
        return [*map(sizes.fill, self.results)]


def trace(
    written: fx.GraphModule, arguments: Sequence[Any], symbols: Symbols | None = None
) -> Trace:
    leaves, structure = private.tree_flatten(arguments)
    recorder = _Recorder(torch.is_grad_enabled())
    with (
        private.without_dispatch_modes(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False),
        torch.set_grad_enabled(recorder.has_gradients),
        saved_tensors_hooks(recorder.note_saving, lambda _: torch.empty(0)),  # not the caller's
        private.fake_mode(symbols.environment if symbols else None),
    ):
        leaves = [recorder.add_input(x) if isinstance(x, Tensor | Resized) else x for x in leaves]
        with recorder:
            caller = _Caller(written, recorder, symbols)
            results = caller.run(*private.tree_unflatten(leaves, structure))
    traced = recorder.finish(results)._replace(pinned_by=caller.pinned_by)
    return _without_fakes(traced, symbols.opened if symbols else lambda number: number)


class _Recorder(private.TorchDispatchMode):
    def __init__(self, has_gradients: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_gradients = has_gradients
        self.call: Any = None
        """The node of Dynamo's graph that is running."""
        self._graph, self._constants = fx.Graph(), dict[str, Tensor]()
        self._inputs: dict[Tensor, int] = {}
        self._nodes: dict[Tensor, fx.Node] = {}
        self._active: set[fx.Node] = set()
        self._aliases: dict[Any, set[Tensor]] = defaultdict(set)
        self._stale: dict[Tensor, fx.Node] = {}
        """Tensors that changed through an alias, with the call that did it."""
        self._writers: dict[Any, fx.Node] = {}
        self._changed_before_saving: set[Any] = set()
        self._changed_openly: set[Tensor] = set()
        self._refused: dict[fx.Node, str] = {}
        self._answers: Answers = {}

    def add_input(self, given: Tensor | Resized) -> Tensor:
        if isinstance(given, Tensor):
            given = Resized(given, given.shape, given.stride())
        x, layout = given.tensor, (given.shape, given.strides)
        make = partial(torch.empty_strided, *layout, dtype=x.dtype, device=x.device)
        fake: Tensor = make(requires_grad=x.requires_grad)
        if self.has_gradients and not x.is_leaf:
            fake = _Computed.apply(make, fake)  # type: ignore[no-untyped-call]
        self._inputs[fake] = len(self._inputs)
        self._bind(fake, self._graph.placeholder(f"input_{len(self._inputs)}"))
        return fake

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a question about a fake tensor
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # `torch.tensor`
            self._constants[name := f"constant_{len(self._constants)}"] = args[0]
            self._bind(args[0], self._graph.get_attr(name))
            op = aten.lift_fresh_copy.default
        if op is aten.native_batch_norm.default:
            return self._batch_norm(*args)
        if not (written := private.written_arguments(op)):
            return self._record(op, args, kwargs)
        reshapes_input = torch.Tag.inplace_view in op.tags and args[0] in self._inputs
        if written != [0] or not is_in_place(op) or not is_dense(args[0]) or reshapes_input:
            self._refused[self.call] = "it writes in place"
            return self._record(op, args, kwargs)
        self._changed_openly.add(args[0])
        self._nodes[args[0]].meta["val"] = args[0].detach()  # its shape may change
        result = self._record(op, args, kwargs)
        self._note_change(args[0])
        return result

    def _batch_norm(self, *args: Any) -> Any:
        """It changes the running statistics without declaring so, and has forms that do not."""
        operands, running, (training, *rest) = args[:3], args[3:5], args[5:]
        if all(x is None for x in running):
            op = aten._native_batch_norm_legit.no_stats
            return self._record(op, (*operands, training, *rest), {})
        if not training:
            op = aten._native_batch_norm_legit_no_training.default
            return self._record(op, (*operands, *running, *rest), {})
        results = self._record(aten._native_batch_norm_legit_functional.default, args, {})
        for old, new in zip(running, results[3:], strict=True):
            self._nodes[old] = self._nodes[new]
            self._note_change(old)
        return results[:3]

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        operands = _tensors((args, kwargs))
        node = _add_call(self._graph, op, *fx.node.map_aggregate((args, kwargs), self._read))
        node.meta["nn_module_stack"] = self.call.meta.get("nn_module_stack", {})
        # What follows counts only if the node is used: autograd makes views of its own.
        node.meta["refused"] = {
            self._stale[x]: _WRITES_SHARED for x in operands if x in self._stale
        }
        if torch.is_grad_enabled() != self.has_gradients and op.namespace != "weldnn":
            node.meta["refused"][self.call] = _OWN_GRADIENT
        result = node.meta["val"] = run_with_eager_strides(node, args, kwargs, self._answers)
        if isinstance(result, Tensor):
            self._bind(result, node)
        elif isinstance(result, tuple | list):
            for i, part in enumerate(result):
                if isinstance(part, Tensor):
                    self._bind(part, self._graph.call_function(operator.getitem, (node, i)))
        return result

    def _bind(self, x: Tensor, node: fx.Node) -> None:
        self._nodes[x], node.meta["val"] = node, x
        self._aliases[_memory(x)].add(x)

    def _read(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if self.has_gradients and x.requires_grad:  # autograd has had its say by now
            self._active.add(self._nodes[x])
        return self._nodes[x]

    def _note_change(self, x: Tensor) -> None:
        self._writers[_memory(x)] = self.call
        self._stale |= dict.fromkeys(self._aliases[_memory(x)] - {x}, self.call)

    def note_saving(self, _: Tensor) -> None:
        self._changed_before_saving.update(self._writers)

    def finish(self, returned: Any) -> Trace:
        results, structure = private.tree_flatten(returned)
        computed = [x for x in _tensors(results) if x not in self._inputs]
        mutated = [x for x in self._inputs if _memory(x) in self._writers]
        outputs = [*mutated, *computed]
        self._graph.output(tuple(map(self._read, outputs)))
        self._refused |= {self._stale[x]: _WRITES_SHARED for x in outputs if x in self._stale}
        for x in mutated:  # it is copied back at the end, too late for views and for autograd
            is_viewed = not self._aliases[_memory(x)].isdisjoint(computed)
            if is_viewed or self._nodes[x] in self._active:
                self._refused[self._writers[_memory(x)]] = "it writes to an input"
        self._graph.eliminate_dead_code(_has_effect)
        for node in self._graph.nodes:
            self._refused |= node.meta.get("refused", {})
            if node.target is operator.getitem and node in self._active:
                self._active.update(node.all_input_nodes)
        _drop_whole_slices(self._graph)
        _splits_to_slices(self._graph)
        _free_from_models(self._graph)
        _restriding_to_aliases(self._graph)
        callers = {*map(_memory, (*self._inputs, *computed))}.difference(map(_memory, mutated))
        values = {node: node.meta.get("val") for node in self._graph.nodes}
        return Trace(
            self._graph,
            self._constants,
            self._active,
            {node for node, x in values.items() if isinstance(x, Tensor) and _memory(x) in callers},
            [self._inputs[x] for x in mutated],
            {self._inputs[x] for x in mutated if x not in self._changed_openly},
            {self._inputs[x] for x in mutated if _memory(x) in self._changed_before_saving},
            {self._writers[_memory(x)]: _WRITES_SHARED for x in mutated},
            [self._stand_in(x) if isinstance(x, Tensor) else x for x in results],
            structure,
            self._refused,
        )

    def _stand_in(self, x: Tensor) -> Any:
        return Input(self._inputs[x]) if x in self._inputs else Tensor


class _Computed(torch.autograd.Function):
    """Makes a tensor that requires a gradient and, being no leaf, may be written to."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], leaf: Tensor) -> Tensor:
        return make()


class _Caller(fx.Interpreter):
    def __init__(
        self, written: fx.GraphModule, recorder: _Recorder, symbols: Symbols | None
    ) -> None:
        super().__init__(written)
        self.extra_traceback = False
        self.pinned_by: list[str] = []
        self._recorder, self._symbols, self._fixed = recorder, symbols, 0
        self._stand_ins: Any = STAND_INS if symbols else {}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._stand_ins.get(target, target)(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.call = n
        result = super().run_node(n)
        if (
            self._symbols
            and (fixed := private.count_fixed(self._symbols.environment)) > self._fixed
        ):
            self._fixed = fixed
            self.pinned_by.append(f"PyTorch's {described(n)}")
        return result


def _without_fakes(traced: Trace, opened: Callable[[Any], Any]) -> Trace:
    """Forms take the place of fake tensors, and `opened` says what takes that of a number."""

    def kept(x: Any) -> Any:
        x = Form.of(x) if isinstance(x, Tensor) else x
        if not isinstance(x, Form):
            return opened(x)
        strides = x.strides and tuple(map(opened, x.strides))
        return Form(tuple(map(opened, x.shape)), strides, x.dtype, x.device)

    for node in traced.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), opened)
        for name in node.meta.keys() & {"val", "question"}:
            node.meta[name] = fx.node.map_aggregate(node.meta[name], kept)
    return traced._replace(results=[*map(opened, traced.results)])


def keeps_its_order(node: fx.Node) -> bool:
    """Random draws must be eager mode's, and other libraries' operators may talk to processes."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or getattr(node.target, "namespace", "aten") != "aten"


def _add_call(graph: fx.Graph, op: Any, args: Any, kwargs: Any) -> fx.Node:
    """A new node would warn of symbols among its arguments, which do not stay there."""
    node = graph.call_function(op)
    node.args, node.kwargs = args, kwargs
    return node


def _has_effect(node: fx.Node) -> bool:
    """An operator without a result is a check."""
    return node.op == "placeholder" or node.meta.get("val") is None or keeps_its_order(node)


def _drop_whole_slices(graph: fx.Graph) -> None:
    """Indexing skips them, unless the size is a symbol."""
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        is_whole = all(type(n) is int for n in node.args[2:]) and node.args[2:] == (0, sys.maxsize)
        if is_whole and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _splits_to_slices(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is aten.unbind.int:
            x, axis = (*node.args, 0)[:2]
            for part in node.users.copy():
                part.target, part.args = aten.select.int, (x, axis, part.args[1])
            graph.erase_node(node)
        elif node.target in {aten.split.Tensor, aten.split_with_sizes.default}:
            x, _, axis = (*node.args, 0)[:3]
            bounds = [0, *accumulate(part.shape[axis] for part in node.meta["val"])]
            for part in node.users.copy():
                index = part.args[1]
                part.target, part.args = aten.slice.Tensor, (x, axis, *bounds[index : index + 2])
            graph.erase_node(node)


def _free_from_models(graph: fx.Graph) -> None:
    """A new tensor takes only its form from another, so it need not wait for that.

    Dropout's masks are thus all drawn before the plan, in their order, and do not cut it.
    """
    for node in graph.nodes:
        if node.target in _FORM_ALONE and (x := node.meta["val"]).layout == torch.strided:
            settings = {"dtype": x.dtype, "device": x.device}
            with graph.inserting_before(node):
                blank = _add_call(
                    graph, aten.empty_strided.default, (x.shape, x.stride()), settings
                )
            blank.meta = node.meta.copy()
            if node.target in {aten.new_empty.default, aten.empty_like.default}:
                node.replace_all_uses_with(blank)
                graph.erase_node(node)
            else:
                node.update_arg(0, blank)


def _restriding_to_aliases(graph: fx.Graph) -> None:
    """Adaptive pools give axes of size 1 other strides, which moves no element."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_.default):
        old, new = node.args[0].meta["val"], node.meta["val"]
        axes = zip(new.shape, old.stride(), new.stride(), strict=False)
        is_same = old.shape == new.shape and all(n == 1 or a == b for n, a, b in axes)
        is_inner = all(user.op != "output" for user in node.users)
        if is_same and is_inner and len(node.args) == 3 and not node.kwargs:
            node.target, node.args = aten.alias.default, node.args[:1]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in private.tree_leaves(tree) if isinstance(x, Tensor)]


def _memory(x: Tensor) -> Any:
    return x.untyped_storage() if x.layout == torch.strided else x
