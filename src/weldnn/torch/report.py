"""What compiled modules ran on weldnn's kernels, and what they left to PyTorch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import fx

from weldnn.runtime import Program

LACKING = "weldnn lacks this operator"
_NAMES_SHOWN = 3


class Fallback(NamedTuple):
    """An operator that ran in PyTorch."""

    operator: str
    module: str
    """The path of the module that called it, such as `layer1.0.bn1`."""
    reason: str


class SkippedFrame(NamedTuple):
    """A function with convolutions that Dynamo could not capture, so that they run in PyTorch."""

    function: str
    place: str
    """The file and the line of the graph break."""
    cause: str

    def __str__(self) -> str:
        if "recompile limit" in self.cause:
            return (
                f"Dynamo has captured {self.function} as often as it may, so PyTorch runs the "
                "calls that fit none of its graphs, and not weldnn. If their sizes differ, pass "
                "dynamic=True. Otherwise raise recompile_limit in Dynamo's config."
            )
        return (
            f"Dynamo skips {self.function}, so PyTorch runs the convolutions that it calls, and "
            f"not weldnn. The cause is a graph break at {self.place}: {self.cause}. Remove the "
            "break, or move those layers into a module with a forward of its own that has none."
        )


skipped_frames: list[SkippedFrame] = []
"""All since `torch.compiler.reset`. Their calls never reach the backend, so none is recorded."""


class FixedSize(NamedTuple):
    """A size that changes, but that Dynamo could not keep open."""

    place: str

    def __str__(self) -> str:
        return (
            f"Dynamo fixes a size that changes, at {self.place}. It captures the model again for "
            "each new size, and after eight leaves them to PyTorch. Avoid loops and Python numbers "
            "that follow from the size there, or pad the inputs to a few sizes."
        )


fixed_sizes: list[FixedSize] = []
"""All since `torch.compiler.reset`."""


class Explanation:
    """`str` gives every kernel with what was fused into it, and then the fallbacks."""

    fallbacks: list[Fallback]

    def __init__(self) -> None:
        self.fallbacks = []
        self._programs: dict[int, Program] = {}  # one for each plan, whatever its open sizes
        self._pins: dict[str, None] = {}

    @property
    def kernels(self) -> list[tuple[str, str]]:
        """Each module's path with a kernel that ran for it. Gradients' kernels are included."""
        return [
            (entry.name, entry.kernel) for p in self._programs.values() for entry in p.plan.entries
        ]

    @property
    def skipped(self) -> list[SkippedFrame]:
        """The functions with convolutions that Dynamo has skipped, in this block or before it."""
        return [*skipped_frames]

    def __str__(self) -> str:
        groups = defaultdict(list)
        for operator, module, reason in self.fallbacks:
            groups[operator, reason].append(module)
        lines = [
            f"  {len(modules)} × {operator}{_listed(modules)}: {reason}"
            for (operator, reason), modules in groups.items()
        ]
        parts = [f"On weldnn:\n{_explained(program)}" for program in self._programs.values()]
        parts += ["\n".join([*self._pins][:_NAMES_SHOWN])] if self._pins else []
        parts += ["\n".join(["In PyTorch:", *lines])] if lines else []
        parts += map(str, [*self.skipped, *fixed_sizes])
        return "\n\n".join(parts) or "Nothing that the weldnn backend compiled was called."


_current: ContextVar[Explanation | None] = ContextVar("explanation", default=None)


@contextmanager
def explain() -> Iterator[Explanation]:
    """Record what the calls of compiled modules in this block do."""
    explanation = Explanation()
    token = _current.set(explanation)
    try:
        yield explanation
    finally:
        _current.reset(token)


def record_program(program: Program) -> None:
    if explanation := _current.get():
        explanation._programs[id(program.plan)] = program


def record_pins(causes: Iterable[str]) -> None:
    """Note what makes each new size cost a trace or a plan of its own."""
    if explanation := _current.get():
        explanation._pins |= {
            f"Other sizes need other plans, for {cause}": None for cause in causes
        }


def record_fallbacks(fallbacks: Iterable[Fallback]) -> None:
    if explanation := _current.get():
        explanation.fallbacks += fallbacks


def fallback(node: fx.Node, reason: str) -> Fallback:
    is_operator = hasattr(node.target, "overloadpacket")
    name = operator_name(node) if is_operator else getattr(node.target, "__name__", node.target)
    return Fallback(str(name), path(node), reason)


def described(node: fx.Node) -> str:
    """The node's operator, and the module that called it."""
    operator, module, _ = fallback(node, "")
    return f"{operator} in {module or 'the model'}"


def is_in_place(operator: object) -> bool:
    return bool(re.fullmatch(r"aten\.\w+_\.\w+", str(operator)))


def operator_name(node: fx.Node) -> str:
    """Such as `aten.add.Tensor`, for its in-place form too."""
    return str(node.target).replace("_.", ".") if is_in_place(node.target) else str(node.target)


def path(node: fx.Node) -> str:
    """Dynamo writes `L['self'].layer1[0]._modules['bn1']` for `layer1.0.bn1`, among other ways."""
    callers = [*node.meta.get("nn_module_stack", {}).values()]
    source = callers[-1][0] if callers else ""
    words = re.findall(r"\w+", source.partition("]")[2])
    return ".".join(word for word in words if word not in {"_modules", "_orig_mod"})


def _explained(program: Program) -> str:
    note = "\nsizes: open, and the shapes above are those of the first call"
    return program.explain() + note * bool(program.plan.symbols)


def _listed(modules: list[str]) -> str:
    names = [*dict.fromkeys(filter(None, modules))]
    shown = names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN)
    return f" in {', '.join(shown)}" if names else ""
