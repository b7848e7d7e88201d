"""Operators on strings, which behave as ONNX Runtime's do."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.errors import ModelError, check_choice
from weldnn.onnx.size_guard import guard_size

_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_CLASS_OR_ESCAPE = re.compile(r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]|\\.|\{(?=,)", re.DOTALL)


def concat(a: Array, b: Array) -> Any:
    guard_size(np.broadcast_shapes(a.shape, b.shape))
    return a + b


class RegexFullMatch:
    """The pattern is in RE2's syntax, whose classes such as `\\d` hold only ASCII."""

    def __init__(self, *, pattern: str) -> None:
        self._pattern = re.compile(_CLASS_OR_ESCAPE.sub(_in_pythons_syntax, pattern))

    def __call__(self, x: Array) -> Array:
        return np.array([bool(self._pattern.fullmatch(text)) for text in x.flat]).reshape(x.shape)


def _in_pythons_syntax(token: re.Match[str]) -> str:
    def spelled_out(name: re.Match[str]) -> str:
        check_choice("a class of characters", name[1], _NAMED_CLASSES)
        return _NAMED_CLASSES[name[1]]

    if (text := token[0]) in {"{", r"\z"}:
        return r"\{" if text == "{" else r"\Z"
    text = re.sub(r"\[:(\^?\w+):\]", spelled_out, text)
    return f"(?a:{text})" if re.search(r"\\[bdswBDSW]", text) else text


def normalize(
    x: Array,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """StringNormalizer: drop the stop words, and change the case of the others."""
    check_choice("case_change_action", case_change_action, ("LOWER", "NONE", "UPPER"))
    if not x.ndim or x.shape[:-1] not in {(), (1,)}:
        raise ModelError(f"it takes a vector or one row, got shape {x.shape}")
    compared = partial(_in_case, "NONE" if is_case_sensitive else "LOWER", locale)
    dropped = {*map(compared, stopwords)}
    kept = [_in_case(case_change_action, locale, w) for w in x.flat if compared(w) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


def _in_case(case: str, locale: str, text: str) -> str:
    """Change the case letter for letter, as the C library does, so ß does not become SS."""
    if case == "NONE":
        return text
    if re.match("(az|tr)([-_.]|$)", locale):  # these languages keep the dot of an i, or its lack
        text = text.translate(str.maketrans("İI", "iı") if case == "LOWER" else {ord("i"): "İ"})  # noqa: RUF001
    changed = map(str.lower if case == "LOWER" else str.upper, text)
    return "".join(new if len(new) == 1 else old for old, new in zip(text, changed, strict=True))


def split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """Without a delimiter, it splits at runs of spaces."""

    def parts(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        if not (text := text.strip(" ")):
            return []
        return re.split(" +", text, maxsplit=max(maxsplit, 0)) if maxsplit else [text]

    rows = [*map(parts, x.flat)]
    longest = max(map(len, rows), default=0)
    guard_size([x.size, longest])
    padded = np.array([row + [""] * (longest - len(row)) for row in rows], object)
    return padded.reshape(*x.shape, longest), np.array([*map(len, rows)]).reshape(x.shape)


class TfIdfVectorizer:
    def __init__(
        self,
        *,
        max_gram_length: int,
        max_skip_count: int,
        min_gram_length: int,
        mode: str,
        ngram_counts: list[int],
        ngram_indexes: list[int],
        pool_int64s: Sequence[int] = (),
        pool_strings: Sequence[str] = (),
        weights: Sequence[float] = (),
    ) -> None:
        check_choice("mode", mode, ("IDF", "TF", "TFIDF"))
        pool: Sequence[Any] = pool_strings or pool_int64s
        spans = zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True)
        grams = [
            tuple(pool[start : start + length])
            for length, (first, end) in enumerate(spans, 1)
            for start in range(first, end, length)
        ]
        if len(grams) > min(len(ngram_indexes), len(weights or grams)) or min(ngram_indexes) < 0:
            raise ModelError(
                f"each of its {len(grams)} n-grams needs an index from 0 up and a weight"
            )
        weighted = zip(
            ngram_indexes, weights if weights and mode != "TF" else repeat(1.0), strict=False
        )
        self._terms = dict(zip(grams, weighted, strict=False))
        """The column and the weight of each n-gram."""
        self._lengths = range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1)
        self._most_skipped, self._width = max_skip_count, max(ngram_indexes) + 1
        self._counts_once = mode == "IDF"

    def __call__(self, x: Array) -> Array:
        if x.ndim > 2:
            raise ModelError(f"it takes a vector or a matrix, got shape {x.shape}")
        rows = np.atleast_2d(x).tolist()
        guard_size([len(rows), self._width])
        counts = np.zeros((len(rows), self._width))
        for row, own in zip(rows, counts, strict=True):
            for length in self._lengths:
                most_skipped = min(self._most_skipped, len(row)) if length > 1 else 0
                for step in range(1, most_skipped + 2):
                    for gram in zip(*(row[i * step :] for i in range(length)), strict=False):
                        if gram in self._terms:
                            column, weight = self._terms[gram]
                            own[column] = weight + (0 if self._counts_once else own[column])
        return counts.reshape(*x.shape[:-1], self._width)
