"""What session options replace in a model, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from weldnn.core.arrays import Array

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


@dataclass
class Overrides:
    initializers: dict[str, Array] = field(default_factory=dict)
    """Those that the model lacks are skipped, since the options may serve many models."""
    external_initializers: dict[str, Array] = field(default_factory=dict)
    """Each must be in the model, with the same shape."""
    files: dict[str, memoryview] = field(default_factory=dict)
    """The bytes of external data, by the location that the model gives."""
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    """The denotations are in lower case."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


def config_entry(options: Any, key: str) -> str:
    """An entry of the options, or an empty string."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def external_folder(options: Any) -> str:
    """The folder that the options give for external data, or an empty string."""
    return config_entry(options, _FOLDER_KEY)
