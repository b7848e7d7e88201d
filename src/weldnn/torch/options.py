"""The `options` that `torch.compile` passes on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.graph.options import disabled_set


class Options(NamedTuple):
    freeze: bool
    disabled: frozenset[str]
    is_dynamic: bool = False
    """Whether `torch.compile` itself was given `dynamic=True`."""


def parse_options(given: Mapping[str, Any]) -> Options:
    if unknown := given.keys() - {"freeze", "disable"}:
        raise ArgumentError(f"options takes freeze and disable, got {min(map(repr, unknown))}")
    freeze = given.get("freeze", False)
    if not isinstance(freeze, bool):
        raise ArgumentTypeError(f"freeze must be True or False, got {freeze!r}")
    return Options(freeze, disabled_set(given.get("disable", ())))
