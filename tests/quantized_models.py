"""Small QDQ models, and their right integers by NumPy alone."""

from itertools import count

import numpy as np
from onnx import helper, numpy_helper

import weldnn

F32 = np.float32


class Qdq:
    """Writes nodes. An input that is no name becomes a constant."""

    def __init__(self, opset=21):
        self.nodes, self.constants, self.feeds, self._numbers = [], [], {}, count()
        self.opset = opset

    def __call__(self, kind, *inputs, outputs=1, **attributes):
        names = [f"t{next(self._numbers)}" for _ in range(outputs)]
        inputs = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, inputs, names, f"{kind} {names[0]}", **attributes))
        return names[0] if outputs == 1 else names

    def input(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def producer(self, name):
        return next(node.op_type for node in self.nodes if name in node.output)

    def real(self, codes, scale, zero, axis=0):
        return self("DequantizeLinear", codes, F32(scale), zero, axis=axis)

    def codes(self, x, scale, zero):
        return self("QuantizeLinear", x, F32(scale), zero)

    def rounded(self, x, scale, zero):
        return self.real(self.codes(x, scale, zero), scale, zero)

    def model(self, *outputs, open_axes=()):
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"size{axis}" if axis in open_axes else n for axis, n in enumerate(x.shape)],
            )
            for name, x in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self, output, **options):
        """The result, and the entries of its plan."""
        model = weldnn.load(self.model(output), strict=True, **options)
        (part,) = model._parts(self.feeds)
        return model.run(None, self.feeds)[0], part.program.plan.entries

    def _constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{next(self._numbers)}"))
        return self.constants[-1].name


def random_codes(rng, dtype, shape=()):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def integer_conv(x, weight, strides=None, pads=None, dilations=None, group=1):
    """In int64, of operands around zero."""
    rank = x.ndim - 2
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    padded = np.pad(
        x.astype(np.int64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    )
    reach = [(n - 1) * d + 1 for n, d in zip(weight.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, 2 + rank))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    size, taps = windows.shape[2 : 2 + rank], np.prod(weight.shape[2:], dtype=int)
    cells = windows.reshape(len(x), group, -1, np.prod(size, dtype=int), taps)
    filters = weight.astype(np.int64).reshape(group, len(weight) // group, -1, taps)
    return np.einsum("ngcpt,goct->ngop", cells, filters).reshape(len(x), len(weight), *size)


def quantized(steps, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(steps) + int(zero), limits.min, limits.max).astype(zero.dtype)


def by_channel(vector, rank):
    return np.reshape(vector, (-1, *(1,) * (rank - 2)))


def multiplies_integers(entries):
    """Whether the plan has convolutions, and all read integers."""
    kinds = "direct", "1×1", "dense", "Winograd", "first layer", "depthwise", "narrow"
    convs = [entry for entry in entries if any(kind in entry.kernel for kind in kinds)]
    on_floats = [e for e in convs if e.kernel.startswith(kinds) and e.types.startswith("float")]
    return bool(convs) and not on_floats
