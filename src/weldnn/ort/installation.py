"""Makes `import onnxruntime` and `importlib.metadata` find `weldnn.ort`."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

from weldnn.core.errors import WeldnnError

VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this follows. Libraries parse and compare it."""

_NAME = "onnxruntime"
_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\n",
    "top_level.txt": f"{_NAME}\n",
}


def install() -> None:
    """From now on, `import onnxruntime` gives `weldnn.ort` in this process. No file changes."""
    ours, present = importlib.import_module("weldnn.ort"), sys.modules.get(_NAME)
    if present is ours:
        return
    if present is not None:
        raise WeldnnError(
            "ONNX Runtime is already imported, and libraries would go on using it: "
            "call weldnn.ort.install() before importing them"
        )
    # An import under the other name would make a second copy of a module, and of its classes.
    inner = pkgutil.walk_packages(ours.__path__, f"{ours.__name__}.")
    for name in ours.__name__, *(module.name for module in inner):
        sys.modules[name.replace(ours.__name__, _NAME, 1)] = importlib.import_module(name)
    sys.meta_path.insert(0, _Finder())


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


class _Finder(DistributionFinder):
    """Tells `importlib.metadata` that ONNX Runtime is there, or Ultralytics would install it."""

    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterable[Distribution]:
        name = context and context.name
        return [_Distribution()] if not name or name.lower() == _NAME else []
