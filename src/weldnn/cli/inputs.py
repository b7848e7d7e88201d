"""Turns the inputs named on a command line into a model's feeds."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from weldnn.api.model.signature import TensorInfo
from weldnn.cli.images import open_image, to_tensor
from weldnn.core.arrays import Array, check_size
from weldnn.core.errors import ArgumentError

_SHAPE = re.compile(r"\d+([x×,]\d+)*")
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?:/(\d+))?")
_SIZE_NAME = re.compile(r"(?<![^x×,])[A-Z][A-Z0-9_]*(?::(?=\d)|(?=[x×,]|$))")
"""In capitals, since an x ends it. It includes the colon before a range."""
_Size = range | str | tuple[str, range]
_COLOURS = (1, 3)
# zipfile raises RuntimeError for a password or an unknown compression.
_BAD_FILE_ERRORS = (EOFError, RuntimeError, TokenError, ValueError, zipfile.BadZipFile, zlib.error)


def read_feeds(
    declared: Sequence[TensorInfo], words: Sequence[str], pixels: str | None
) -> dict[str, Array]:
    """Return the arrays that the command line's words give, by input name.

    A word is `NAME=SOURCE`, or the source of the next input. A source is an .npy, .npz or image
    file, or a shape to fill with seeded noise.
    """
    infos, feeds = {info.name: info for info in declared}, dict[str, Array]()
    for name, source in _named_first(words, infos):
        free = name or _next_input(infos, feeds, source)
        found = _read(source, infos[free], pixels)
        if not isinstance(found, dict):
            found = {free: found}
        elif len(found) == 1 and (name or not found.keys() & infos):
            found = dict(zip([free], found.values(), strict=True))
        elif name:
            raise ArgumentError(f"{source} must hold one array for {name}, but has {[*found]}")
        if twice := found.keys() & feeds:
            raise ArgumentError(f"the input {min(twice)} is given twice")
        feeds |= found
    return feeds


def read_shapes(declared: Sequence[TensorInfo], words: Sequence[str]) -> dict[str, list[_Size]]:
    """Return the shapes that the words give, by input name, as `weldnn.export` takes them."""
    infos, shapes = {info.name: info for info in declared}, dict[str, list[_Size]]()
    for name, source in _named_first(words, infos):
        name = name or _next_input(infos, shapes, source)
        if not _SHAPE.fullmatch(_RANGE.sub("1", _SIZE_NAME.sub("1", source))):
            raise ArgumentError(
                f"expected a shape such as 1x3x224x224, 1x2..512 or NxL:2..512, got {source}"
            )
        if name in shapes:
            raise ArgumentError(f"the input {name} is given twice")
        shapes[name] = [*map(_size_of, re.split("[x×,]", source))]
    return shapes


def input_files(declared: Sequence[TensorInfo], words: Sequence[str]) -> list[Path]:
    """The files that `read_feeds` reads. A shape gives a path that does not exist."""
    infos = {info.name: info for info in declared}
    return [_path(_split_name(word, infos)[1]) for word in words]


def has_ranges(word: str) -> bool:
    """Whether it is a shape in which a size is given as FIRST..LAST or FIRST..LAST/STEP."""
    source = word.rpartition("=")[2]
    return bool(_RANGE.search(source) and _SHAPE.fullmatch(_RANGE.sub("1", source)))


def with_drawn_sizes(word: str, seed: int) -> str:
    """Replace each range in a shape by a random size. Equal ranges and seeds give equal sizes."""
    random, (name, sign, source) = np.random.default_rng(seed), word.rpartition("=")

    def drawn(found: re.Match[str]) -> str:
        sizes = _range_of(found[0])
        return str(sizes[int(random.random() * ((sizes[-1] - sizes[0]) // sizes.step + 1))])

    return name + sign + _RANGE.sub(drawn, source) if has_ranges(word) else word


def with_noise(declared: Sequence[TensorInfo], feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Fills the inputs that are missing, at batch 1, provided the model fixes their other sizes."""
    filled = dict(feeds)
    for info in declared:
        if info.name not in feeds and not is_optional(info):
            shape = [_fixed_size(size) for size in info.shape]
            if None in shape[1:] or not info.has_rank:
                example = "x".join(str(size or (224 if i else 1)) for i, size in enumerate(shape))
                raise ArgumentError(
                    f"the input {info.name} has the open shape {info.shape}: "
                    f"give a file or a shape, such as {info.name}={example or '1x3x224x224'}"
                )
            filled[info.name] = _noise(info, [1 if size is None else size for size in shape])
    return filled


def is_optional(info: TensorInfo) -> bool:
    return info.type.startswith("optional(")


def _size_of(word: str) -> _Size:
    name, _, values = word.rpartition(":")
    if _SIZE_NAME.fullmatch(values):
        return values
    return (name, _range_of(values)) if name else _range_of(values)


def _range_of(size: str) -> range:
    found = _RANGE.fullmatch(size)
    first, last, step = map(int, found.groups("1") if found else (size, size, "1"))
    if last < first or not step:
        raise ArgumentError(f"a range must go upward in steps of 1 or more, got {size}")
    return range(first, last + 1, step)


def _named_first(
    words: Sequence[str], infos: Mapping[str, TensorInfo]
) -> list[tuple[str | None, str]]:
    return sorted((_split_name(word, infos) for word in words), key=lambda pair: pair[0] is None)


def _next_input(infos: Mapping[str, TensorInfo], taken: Mapping[str, object], source: str) -> str:
    for name in infos:
        if name not in taken:
            return name
    raise ArgumentError(f"no input is left for {source}: the model takes {[*infos]}")


def _split_name(word: str, infos: Mapping[str, TensorInfo]) -> tuple[str | None, str]:
    if "=" not in word or Path(word).exists():
        return None, word
    for name in infos:
        if word.startswith(f"{name}="):
            return name, word.removeprefix(f"{name}=")
    raise ArgumentError(f"{word} is no file, and names none of the model's inputs {[*infos]}")


def _path(source: str) -> Path:
    return Path(source).expanduser() if source.startswith("~/") else Path(source)


def _read(source: str, info: TensorInfo, pixels: str | None) -> Array | dict[str, Array]:
    path = _path(source)
    if _SHAPE.fullmatch(source) and not path.exists():
        return _noise(info, [*map(int, re.findall(r"\d+", source))])
    if path.suffix.lower() not in {".npy", ".npz"}:
        return _image_for(info, path, pixels)
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except _BAD_FILE_ERRORS as error:
        raise ArgumentError(f"{path} is damaged, or is not a NumPy file of numbers") from error


def _image_for(info: TensorInfo, path: Path, pixels: str | None) -> Array:
    image, shape = open_image(path), [_fixed_size(size) for size in info.shape]
    if len(shape) == 4 and (shape[1] in _COLOURS or shape[3] in _COLOURS):
        axis = 1 if shape[1] in _COLOURS else 3
        channels, (_, height, width) = shape.pop(axis), shape
        size = width or image.width, height or image.height
        is_integer = _dtype(info).kind in "biu"
        pixels = pixels or ("raw" if is_integer else "imagenet")
        tensor = np.moveaxis(to_tensor(image, size, channels or 3, pixels), 1, axis)
        converted = np.ascontiguousarray(tensor, _dtype(info))
        if is_integer and (converted != tensor).any():
            raise ArgumentError(
                f"the input {info.name} is a {info.type}, which cannot hold {path} with "
                f"--pixels {pixels}: its values are from {tensor.min():.3g} to {tensor.max():.3g}"
            )
        return converted
    raise ArgumentError(f"{path} is an image, but the input {info.name} has shape {info.shape}")


def _noise(info: TensorInfo, shape: Sequence[int]) -> Array:
    check_size(info.name, shape)
    random, dtype = np.random.default_rng([*info.name.encode()]), _dtype(info)
    if "float" in dtype.name:
        return np.asarray(random.standard_normal(tuple(shape), np.float32)).astype(dtype)
    if dtype == np.uint8:
        return random.integers(256, size=tuple(shape), dtype=np.uint8)
    if dtype.kind == "b" or "int" in dtype.name:
        return np.ones(shape, dtype)  # as a token, a mask or a length, a one is nearly always valid
    raise ArgumentError(f"the input {info.name} is a {info.type}, which only a file can give")


def _fixed_size(size: object) -> int | None:
    return size if isinstance(size, int) else None


def _dtype(info: TensorInfo) -> np.dtype[Any]:
    if info.dtype is None:
        raise ArgumentError(f"the input {info.name} is a {info.type}, which no file can give")
    return info.dtype
