"""TensorFlow's strides, dilations and paddings, which list every axis in data-format order."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.errors import ArgumentError
from weldnn.core.window import Window, make_window, per_axis, whole_number
from weldnn.tf.arguments import as_choice


class Geometry:
    def __init__(
        self,
        data_format: str,
        strides: Any,
        dilations: Any,
        padding: Any,
        explicit: Any,
        *pads: Any,
    ) -> None:
        """`pads` are the paddings of each Pad that comes before the convolution."""
        self.data_format = as_choice("data_format", data_format, ("NHWC", "NCHW"))
        self.stride = self._steps("strides", strides)
        self.dilation = self._steps("dilations", dilations)
        self.sides = np.zeros((2, 2), np.int64)
        has_explicit = bool(_listed(explicit)) if explicit is not None else False
        if not isinstance(padding, str | bytes) and not has_explicit:  # as tf.nn.conv2d has it
            self.mode, self.sides = "EXPLICIT", self._pairs("padding", padding)
        else:
            self.mode = as_choice("padding", padding, ("SAME", "VALID", "EXPLICIT"))
            if self.mode == "EXPLICIT":
                self.sides = self._pairs("explicit_paddings", explicit)
            elif has_explicit:
                raise ArgumentError(
                    f"padding must be EXPLICIT with explicit_paddings, got {self.mode}"
                )
        for paddings in pads:
            self.sides += self._pairs("paddings", paddings)

    @property
    def key(self) -> Hashable:
        return self.data_format, self.stride, self.dilation, self.mode, self.sides.tobytes()

    def window(self, size: Shape, kernel: Shape) -> Window:
        """Unlike those of `make_window`, this window need not fit its input."""
        kernel, sides = per_axis("the filter's size", kernel, 2), self.sides
        if self.mode == "SAME":
            padded = np.maximum(size + sides.sum(1), 1).tolist()
            same = make_window(padded, kernel, self.stride, "same", self.dilation)
            sides = sides + np.transpose([same.before, same.after])
        before, after = map(tuple, sides.T.tolist())
        return Window(size, kernel, self.stride, self.dilation, before, after)

    def _steps(self, name: str, value: Any) -> Shape:
        steps = [whole_number(name, step, least=1) for step in _listed(value)]
        if len(steps) in {1, 2}:
            return steps[0], steps[-1]
        return tuple(self._spatial(name, steps, 1))

    def _pairs(self, name: str, value: Any) -> Any:
        sides = [whole_number(name, side, least=0) for side in _listed(value)]
        if len(sides) != 8:
            raise ArgumentError(f"{name} must have two numbers for each of 4 axes, got {sides}")
        return np.array(self._spatial(name, [*zip(sides[::2], sides[1::2], strict=True)], (0, 0)))

    def _spatial(self, name: str, entries: list[Any], neutral: object) -> list[Any]:
        axes = dict(zip(self.data_format, entries, strict=False))
        if len(entries) != 4 or not axes["N"] == axes["C"] == neutral:
            raise ArgumentError(
                f"{name} must list the axes {self.data_format}, with {neutral} for N and C;"
                f" got {entries}"
            )
        return [axes["H"], axes["W"]]


def output_size(window: Window) -> Shape:
    """TensorFlow rounds toward zero, so a filter that is a little too large gives no output."""
    axes = zip(window.size, window.before, window.after, window.reach, window.stride, strict=True)
    if any(n + before + after - reach <= -2 * stride for n, before, after, reach, stride in axes):
        raise ArgumentError(
            f"filter spans {window.reach}, which must fit the input of size {window.size}"
            f" padded by {window.before} before and {window.after} after"
        )
    return tuple(max(n, 0) for n in window.output)


def groups_of(channels: int, weight: Shape) -> int:
    """`weight` starts with the filter's outputs and inputs."""
    outputs, inputs = weight[:2]
    if not (channels and inputs) or channels % inputs or outputs % (channels // inputs):
        raise ArgumentError(
            f"filter must split the input's {channels} channels and its own outputs into whole"
            f" groups, got {inputs} inputs and {outputs} outputs"
        )
    return channels // inputs


def _listed(value: Any) -> list[Any]:
    """The numbers in a tensor, in nested lists or in one number."""
    entries: list[Any] = np.asarray(value, object).ravel().tolist()
    return entries
