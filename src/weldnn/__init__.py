"""A CPU engine for convolutional networks that generates its kernels at run time."""

import importlib.util
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from weldnn import _old_names  # noqa: F401  (its import hook must precede the other modules)
from weldnn.core.concurrency.imports import import_whole as _import_whole
from weldnn.core.system import installation as _installation  # noqa: F401  (it notes the files now)

__version__ = "0.1.0"


def _read_exports() -> dict[str, str]:
    """Return the module of each name that `_exports.py` imports, without importing any.

    The file runs with a fake `__import__`, which gives each name its module's name as a value.
    """

    def fake_import(module: str, _globals: Any, _locals: Any, names: Any, _level: int) -> object:
        return SimpleNamespace(**dict.fromkeys(names, module))

    spec: Any = importlib.util.find_spec("weldnn._exports")
    bound: dict[str, str] = {}
    exec(spec.loader.get_code(spec.name), {"__builtins__": {"__import__": fake_import}}, bound)
    return {name: module for name, module in bound.items() if name != "__doc__"}


_MODULE_OF = _read_exports()
_FRONT_ENDS = "keras", "onnx", "ort", "tf", "torch"

if TYPE_CHECKING:
    from weldnn._exports import *  # noqa: F403
else:
    __all__ = list(_MODULE_OF)


def __dir__() -> list[str]:
    return [*{*globals(), *_MODULE_OF}]


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, so that a program loads only what it needs."""
    if name in _FRONT_ENDS:
        return importlib.import_module(f"weldnn.{name}")
    if name in _MODULE_OF:
        return globals().setdefault(name, getattr(_import_whole(_MODULE_OF[name]), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
