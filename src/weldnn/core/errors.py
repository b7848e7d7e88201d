"""The errors that weldnn raises on purpose."""

from collections.abc import Collection


class WeldnnError(Exception):
    """The base of every error below."""


class ArgumentError(WeldnnError, ValueError):
    """An argument has the right type but a value or shape that cannot work."""


class ArgumentTypeError(WeldnnError, TypeError):
    """An argument is not the kind of thing that was asked for."""


class ModelError(WeldnnError, ValueError):
    """A model is damaged, contradicts itself or needs something that weldnn lacks."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
