"""weldnn in PyTorch: the backend of `torch.compile(module, backend="weldnn")`."""

import torch

from weldnn.torch import private
from weldnn.torch.backend import compile_graph
from weldnn.torch.capturing import forget_fixed_sizes
from weldnn.torch.frames import converting
from weldnn.torch.report import Explanation, explain, skipped_frames
from weldnn.torch.sync_norm import SyncBatchNorm

__all__ = ["Explanation", "SyncBatchNorm", "explain"]
SyncBatchNorm.__module__ = __name__  # the name that pickles hold


def _reset() -> None:
    skipped_frames.clear()
    forget_fixed_sizes()


private.surround_conversions(compile_graph, converting)
vars(compile_graph)["reset"] = _reset  # `torch.compiler.reset` calls it
# An installed weldnn is found by its entry point. One that is only on the path has none.
if "weldnn" not in torch.compiler.list_backends():
    private.register_backend(compile_graph, "weldnn")
