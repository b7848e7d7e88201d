"""Watches Dynamo convert frames for this backend, which never sees a frame that Dynamo skips.

Dynamo cannot resume a loop after a graph break, so it skips the whole function. It still captures
the users' modules that this function calls, but not PyTorch's own, whose convolutions then run in
eager mode. A backend cannot prevent that, so it is reported.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from traceback import FrameSummary
from types import CodeType
from typing import Any

from torch import nn

from weldnn.torch import private
from weldnn.torch.capturing import capturing
from weldnn.torch.report import SkippedFrame, skipped_frames

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_SEQUENTIAL = nn.Sequential.forward.__code__


@contextmanager
def converting(code: CodeType, variables: Mapping[str, Any]) -> Iterator[None]:
    """Surrounds the conversion of one frame, which has these local variables."""
    earlier = len(private.graph_breaks)
    modules = [module for module in variables.values() if isinstance(module, nn.Module)]
    with private.breaking_at_calls_of(nn.RNN, nn.GRU, nn.LSTM), capturing(modules):
        try:
            yield
        except private.Unsupported as error:
            if any(map(_has_bare_convolution, _modules_used(code, variables))):
                _report(code.co_qualname, str(error), getattr(error, "real_stack", None) or [])
            raise
        for found in private.graph_breaks[earlier:]:
            _report_sequential(_modules_used(code, variables), found.reason, found.user_stack)


def _report_sequential(
    modules: Iterator[nn.Module], cause: str, stack: Sequence[FrameSummary]
) -> None:
    """Report a graph break within a `Sequential` that the frame calls, if that has convolutions."""
    if len(stack) < 2 or not _runs(stack[1], _SEQUENTIAL):
        return
    inner = next((frame for frame in stack[1:] if not _runs(frame, _SEQUENTIAL)), None)

    def is_the_cause(layer: nn.Module) -> bool:
        code = getattr(layer.forward, "__code__", None)
        return bool(code and _runs(inner, code)) if inner else private.is_disabled(layer.forward)

    cause = cause if inner else "it holds a recurrent layer, or one that is not to be compiled"
    for module in modules:
        if _has_bare_convolution(module) and any(map(is_the_cause, module.modules())):
            _report("Sequential.forward", cause, stack)
            return


def _runs(frame: FrameSummary, code: CodeType) -> bool:
    lines = (line for _, _, line in code.co_lines())
    return frame.filename == code.co_filename and frame.lineno in lines


def _modules_used(code: CodeType, variables: Mapping[str, Any]) -> Iterator[nn.Module]:
    """The frame's own modules, and those of their children that its code names."""
    for module in variables.values():
        if isinstance(module, nn.Module):
            yield module
            yield from (child for name, child in module.named_children() if name in code.co_names)


def _has_bare_convolution(module: nn.Module) -> bool:
    """Whether it is or holds a convolution that no user's `forward` surrounds."""
    if isinstance(module, _CONTAINERS):
        return any(map(_has_bare_convolution, module.children()))
    is_pytorchs = module.forward.__module__.startswith("torch.nn.")
    return isinstance(module, private.ConvolutionBase) and is_pytorchs


def _report(function: str, cause: str, stack: Sequence[FrameSummary]) -> None:
    place = f"{stack[-1].filename}:{stack[-1].lineno}" if stack else "an unknown line"
    frame = SkippedFrame(function, place, cause.strip().partition("\n")[0])
    if frame not in skipped_frames:
        skipped_frames.append(frame)
        warnings.warn(str(frame), RuntimeWarning, stacklevel=1)
