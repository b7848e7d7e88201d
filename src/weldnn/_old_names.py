"""An import hook that lets `pickle.load` open files of format 1, which name private modules.

A name that its module still defines is left alone. Any other resolves to the public class of that
name, or to a `Record`, which `core/stored/format1.py` reads. The tables list the names that those
files hold, so they never change.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PUBLIC = {
    "weldnn.api.conv_backward": "ConvGradients",
    "weldnn.api.conv_layer": "Conv",
    "weldnn.api.model": "Model",
    "weldnn.api.norm_layer": "BatchNorm",
    "weldnn.api.tensor": "Tensor",
    "weldnn.core.activation": "Activation",
    "weldnn.core.conv_descriptor": "ConvDescriptor",
    "weldnn.core.descriptors": "Propagation ReorderDescriptor Usage",
    "weldnn.core.errors": "ArgumentError ArgumentTypeError ModelError WeldnnError",
    "weldnn.core.layout": "Layout TensorDescriptor",
    "weldnn.core.norm_descriptor": "BatchNormDescriptor BatchNormFlags",
    "weldnn.torch.sync_norm": "SyncBatchNorm",
}
PRIVATE = {
    "weldnn.api.conv_settings": "Settings",
    "weldnn.api.graph_layers": "conv conv_transpose flatten pad pool reduce reshape resize",
    "weldnn.api.recipe": "Recipe Stage _build_whole",
    "weldnn.api.signature": "Metadata TensorInfo",
    "weldnn.api.tape": "Call Tape",
    "weldnn.core.conv": "ConvProblem",
    "weldnn.core.expression": "Apply Operand",
    "weldnn.core.norm": "NormProblem",
    "weldnn.core.window": "Window",
    "weldnn.graph.compose": "dense depth_to_space group_norm layer_norm matmul space_to_depth",
    "weldnn.graph.ir": "Graph Value",
    "weldnn.graph.ops.elementwise": "BatchNorm Elementwise",
    "weldnn.graph.ops.movement": "Concat Slice Transpose",
    "weldnn.graph.ops.softmax": "Softmax",
    "weldnn.onnx.fallback": "Evaluator",
    "weldnn.onnx.network": "Operation",
    "weldnn.onnx.stages": "Stager",
    "weldnn.onnx.translator": "Context",
}
_MODULES = {name.rsplit(".", levels)[0] for name in PUBLIC | PRIVATE for levels in range(3)}


class Record:
    """Replaces a private class or function. It keeps attributes, and a named tuple's items."""

    __slots__ = ("_items",)
    _items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> "Record":
        record = super().__new__(cls)
        record._items = items
        return record

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def add(self) -> None:
        """Pickles refer to these three methods, but nothing calls them."""

    build = first_stage = add


def resolve(module: str, name: str) -> Any:
    """Return what takes the place of `module.name`."""
    if name in PUBLIC.get(module, "").split():
        home = "weldnn.torch" if module.startswith("weldnn.torch") else "weldnn"
        return getattr(importlib.import_module(home), name)
    if name in PRIVATE.get(module, "").split():
        return type(name, (Record,), {})
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder:
    """Finds each module of the tables as usual, or makes an empty one if it no longer exists."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not _Finder)
        spec = next(filter(None, others), None) or ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a module's usual loader, if it has one, and makes `resolve` its `__getattr__`."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(resolve, module.__name__)
        if self._usual:
            self._usual.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)


sys.meta_path.insert(0, _Finder)
