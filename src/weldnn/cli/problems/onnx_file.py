"""A forward convolution as an ONNX file, for the peers that read only those."""

from pathlib import Path

import numpy as np
import onnx

from weldnn.cli.problems.conv import ConvReplay
from weldnn.graph.lowering import channels_last

_ACTIVATIONS = {
    "none": "a = Identity(z)",
    "relu": "a = Relu(z)",
    "relu6": "low = Constant<value_float=0.0>() high = Constant<value_float=6.0>()"
    " a = Clip(z, low, high)",
    "leaky_relu": "a = LeakyRelu<alpha={}>(z)",
    "elu": "a = Elu<alpha={}>(z)",
    "clip": "low = Constant<value_float={}>() high = Constant<value_float={}>()"
    " a = Clip(z, low, high)",
    "sigmoid": "a = Sigmoid(z)",
    "silu": "gate = Sigmoid(z) a = Mul(z, gate)",
    "hard_sigmoid": "a = HardSigmoid<alpha={}, beta={}>(z)",
    "hard_swish": "a = HardSwish(z)",
    "gelu": "a = Gelu(z)",
    "gelu_tanh": 'a = Gelu<approximate="tanh">(z)',
    "tanh": "a = Tanh(z)",
}
_MODEL = """<ir_version: 9, opset_import: ["": 20]>
problem ({inputs}) => (float{result} y) {{
    {transposes}
    {layer}
    {epilogue}
    y = Transpose<perm={last}>(a)
}}"""


def write_model(replay: ConvReplay, path: Path) -> None:
    """Write the problem as a model with channels-last inputs and output, as the others get."""
    problem, window, parameters = replay.problem, replay.problem.window, replay.parameters()
    last = [*channels_last(window.rank + 2)]
    shapes = {"x": problem.input_shape} | ({"add": problem.output_shape} if problem.has_add else {})
    inputs = (f"float{[shape[axis] for axis in last]} {name}" for name, shape in shapes.items())
    first = np.argsort(last).tolist()
    layer = (
        f"Conv<strides={[*window.stride]}, pads={[*window.before, *window.after]}, "
        f"dilations={[*window.dilation]}, group={problem.groups}>"
    )
    name, values = ("none", ()) if not (a := problem.activation) else (a.name, a.parameters)
    finite = (f"{value:.9e}" for value in np.nan_to_num(np.array(values, np.float32)))
    text = _MODEL.format(
        inputs=", ".join(inputs),
        result=[problem.output_shape[axis] for axis in last],
        transposes=" ".join(f"{name}_first = Transpose<perm={first}>({name})" for name in shapes),
        layer=f"c = {layer if window.rank else 'Gemm<transB=1>'}(x_first, {', '.join(parameters)})",
        epilogue=("z = Add(c, add_first) " if problem.has_add else "z = Identity(c) ")
        + _ACTIVATIONS[name].format(*finite),
        last=last,
    )
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, parameters.values(), parameters)
    )
    onnx.save(model, path)
