"""Runs a convolution or its gradients on arrays as they lie, for the functions and the layer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from weldnn.api.cache import cached
from weldnn.api.conv_program import ConvProgram, KeptWeight
from weldnn.api.functions.conv_settings import Arrays, Settings
from weldnn.core.arrays import Array, Shape, check_output, check_shape
from weldnn.runtime import empty


class _Call(NamedTuple):
    conv: ConvProgram
    results: Mapping[str, Shape]
    """Those that each run has to allocate."""
    nbytes: int

    def run(self, arrays: Arrays, kept: KeptWeight | None) -> Arrays:
        results = {name: empty(shape) for name, shape in self.results.items()}
        self.conv.execute(arrays | results, kept or arrays["weight"])
        return results


def find_call(
    settings: Settings, arrays: Arrays, wanted: tuple[str, ...], kept: KeptWeight | None
) -> _Call:
    """The shapes are checked only when they are new."""

    def make() -> _Call:
        y, weight = settings.result_shape(arrays), arrays["weight"].shape
        if "dy" in arrays:
            check_shape("dy", arrays["dy"], y)
        shapes = {"dx": arrays["x"].shape, "dweight": weight, "dbias": weight[:1]}
        results = {name: shapes.get(name, y) for name in wanted}
        conv = settings.program(arrays, results, keeps_weight=bool(kept))
        return _Call(conv, results, conv.nbytes)

    layouts = [(name, array.shape, array.strides) for name, array in arrays.items()]
    return cached((settings, wanted, not kept, *layouts), make)


def run_conv(settings: Settings, arrays: Arrays, out: object, kept: KeptWeight | None) -> Array:
    if out is None:
        return find_call(settings, arrays, ("y",), kept).run(arrays, kept)["y"]
    y = check_output("out", out, settings.result_shape(arrays))
    if _would_overwrite_inputs(arrays, y):
        y[...] = run_conv(settings, arrays, None, kept)
    else:
        find_call(settings, given := arrays | {"y": y}, (), kept).run(given, kept)
    return y


def _would_overwrite_inputs(arrays: Arrays, out: Array) -> bool:
    """Kernels read each element of `add` just before they write it, so that may be `out` itself."""
    return any(
        np.may_share_memory(array, out)
        and not (name == "add" and array.__array_interface__ == out.__array_interface__)
        for name, array in arrays.items()
    )
