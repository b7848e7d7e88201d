"""Turns the private fields that pickles of format 1 hold into the states of format 2.

Nested objects are plain records, or instances of today's classes that hold the old fields. So this
module only reads their old attributes, or named tuples by position, and never calls their methods.
"""

from collections.abc import Callable
from typing import Any

from weldnn.core.errors import ArgumentError

_Fields = dict[str, Any]

# For each old function or operation of the builder: the public method, and its arguments' names.
_LAYERS = {
    "conv": "conv x weight bias groups stride padding dilation",
    "conv_transpose": "conv_transpose x weight bias groups stride padding dilation output_padding",
    "dense": "dense x weight bias",
    "depth_to_space": "pixel_shuffle x factor",
    "flatten": "flatten x",
    "group_norm": "group_norm x groups scale shift epsilon",
    "layer_norm": "layer_norm x axis scale shift epsilon",
    "matmul": "matmul a b",
    "pad": "pad x padding mode fill",
    "pool": "max_pool x kernel stride padding dilation options",
    "reduce": "reduce x function axes keepdims",
    "reshape": "reshape x shape",
    "resize": "resize x size scale mode align_corners",
    "space_to_depth": "pixel_unshuffle x factor",
    "BatchNorm": "batch_norm x scale shift mean variance",
    "Softmax": "softmax x",
    "Slice": "slice x",
    "Transpose": "transpose x",
}


def upgrade(kind: str, fields: Any) -> tuple[_Fields, _Fields]:
    """The state of an object of the public class `kind`, and the attributes that a user gave it."""
    if kind not in _UPGRADES:
        raise ArgumentError(f"a {kind} of format 1 cannot be opened: store the compiled model")
    rest = dict(fields[1] if isinstance(fields, tuple) else fields)  # slots come as a pair
    state = _UPGRADES[kind](rest)
    return state, {name: rest[name] for name in rest.keys() - {"_used", "_problem"}}


def _take(fields: _Fields, names: str) -> _Fields:
    return {name.lstrip("_"): fields.pop(name) for name in names.split()}


def _conv(fields: _Fields) -> _Fields:
    settings = _take(fields, "_settings _packed _shortcut")["settings"]
    names = "stride", "padding", "dilation", "groups", "activation", "channel_axis", "algorithm"
    state = _take(fields, "_weight _bias") | dict(zip(names, settings, strict=False))
    return state | {"channel_axis": -1 if state["channel_axis"] else 1}


def _norm(fields: _Fields) -> _Fields:
    del fields["_last"]
    averaging = _take(fields, "moving_average_fraction unbiased_moving_variance use_global_stats")
    return averaging | _take(fields, "_vectors epsilon activation channel_axis")


def _conv_descriptor(fields: _Fields) -> _Fields:
    _, inputs, outputs, window, groups, bias, add, post_op = fields["_problem"][:8]
    _, kernel, stride, dilation, before, after = window[:6]
    return _take(fields, "kind data algorithm") | {
        "weight": (outputs, inputs // groups, *kernel),
        "bias": bias,
        "add": add,
        "stride": stride,
        "padding": tuple(zip(before, after, strict=True)),
        "dilation": dilation,
        "groups": groups,
        "post_op": post_op,
        "result_layout": fields.pop("result").layout,
    }


_UPGRADES: dict[str, Callable[[_Fields], _Fields]] = {
    "Activation": lambda fields: _take(fields, "name parameters"),
    "BatchNorm": _norm,
    "BatchNormDescriptor": lambda fields: _take(
        fields, "kind data gradient epsilon flags post_op packed hint"
    ),
    "Conv": _conv,
    "ConvDescriptor": _conv_descriptor,
    "ReorderDescriptor": lambda fields: _take(fields, "data result"),
    "Tensor": lambda fields: _take(fields, "_storage _descriptor"),
    "TensorDescriptor": lambda fields: _take(fields, "shape layout dtype"),
}


def model_source(recipe: Any) -> tuple[str, _Fields]:
    """The name of a model's front end, and the state from which that rebuilds the model."""
    if hasattr(recipe.build, "__self__"):
        return "onnx", _network(recipe, recipe.build.__self__)
    return "builder", _built(recipe, recipe.build.args[0].__self__)


def _network(recipe: Any, stager: Any) -> _Fields:
    def node(operation: Any) -> Any:
        if not operation.branches:
            return operation.encoded
        branches = [[*map(node, branch)] for branch in operation.branches]
        return operation.name, operation.inputs, operation.outputs, branches

    operations, constants = stager._unfolded or (stager._operations, stager._constants)
    return {
        "opsets": stager._context.evaluator[0],
        "nodes": [*map(node, operations)],
        "constants": constants,
        "inputs": [*map(vars, recipe.inputs)],
        "outputs": [*map(vars, recipe.outputs)],
        "overridable": [*map(vars, recipe.overridable)],
        "metadata": vars(recipe.metadata),
        "strict": stager._strict,
    }


def _built(recipe: Any, tape: Any) -> _Fields:
    calls: list[tuple[str, _Fields, _Fields]] = []
    numbers: dict[int, int] = {}

    def add(result: Any, method: str, operands: _Fields, options: _Fields) -> None:
        numbers[id(result)] = len(calls)
        calls.append((method, operands, options))

    def number(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(number, value)]
        if id(value) not in numbers:
            add(value, "constant", {}, {"array": value.data})
        return numbers[id(value)]

    for info, value in zip(recipe.inputs, tape.inputs, strict=True):
        varying = [axis for axis, size in enumerate(info.shape) if size is None]
        add(value, "input", {}, {"name": info.name, "shape": value.shape, "varying": varying})
    value_type = type(tape.outputs[0])
    for (layer, arguments, name), result in tape.calls:
        method, options = _public_call(layer.__name__, *arguments)
        names = [
            n for n, a in options.items() if n in {"parts", "operands"} or type(a) is value_type
        ]
        operands = {n: number(options.pop(n)) for n in names}
        add(result, method, operands, options | ({"name": name} if name else {}))
    outputs = {info.name: number(v) for info, v in zip(recipe.outputs, tape.outputs, strict=True)}
    return {"calls": calls, "outputs": outputs}


def _public_call(layer: str, first: Any, *rest: Any) -> tuple[str, _Fields]:
    """The builder's method and arguments for an old call. For "add", `first` is the operation."""
    if layer == "add":
        layer, options, arguments = type(first).__name__, dict(vars(first)), [*rest]
    else:
        options, arguments = {}, [first, *rest]
    if layer == "Concat":
        return "concat", options | {"parts": arguments}
    if layer == "Elementwise":
        function = first.expression.function
        if isinstance(function, str):
            return "elementwise", {"function": function, "operands": arguments}
        return "activation", {"x": arguments[0], "activation": function}
    method, *names = _LAYERS[layer].split()
    options |= zip(names, arguments, strict=False)
    options |= options.pop("options", {})
    if options.pop("average", False):
        method, _ = "average_pool", options.pop("dilation")
    return method, options
