"""docs/api.md lists every public name with its signature. Run this file to write it again."""

import enum
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from weldnn.cli.race import own_process

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (
    "weldnn",
    "weldnn.keras",
    "weldnn.onnx.backend",
    "weldnn.ort",
    "weldnn.ort.capi.onnxruntime_pybind11_state",
    "weldnn.tf",
    "weldnn.torch",
)
INTRODUCTION = """# Public names

A program that keeps to these works in every later release. The other pages say what they do.
`Model`, `GraphTensor`, `Explanation`, `OrtValue`, `NodeArg` and `ModelMetadata` are made by weldnn,
so their constructors are not public.
"""


def signature(name, function):
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in {"self", "cls"}]
    return f"{name}{inspect.Signature(bare)}"


def members(kind):
    """What weldnn's own classes define, and not those of other packages that they extend."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("weldnn")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names):
        if name == "__call__" or not name.startswith("_"):
            member = getattr(kind, name, None)
            yield "    " + (signature(name, member) if inspect.isroutine(member) else name)


def lines(name, value):
    if inspect.isroutine(value):
        return [signature(name, value)]
    if not inspect.isclass(value):
        return [name, *members(type(value))]
    if issubclass(value, enum.Enum):
        return [f"{name}: {', '.join(value.__members__)}"]
    if issubclass(value, Exception):
        return [f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"]
    return [signature(name, value), *members(value)]


def page():
    parts = [INTRODUCTION]
    for module in map(importlib.import_module, MODULES):
        names = sorted(module.__all__)
        listed = [line for name in names for line in lines(name, getattr(module, name))]
        parts.append("\n".join([f"## `{module.__name__}`", "", "```text", *listed, "```", ""]))
    return "\n".join(parts)


def test_the_page_is_up_to_date():
    with own_process({}) as process:  # so that no other test meets TensorFlow
        assert PAGE.read_text(encoding="utf-8") == process.submit(page).result()


def test_pickles_name_each_class_by_its_public_name():
    package = importlib.import_module("weldnn")
    classes = filter(inspect.isclass, (getattr(package, name) for name in package.__all__))
    assert {kind.__module__ for kind in classes} == {"weldnn"}
    assert set(dir(package)) >= set(package.__all__)


def test_a_name_is_imported_only_when_it_is_used():
    script = "import sys, weldnn; print(*sys.modules); weldnn.Conv; print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    before, after = (set(line.split()) for line in printed.splitlines())
    assert "weldnn.api.functions.conv_layer" in after - before
    assert not after & {"onnx", "weldnn.onnx", "huggingface_hub", "safetensors"}


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
