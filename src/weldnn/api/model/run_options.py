"""What ONNX Runtime's `RunOptions`, the real ones or `weldnn.ort`'s, do to a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from weldnn.api.model.signature import TensorInfo
from weldnn.api.model.source import Tensors
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.errors import ModelError
from weldnn.runtime.stopping import Stopped, stoppable


def is_onnx_runtimes(options: object, class_name: str) -> bool:
    """Whether it is of that class of the real ONNX Runtime."""
    classes = type(options).__mro__
    return any(c.__name__ == class_name and c.__module__.startswith("onnxruntime") for c in classes)


@contextmanager
def applying(options: object, overridable: Sequence[TensorInfo]) -> Iterator[Tensors]:
    """Stops the run within once `terminate` is set. Gives the inputs that adapters supply."""
    adapted: Tensors = {}
    if overridable and is_onnx_runtimes(options, "RunOptions"):
        probe = import_whole("weldnn.onnx.options.probe")  # by name, as it lies above this package
        adapted = probe.adapter_inputs(options, overridable)
    try:
        with stoppable(lambda: getattr(options, "terminate", False)):
            yield adapted
    except Stopped:
        raise ModelError("the run was stopped, since its options say to terminate") from None
