"""Samples as encoded rows, and the limits on their keys and size."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import Any

from streamfmt.errors import UnsupportedValueError
from streamfmt.format import limits
from streamfmt.format.values import ENCODERS, encode

#: A column's key: a dict's key, a place in a tuple, or None for a sample that is one value.
Key = str | int | None

#: An encoded sample: its keys, its cells, and the total size of its values. The cells are each value's type
#: followed by its bytes.
#: The list is flat because millions of small pairs would keep the garbage collector busy.
Row = tuple[tuple[Key, ...], Sequence[Any], int]

_ONLY_STR = frozenset({str})


def encode_sample(sample: Any) -> Row:
    """Return a sample as a row. An error names the key, and leaves it to the caller to name the sample."""
    keys: tuple[Key, ...] = (None,)
    values: Any = (sample,)
    if type(sample) is dict:
        if _ONLY_STR.issuperset(map(type, sample)):
            keys, values = tuple(sample), sample.values()
    elif type(sample) is tuple and sample:
        keys, values = tuple(range(len(sample))), sample
    cells: list[Any] = []
    size = 0
    try:
        for value in values:
            cell = (ENCODERS.get(type(value)) or encode)(value)  # which spares most values a call
            cells += cell
            size += len(cell[1])
    except UnsupportedValueError as error:
        if (key := keys[len(cells) // 2]) is None:
            raise
        raise UnsupportedValueError(f"key {key!r}: {error}") from error.__cause__
    if size > limits.MAX_SAMPLE_BYTES:
        raise too_large(size)
    return keys, cells, size


def too_large(size: int) -> UnsupportedValueError:
    """Return the error for a sample of this many bytes."""
    return UnsupportedValueError(f"its {size:,} bytes are past the limit of 1 GiB a sample. Split it.")


def check_keys(keys: Collection[Key], known: int = 0) -> None:
    """Refuse new keys that would take a dataset with `known` others past the format's limits."""
    if known + len(keys) > limits.MAX_COLUMNS:
        raise UnsupportedValueError(
            f"the dataset would have more than {limits.MAX_COLUMNS} columns. "
            "Put keys that vary in a dict under one key, and store a long tuple as a list."
        )
    for key in keys:
        if not isinstance(key, str) or (key.isascii() and len(key) <= limits.MAX_NAME_BYTES):
            continue
        if len(key.encode("utf-8", "surrogatepass")) > limits.MAX_NAME_BYTES:
            raise UnsupportedValueError(
                f"the key {key[:40]!r}... is longer than {limits.MAX_NAME_BYTES} bytes. Shorten it."
            )
        if json.loads(json.dumps(key)) != key:  # the index is JSON, which would join the two
            raise UnsupportedValueError(
                f"the key {key!r} holds a surrogate pair as two characters. Join them, or rename the key."
            )


def form_of(keys: Sequence[Key]) -> str:
    """Return the outer form of a sample with these keys: "dict", "tuple" or "value"."""
    if not keys or isinstance(keys[0], str):
        return "dict"
    return "value" if keys[0] is None else "tuple"
