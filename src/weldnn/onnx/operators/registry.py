"""How an operator is translated: by a function whose signature says what it needs.

A translation takes a Scope and then the operator's inputs, and its attributes by keyword. So an
attribute that a later opset made an input, such as `axes`, arrives as the same parameter. Several
operators share attributes by taking `**attributes: Unpack[SomeTypedDict]`.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, repeat
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

import numpy as np

from weldnn.core.arrays import Shape, check_size
from weldnn.core.dtype import COMPUTED, HALVES
from weldnn.core.errors import ModelError
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Value
from weldnn.onnx.network import Dtypes, Operation

MAX_AXES = 16
_Number = TypeVar("_Number", int, float)


class Need(Enum):
    """What a parameter needs of its input."""

    VALUE = auto()
    """The default: a tensor of float32, or of a 16-bit float, which comes as float32."""
    TYPED = auto()
    """A tensor of numbers or bools, in its own type. A 16-bit float comes as float32."""
    CONVERTED = auto()
    """A tensor of any real type, as float32."""
    NUMBERS = auto()
    """Its elements, as a flat list. If they vary, each set of them gets a plan."""
    SIZES = auto()
    """Likewise, but whole numbers may be open sizes, so that one plan serves many."""
    SHAPE = auto()
    """Only the shape and type."""

    def takes(self, dtype: np.dtype[Any]) -> bool:
        if self is Need.VALUE:
            return dtype.type is np.float32 or dtype in HALVES
        if self is Need.TYPED:
            return dtype in COMPUTED or dtype in HALVES
        return self is Need.SHAPE or dtype.kind in "biuf" or dtype in HALVES


ELEMENTS = frozenset({Need.NUMBERS, Need.SIZES})

Ints = Annotated[list[int] | None, Need.NUMBERS]
Sizes = Annotated[list[int] | None, Need.SIZES]
Floats = Annotated[list[float] | None, Need.NUMBERS]
Typed = Annotated[Value, Need.TYPED]
Converted = Annotated[Value, Need.CONVERTED]
Shaped = Annotated[Value, Need.SHAPE]


class Declined(Exception):
    """The operation is valid, but has no kernel. The message says why."""


class Trimmed(NamedTuple):
    """A result whose length depends on the data. What reads it comes in the next partition."""

    padded: Value
    """The result, padded along `axis` to the longest that it can be."""
    axis: int
    length: Value
    """The true length, as one int64."""

    @property
    def shape(self) -> Shape:
        return self.padded.shape


class Scope(Composer):
    """A `Composer` that also knows the ONNX operation that is being translated."""

    operation: Operation

    def __init__(self, dtypes: Dtypes) -> None:
        super().__init__()
        self.dtypes = dtypes

    @property
    def opset(self) -> int:
        return self.operation.opset


@dataclass(frozen=True)
class Translation:
    """A registered function, with what its signature and its decorator say."""

    function: Callable[..., Any]
    positions: tuple[Need, ...]
    keywords: frozenset[str]
    """The attributes that the function takes."""
    choices: dict[str, Collection[Any]]
    ignored: Collection[str]
    is_variadic: bool
    returns_list: bool

    def __call__(self, scope: Scope, *inputs: Any) -> Any:
        """Translate the scope's operation, to which there must be no `objection`."""
        attributes = scope.operation.attributes.items()
        return self.function(scope, *inputs, **{k: v for k, v in attributes if k in self.keywords})

    def needs(self) -> Iterator[Need]:
        """The need of each input in turn. The last repeats without end."""
        return chain(self.positions, repeat(self.positions[-1]))

    def objection(self, operation: Operation) -> str | None:
        """Why the operation's attributes or outputs rule this translation out, or None."""
        if operation.used_outputs > 1 and not self.returns_list:
            return "no kernel for its second output"
        for name, value in operation.attributes.items():
            is_known = name in self.keywords or name in self.choices or name in self.ignored
            if not is_known or value not in self.choices.get(name, [value]):
                return f"no kernel for {name}={value!r}"
        return None


TRANSLATIONS: dict[str, Translation] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def translates(
    *types: str, ignored: Collection[str] = (), **choices: Collection[Any]
) -> Callable[[_Function], _Function]:
    """Register a function as the translation of these operators.

    `choices` gives the values of an attribute that have a kernel, and `ignored` the attributes that
    may have any value. The function need not take either kind.
    """

    def register(function: _Function) -> _Function:
        signature = inspect.signature(function)
        _, *parameters = signature.parameters.values()
        needs = tuple(_need(p.annotation) for p in parameters if p.kind < p.KEYWORD_ONLY)
        keywords = frozenset(name for parameter in parameters for name in _names(parameter))
        is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        returns_list = get_origin(signature.return_annotation) is list
        translation = Translation(
            function, needs, keywords, choices, ignored, is_variadic, returns_list
        )
        TRANSLATIONS.update(dict.fromkeys(types, translation))
        return function

    return register


def _names(parameter: inspect.Parameter) -> Collection[str]:
    """Its own name, or for `**attributes` the keys of the TypedDict."""
    if parameter.kind is parameter.VAR_KEYWORD:
        return [*get_args(parameter.annotation)[0].__annotations__]
    return [parameter.name]


def _need(annotation: Any) -> Need:
    parts = [inner for part in get_args(annotation) for inner in (part, *get_args(part))]
    return next((part for part in parts if isinstance(part, Need)), Need.VALUE)


def check_shape_limits(shape: Sequence[int]) -> None:
    """Refuse too many axes, and an empty tensor so large otherwise that strides could overflow."""
    if len(shape) > MAX_AXES:
        raise ModelError(f"a tensor has {len(shape)} axes, past the limit of {MAX_AXES}")
    if 0 in shape:
        check_size("without its empty axes, a tensor", [size for size in shape if size])


def one_number(name: str, numbers: list[_Number] | None, default: _Number) -> _Number:
    """The element of an optional input that must have exactly one."""
    if numbers is not None and len(numbers) != 1:
        raise ModelError(f"{name} must be one number, got {len(numbers)}")
    return numbers[0] if numbers else default
