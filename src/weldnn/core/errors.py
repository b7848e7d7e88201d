"""The errors that weldnn raises on purpose."""


class WeldnnError(Exception):
    """The base of every error below."""


class ArgumentError(WeldnnError, ValueError):
    """An argument has the right type but a value or shape that cannot work."""


class ArgumentTypeError(WeldnnError, TypeError):
    """An argument is not the kind of thing that was asked for."""


class ModelError(WeldnnError, ValueError):
    """A model is damaged, contradicts itself or needs something that weldnn lacks."""
