"""The errors that weldnn raises on purpose."""

from collections.abc import Collection

from weldnn.core.public import public


@public
class WeldnnError(Exception):
    """The base of every error below."""

    def __str__(self) -> str:
        return printable(super().__str__())


@public
class ArgumentError(WeldnnError, ValueError):
    """An argument has the right type but a value or shape that cannot work."""


@public
class ArgumentTypeError(WeldnnError, TypeError):
    """An argument is not the kind of thing that was asked for."""


@public
class ModelError(WeldnnError, ValueError):
    """A model is damaged, contradicts itself or needs something that weldnn lacks."""


def printable(line: str) -> str:
    """Escape control characters, so that a name in a model cannot send commands to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
