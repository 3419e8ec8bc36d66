"""Strings and n-grams. A string tensor is an object array of `str`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import check_broadcast, choose, full, optional_module
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import format_shape


@kernel("StringConcat", host_only=True)
def concatenate(x: HostArray, y: HostArray) -> HostArray:
    check_broadcast(x, y)
    return np.asarray(x + y, object)


@kernel("StringSplit", host_only=True)
def split(x: HostArray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[HostArray, HostArray]:
    texts: list[str] = x.ravel().tolist()
    rows = [(text if delimiter else text.strip()).split(delimiter or None, maxsplit) if text else [] for text in texts]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape((*x.shape, width)), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


@kernel("StringNormalizer", host_only=True)
def normalize(
    x: HostArray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> HostArray:
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"needs shape [C] or [1,C], got {format_shape(x.shape)}")
    if locale[:2].lower() in ("tr", "az", "lt"):
        raise NotImplementedError(f"locale={locale!r}, which has its own rules for case, is not implemented")
    change = choose("case_change_action", case_change_action, {"NONE": str, "LOWER": str.lower, "UPPER": str.upper})
    key: Any = str if is_case_sensitive else str.lower
    dropped = set(map(key, stopwords))
    words = [change(word) for word in x.flat if key(word) not in dropped] or [""]
    return np.array(words, object).reshape((*x.shape[:-1], len(words)))


@kernel("RegexFullMatch", host_only=True)
def full_match(x: HostArray, *, pattern: str = "") -> HostArray:
    # RE2 is the syntax that the standard names, and no pattern can make it take exponential time.
    re2 = optional_module("re2")
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid RE2") from error
    return np.array([compiled.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


@kernel("TfIdfVectorizer", host_only=True)
def count_ngrams(
    x: HostArray,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> HostArray:
    choose("mode", mode, ("TF", "IDF", "TFIDF"))
    if x.ndim > 2:
        raise ValueError(f"needs rank 1 or 2, got rank {x.ndim}")
    pool = tuple(pool_strings or pool_int64s)
    spans = zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True)
    grams = [pool[i : i + n] for n, (start, stop) in enumerate(spans, 1) for i in range(start, stop, n)]
    if len(grams) != len(ngram_indexes):
        raise ValueError(f"needs an index for each of the pool's {len(grams)} n-grams, got {len(ngram_indexes)}")
    numbers = {gram: number for number, gram in enumerate(grams)}
    rows = np.atleast_2d(x).tolist()
    found = np.zeros((len(rows), len(grams)), np.float32)
    for row, tally in zip(rows, found, strict=True):
        for n in range(min_gram_length, min(max_gram_length, len(row)) + 1):
            for step in range(1, 2 if n == 1 else min(max_skip_count, len(row)) + 2):
                reach = (n - 1) * step
                for start in range(len(row) - reach):
                    if (number := numbers.get(tuple(row[start : start + reach + 1 : step]))) is not None:
                        tally[number] += 1
    if mode != "TF":
        found = (found.clip(None, 1) if mode == "IDF" else found) * np.array(weights or 1, np.float32)
    width = max(ngram_indexes) + 1
    y = full(found, (len(rows), width), 0)
    np.add.at(y.T, list(ngram_indexes), found.T)
    return np.asarray(y if x.ndim == 2 else y[0])
