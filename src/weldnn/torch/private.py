"""All that weldnn uses of PyTorch's private names, which any release may drop."""

import inspect
import logging
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, reduce, wraps
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from weldnn.core.sizes.symbolic import at_least, at_most
from weldnn.core.sizes.trace import attributing

try:
    from torch._C import _are_functorch_transforms_active, _has_storage
    from torch._C._autograd import (
        _get_current_graph_task_keep_graph,
        _top_saved_tensors_default_hooks,
    )
    from torch._C._dynamo.eval_frame import _set_lru_cache  # type: ignore[attr-defined]
    from torch._C._dynamo.guards import TensorGuards
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo import config, convert_frame, pgo, register_backend, utils
    from torch._dynamo.eval_frame import innermost_backend
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.source import LocalSource
    from torch._dynamo.utils import graph_break_reasons
    from torch._dynamo.variables import builder
    from torch._guards import CompileContext
    from torch._higher_order_ops.wrap import tag_activation_checkpoint
    from torch._ops import HigherOrderOperator
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.autograd import forward_ad
    from torch.distributed import distributed_c10d
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
    from torch.nn.modules.batchnorm import _BatchNorm
    from torch.nn.modules.conv import _ConvNd
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
    from torch.utils._sympy import functions as size_functions
    from torch.utils._sympy.printers import PythonPrinter

    resolve_process_group: Any = distributed_c10d._resolve_process_group  # type: ignore[attr-defined]
    _convert_frame, _run_node = convert_frame._compile, utils.run_node
    _record_sizes, _OPEN = builder.record_automatic_dynamic, pgo.auto_dynamic
    is_unstored_zero = Tensor._is_zerotensor
    _ = forward_ad._current_level, torch.ops.aten.add.Tensor._schema, Tensor._version
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"weldnn needs a private name that PyTorch {torch.__version__} lacks ({error}). "
        "It is tested with PyTorch 2.13."
    ) from error

__all__ = [
    "HigherOrderOperator",
    "TensorGuards",
    "TorchDispatchMode",
    "TreeSpec",
    "Unsupported",
    "register_backend",
    "tag_activation_checkpoint",
    "tree_flatten",
    "tree_leaves",
    "tree_unflatten",
]

EXTENSION_PATH = torch._C.__file__
BatchNormBase = _BatchNorm
ConvolutionBase = _ConvNd
graph_breaks = graph_break_reasons
has_storage = _has_storage
keeps_graph = _get_current_graph_task_keep_graph
with_python_kernels: Callable[[], Any] = enable_python_dispatcher
without_dispatch_modes: Callable[[], Any] = _disable_current_modes

_is_quiet = ContextVar("is_quiet", default=False)
for _module in (
    "torch._subclasses.fake_tensor",
    *(f"torch.fx.experimental.{name}" for name in ("recording", "sym_node", "symbolic_shapes")),
):
    logging.getLogger(_module).addFilter(
        lambda record: record.levelno < logging.WARNING or not _is_quiet.get()
    )


@contextmanager
def without_tracing_logs() -> Iterator[None]:
    """Keep fake tensors and symbols from logging, in this thread, the errors that they raise."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def surround_conversions(
    backend: Callable[..., Any], context: Callable[[Any, Any], AbstractContextManager[None]]
) -> None:
    """Have Dynamo convert each frame for `backend` within `context(code, local variables)`.

    It has no hook for this that outlasts `torch.compiler.reset`. Other backends are not affected.
    """
    signature = inspect.signature(_convert_frame)

    @wraps(_convert_frame)
    def convert(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        compiler = innermost_backend(given["compiler_fn"])
        if getattr(compiler, "compiler_fn", compiler) is not backend:
            return _convert_frame(*args, **kwargs)
        with context(given["code"], given["locals"]):
            return _convert_frame(*args, **kwargs)

    convert_frame._compile = convert


@contextmanager
def breaking_at_calls_of(*recurrent: type[torch.nn.Module]) -> Iterator[None]:
    """Have Dynamo break its graph where such a layer is called, and not where it is looked up.

    It cannot resume from a look-up, and would skip all of `self.rnn(self.cnn(x))`.
    """
    forwards = [] if config.allow_rnn else [layer.forward for layer in recurrent]
    marked = [forward for forward in forwards if not is_disabled(forward)]
    try:
        for forward in marked:
            vars(forward)["_torchdynamo_disable"] = True
        with config.patch(allow_rnn=True):
            yield
    finally:
        for forward in marked:
            vars(forward).pop("_torchdynamo_disable", None)


@contextmanager
def running_nodes_by(
    run: Callable[[Callable[[], Any], torch.fx.Node, Any, Any], Any],
) -> Iterator[None]:
    """Have Dynamo get each node's result from `run(its usual way, node, args, kwargs)`."""

    def run_node(tracer: Any, node: torch.fx.Node, args: Any, kwargs: Any, nnmodule: Any) -> Any:
        return run(partial(_run_node, tracer, node, args, kwargs, nnmodule), node, args, kwargs)

    with _replaced(utils, "run_node", run_node):
        yield


@contextmanager
def opening_axes_by(
    choose: Callable[[Sequence[int], Collection[int]], Collection[int]], kind: int
) -> Iterator[None]:
    """Have Dynamo also open `choose(shape, the axes that it has seen change)` of each input.

    It compares an input only with those of the same function's earlier frames of this `kind`.
    """

    def record_sizes(tx: Any, name: str, e: Tensor) -> Any:
        entry = _record_sizes(tx, f"{name} in {kind}", e)
        if isinstance(sizes := entry.size, tuple) and _OPEN in sizes and not e.is_nested:
            further = choose(e.shape, [axis for axis, n in enumerate(sizes) if n is _OPEN])
            entry.size = tuple(_OPEN if axis in further else n for axis, n in enumerate(sizes))
        return entry

    with _replaced(builder, "record_automatic_dynamic", record_sizes):
        yield


def without_cached_fakes(x: Any) -> AbstractContextManager[None]:
    """With symbols, the cache of results of this tensor's mode costs more than it saves."""
    return _replaced(x.fake_mode, "cache_enabled", False)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """No other thread can tell, since Dynamo converts one frame at a time."""
    earlier = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, earlier)


def try_graphs_in_order() -> None:
    """Have Dynamo give a call the earliest graph that takes it, and not the latest to be used.

    A graph with open sizes would otherwise take over the sizes of an exact one, with other bits,
    even between a checkpoint's two passes. The setting is the process's, so other backends get it.
    """
    _set_lru_cache(False)


def is_plain_fake(x: Tensor) -> bool:
    """Whether it is a dense fake tensor, none of whose sizes depends on data."""
    if type(x) is not FakeTensor or x.layout != torch.strided or is_transformed():
        return False
    numbers: Any = *x.shape, *x.stride()
    return all(type(n) is int or n.node.has_hint() for n in numbers)


def opens_all_sizes() -> bool:
    """Whether the function that Dynamo is converting was compiled with `dynamic=True`."""
    return not config.assume_static_by_default


def frame_number() -> int | None:
    """That of the function that Dynamo is converting, which all its graphs share."""
    current = CompileContext.current_compile_id()
    return current.frame_id if current else None


def is_module_input(placeholder: torch.fx.Node) -> bool:
    """Whether this input of Dynamo's graph is a module's parameter or buffer."""
    argument = placeholder.meta.get("grapharg")
    return argument is not None and belongs_to_module(argument.example)


def place_that_fixed(size: Any) -> str | None:
    """The user's line at which a symbol became a number, or None if it never was one."""
    if not isinstance(size, torch.SymInt):
        return None
    place = size.node.shape_env.replacements_slocs.get(size.node._expr)
    return place and (place.maybe_user_loc or str(place))


def is_disabled(function: object) -> bool:
    """Whether Dynamo leaves its calls to eager mode."""
    return getattr(function, "_torchdynamo_disable", False)


def has_foreign_saving_hooks() -> bool:
    """Whether saved tensors pass through hooks other than checkpointing's, which are exact."""
    hooks = _top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def version_of(x: Tensor) -> int:
    """It grows with each change in place. A tensor from inference mode has none."""
    return 0 if x.is_inference() else x._version


def written_arguments(operator: Any) -> list[int]:
    """The positions of the arguments that an ATen operator declares that it changes."""
    return [i for i, argument in enumerate(operator._schema.arguments) if argument.is_write]


def belongs_to_module(x: object) -> bool:
    """Dynamo marks the parameters and buffers that it meets."""
    is_marked = isinstance(x, Tensor) and hasattr(x, "_dynamo_static_input_type")
    return is_marked or isinstance(x, torch.nn.Parameter)


def is_wrapped_float(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that may change as a tensor of its own making."""
    argument = node.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor and not argument.is_tensor)


def only_logs(node: torch.fx.Node) -> bool:
    """Dynamo records this where a module is made, as by slicing a `ModuleList`."""
    return node.target is torch._C._log_api_usage_once and not node.users


def fake_mode(environment: ShapeEnv | None) -> FakeTensorMode:
    """With symbols, its cache of results costs more than it saves."""
    mode = FakeTensorMode(shape_env=environment)
    mode.cache_enabled &= environment is None
    return mode


def new_shape_environment() -> ShapeEnv:
    """As without one, an operator whose result's size depends on data raises."""
    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)


def new_symbol(environment: ShapeEnv, value: int, number: int) -> Any:
    source = LocalSource(f"size_{number}")
    symbol = environment.create_symbol(value, source, DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=value, source=source)


def count_fixed(environment: ShapeEnv) -> int:
    """How many of its symbols have become numbers."""
    return sum(term.is_Integer for term in environment.replacements.values())


def formula_of(symbolic: Any) -> tuple[type, Any]:
    return symbolic.node.pytype, symbolic.node.expr


def value_at_hand(number: Any) -> Any:
    """For the sizes that are being traced, without a guard."""
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.pytype(number.node.hint) if is_symbolic else number


Evaluator = Callable[[Sequence[int]], list[Any] | None]
Interpreter = Callable[[Sequence[Any], int], Any]
FINEST_FRACTION = 2**16
"""A product of a size with a multiple of its reciprocal is exact in a float."""
_INTEGER_FUNCTIONS: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    size_functions.FloorDiv: operator.floordiv,
    size_functions.CleanDiv: operator.floordiv,
    size_functions.Mod: operator.mod,
    size_functions.PythonMod: operator.mod,
    **dict.fromkeys([sympy.Min, size_functions.Min], at_most),
    **dict.fromkeys([sympy.Max, size_functions.Max], at_least),
}
_ROUNDINGS: dict[type, Callable[[Any, Any], Any]] = {
    size_functions.FloorToInt: operator.floordiv,
    size_functions.CeilToInt: lambda a, b: -(-a // b),
    size_functions.TruncToInt: lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
}


def evaluator(environment: ShapeEnv, symbols: Sequence[Any], numbers: Sequence[Any]) -> Evaluator:
    """From the symbols' values to the numbers', or to None if those fail a guard."""
    if any(environment.deferred_runtime_asserts.values()):
        raise NotImplementedError("a check on sizes was put off until the run")
    factors = [a for n in numbers for a in n.node.expr.atoms() if a.is_Float]
    if not all((float(factor) * FINEST_FRACTION).is_integer() for factor in factors):
        raise NotImplementedError("a formula merges fractions, and so rounds unlike Python")
    guards = environment.produce_guards_expression(symbols, ignore_static=False) or "True"
    spell = PythonPrinter().doprint
    formulas = ", ".join(f"{n.node.pytype.__name__}({spell(n.node.expr)})" for n in numbers)
    code = compile(f"[{formulas}] if {guards} else None", "<sizes>", "eval")
    names = [str(symbol.node._expr) for symbol in symbols]

    def evaluate(values: Sequence[int]) -> list[Any] | None:
        known: dict[str, Any] = dict(zip(names, values, strict=True))
        known["L"] = {f"t{i}": value for i, value in enumerate(values)}  # as the guards name them
        try:
            return eval(code, SYMPY_INTERP, known)  # type: ignore[no-any-return]
        except (ArithmeticError, ValueError):
            return None

    return evaluate


def interpreter(symbols: Sequence[Any], numbers: Sequence[Any]) -> Interpreter:
    """From weldnn's sizes for the symbols, and a number's position, to that number.

    One that takes more than arithmetic on integers pins the sizes that it reads.
    """
    places = {symbol.node._expr: i for i, symbol in enumerate(symbols)}
    formulas = [*map(formula_of, numbers)]

    def compute(term: Any, sizes: Sequence[Any]) -> Any:
        if term.is_Symbol or term.is_Integer:
            return sizes[places[term]] if term.is_Symbol else int(term)
        if term.is_Pow and term.exp.is_Integer and term.exp > 0:
            return math.prod([compute(term.base, sizes)] * int(term.exp))
        if type(term) in _ROUNDINGS:
            return _ROUNDINGS[type(term)](*fraction(term.args[0], sizes))
        return reduce(_INTEGER_FUNCTIONS[type(term)], (compute(x, sizes) for x in term.args))

    def fraction(term: Any, sizes: Sequence[Any]) -> tuple[Any, Any]:
        """A float as a numerator and a denominator. One division rounds to the same integers."""
        if type(term) is size_functions.IntTrueDiv:
            return compute(term.args[0], sizes), compute(term.args[1], sizes)
        if type(term) is size_functions.FloatTrueDiv and term.args[1].is_Float:
            top, bottom = float(term.args[1]).as_integer_ratio()
            return exact(term.args[0], sizes) * bottom, top
        factor, rest = term.as_coeff_Mul()
        top, bottom = float(factor).as_integer_ratio()
        return exact(rest, sizes) * top, bottom

    def exact(term: Any, sizes: Sequence[Any]) -> Any:
        if type(term) is not size_functions.ToFloat:
            raise KeyError(term)
        return compute(term.args[0], sizes)

    def interpret(sizes: Sequence[Any], position: int) -> Any:
        kind, formula = formulas[position]
        with suppress(KeyError):
            return compute(formula, sizes) if kind is int else kind(compute(formula, sizes))
        with attributing("a number that is computed from a size in floats"):
            known = {str(x): int(sizes[places[x]]) for x in formula.free_symbols}
        return kind(eval(PythonPrinter().doprint(formula), SYMPY_INTERP, known))

    return interpret


def checkpoint_context(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` that Dynamo has moved from a checkpoint's arguments to its body."""
    context = body.meta.get("_checkpoint_context_fn")
    return {"context_fn": context} if context else {}
