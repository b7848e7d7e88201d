"""The operators on lists, which ONNX calls sequences, and on optionals.

A list is a Python list of arrays that is never modified, or within a loop a `GrowingList`. An
optional is its element, or None.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.errors import ModelError
from weldnn.graph.compose import axis_of
from weldnn.onnx.size_guard import guard_size


class GrowingList:
    """An immutable list that takes constant time to append to.

    It is a prefix of a Python list, which it shares with the longer lists that were made from it.
    That sharing is not safe between threads, so only the loop that made one may hold it.
    """

    def __init__(self, shared: list[Array], length: int | None = None) -> None:
        self._shared, self._length = shared, len(shared) if length is None else length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Array]:
        return islice(self._shared, self._length)

    def __getitem__(self, index: int) -> Array:
        return self._shared[range(self._length)[index]]

    def __deepcopy__(self, memo: object) -> "GrowingList":
        """Skip the copy that a model makes of its results, which a loop's body does not need."""
        return self

    def appended(self, tensor: Array) -> "GrowingList":
        shared = self._shared if len(self._shared) == self._length else list(self)
        shared.append(tensor)
        return GrowingList(shared)

    def without_last(self) -> "GrowingList":
        return GrowingList(self._shared, self._length - 1)


TensorList = list[Array] | GrowingList


def _insert(tensors: TensorList, tensor: Array, position: Array | None = None) -> TensorList:
    _check_types([tensors[0], tensor] if tensors else [tensor])
    index = len(tensors) if position is None else _index(position, tensors, past_end=True)
    if isinstance(tensors, GrowingList) and index == len(tensors):
        return tensors.appended(tensor)
    return type(tensors)([*islice(tensors, index), tensor, *islice(tensors, index, None)])


def _erase(tensors: TensorList, position: Array | None = None) -> TensorList:
    index = _index(np.array(-1) if position is None else position, tensors)
    if isinstance(tensors, GrowingList) and index == len(tensors) - 1:
        return tensors.without_last()
    return type(tensors)([*islice(tensors, index), *islice(tensors, index + 1, None)])


def _index(position: Array, tensors: TensorList, *, past_end: bool = False) -> int:
    if position.size != 1:
        raise ModelError(f"the position must be one number, got shape {position.shape}")
    index, length = int(position.item()), len(tensors)
    if not -length <= index < length + past_end:
        raise ModelError(f"position {index} is out of range for a list of {length}")
    return index + length if index < 0 else index


def _check_types(tensors: Sequence[Array]) -> None:
    if not all(isinstance(tensor, np.ndarray) for tensor in tensors):
        raise ModelError("a list holds only tensors")
    if len(names := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise ModelError(f"a list holds one type, got {' and '.join(sorted(names))}")


def _construct(*tensors: Array) -> TensorList:
    _check_types(tensors)
    return [*tensors]


def _concat(tensors: TensorList, *, axis: int, new_axis: int = 0) -> Array:
    if not tensors:
        raise ModelError("its list is empty")
    guard_size([sum(tensor.size for tensor in tensors)])
    axis = axis_of(axis, tensors[0].ndim + bool(new_axis))
    if new_axis:
        return np.stack([*tensors], axis)
    return np.concatenate([x for x in tensors if x.size] or [*tensors], axis)


def _split(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorList:
    axis = axis_of(axis, x.ndim)
    size, leading = x.shape[axis], (slice(None),) * axis
    if split is not None and split.ndim:
        if split.ndim > 1 or split.min(initial=0) < 0 or split.sum(dtype=object) != size:
            raise ModelError(f"{size} cells cannot be split into {split.tolist()}")
        return np.split(x, split.cumsum(), axis)[:-1]
    if (step := 1 if split is None else split.item()) < 1:
        raise ModelError(f"split must be positive, got {step}")
    guard_size([size / step])
    parts = [x[*leading, start : start + step] for start in range(0, size, step)]
    if step == 1 and not keepdims:  # ONNX Runtime drops the axis also if `split` is given
        return [part.squeeze(axis) for part in parts]
    return parts


def _zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    """For each row, a map from the labels to its scores."""
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    if x.ndim > 2 or x.shape[-1:] != (len(labels),):
        raise ModelError(f"it needs rows of {len(labels)} scores, got shape {x.shape}")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


def _element(optional: Any) -> Any:
    if optional is None:
        raise ModelError("its optional is empty")
    return optional


def _taking_a_list(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(tensors: Any, *others: Any, **attributes: Any) -> Any:
        if not isinstance(tensors, list | GrowingList):
            raise ModelError("its first input must be a list")
        return function(tensors, *others, **attributes)

    return checked


CONTAINER_OPERATORS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": _taking_a_list(_concat),
    "Identity": lambda x: x,
    "Optional": lambda x=None, **_: x,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda x=None: np.array(x is not None),
    "SequenceAt": _taking_a_list(lambda tensors, position: tensors[_index(position, tensors)]),
    "SequenceConstruct": _construct,
    "SequenceEmpty": lambda **_: [],
    "SequenceErase": _taking_a_list(_erase),
    "SequenceInsert": _taking_a_list(_insert),
    "SequenceLength": _taking_a_list(lambda tensors: np.array(len(tensors), np.int64)),
    "SplitToSequence": _split,
    "ZipMap": _zip_map,
}
"""Each takes the node's inputs, and its attributes by keyword, and returns its one output."""
