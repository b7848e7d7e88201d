"""The `onnx.backend` interface. The module itself serves as a backend, as its class does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from weldnn.api.model.model import Model
from weldnn.core.errors import ArgumentError, ModelError
from weldnn.onnx import load
from weldnn.onnx.read.reader import read_network
from weldnn.onnx.read.tensors import declare

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [o.name for o in model.get_outputs()])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a list, a dict or one array. The result can be indexed by name too."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = self.model._by_name(listed, {})
        return self._outputs(*self.model.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **_: Any) -> bool:
        try:
            read_network(model)
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Load a model with `weldnn.load`'s keywords. Options for other backends are dropped."""
        if not cls.supports_device(device):
            raise ArgumentError(f"device must be 'CPU', got {device!r}")
        ours = options.keys() & {"sess_options", "strict", "disable", "threads", "precision"}
        return BackendRep(load(model, **{name: options[name] for name in ours}))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset that `opset_version` gives, or else in the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise ArgumentError(f"inputs must be arrays for {names}, got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        declared = [declare(name, x.dtype, x.shape) for name, x in arrays.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = options.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.prepare(model, device, **options).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
