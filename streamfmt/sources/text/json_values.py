"""Parses one JSON value exactly, and finds where values end without parsing them."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamfmt.format.limits import MAX_NESTING
from streamfmt.sources.reader import PIECE_BYTES, Bad
from streamfmt.sources.text.encodings import UNDECODABLE

_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep, which is the limit."
# A byte-order mark also starts a line where files were joined with `cat`.
_PADDING = " \t\r\n\ufeff"

_QUOTE = ord('"')
_IS_STRUCTURE = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class _RepeatedKeyError(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise _RepeatedKeyError(collections.Counter(key for key, _ in pairs).most_common(1)[0][0])
    return value


# Faster parsers round integers past 64 bits, refuse NaN, and keep quiet about a repeated key.
_decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode


def parse(data: bytes) -> Any:
    """Return the value that `data` holds, or a `Bad`."""
    try:
        text = data.decode().lstrip(_PADDING)
        value, end = _decode(text)
        if end < len(text) and text[end:].strip(_PADDING):
            raise json.JSONDecodeError("More text after the value", text, end)
    except UnicodeDecodeError:
        return Bad(UNDECODABLE)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}" + (f" of the record's line {error.lineno}" if "\n" in text else "")
        excerpt = text[max(error.pos - 20, 0) : error.pos + 20]
        return Bad(f"it is not valid JSON: {error.msg.removesuffix(' at')} at {place}, near {excerpt!r}.")
    except _RepeatedKeyError as error:
        return Bad(f"the key {error.args[0][:80]!r} appears twice in one object, and a value would be lost.")
    except RecursionError:
        return Bad(_TOO_DEEP)
    except ValueError:
        return Bad("it holds an integer of more digits than Python reads. Write it as a string.")
    return value


def marks(data: bytes) -> Iterator[tuple[int, bytes, bool]]:
    """Yield the commas and closing brackets that are inside no value of `data`.

    Each comes as its position, the byte, and whether it closes something that began before `data`.
    """
    for positions, depths in _outer_marks(data):
        for position, depth in zip(positions.tolist(), depths.tolist()):
            yield position, data[position : position + 1], depth < 0


def after_last_item(data: bytes) -> int:
    """Return where the last whole item of an array ends in `data`, or 0. It is a `Boundary`."""
    codes, end = np.frombuffer(data, np.uint8), 0
    for positions, _ in _outer_marks(data):
        end = int(positions[codes[positions] == ord(",")].max(initial=end - 1)) + 1
    return end


def after_last_value(data: bytes) -> int:
    """Return where the last whole object or array ends in `data`, or 0. It is a `Boundary`."""
    return max((int(positions.max(initial=-1)) + 1 for positions, _ in _outer_marks(data)), default=0)


def _outer_marks(data: bytes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    quotes = depth = 0
    for start in range(0, len(data), PIECE_BYTES):
        window = data[start : start + PIECE_BYTES]
        positions = np.flatnonzero(np.frombuffer(window.translate(_IS_STRUCTURE), np.bool_))
        codes = np.frombuffer(window, np.uint8)[positions]
        is_quote = codes == _QUOTE
        outside = ((quotes + np.cumsum(is_quote)) % 2 == 0) & ~is_quote
        changes = _DEPTH_CHANGE[codes[outside]]
        depths = depth + np.cumsum(changes, dtype=np.int64)
        outer = (depths <= 0) & (changes <= 0)
        yield start + positions[outside][outer], depths[outer]
        quotes += int(is_quote.sum())
        depth += int(changes.sum(dtype=np.int64))
