"""Any stored value as JSON."""

from __future__ import annotations

import base64
import datetime as dt
import decimal
import io
import json
import math
import sys
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from streamfmt.errors import UnsupportedValueError
from streamfmt.format.images import Image

#: Is told of each change of type, in words such as "bytes as base64 text".
Note = Callable[[str], object]

#: The types that JSON holds as they are.
SAME = frozenset({type(None), bool, int, str})
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def to_json(value: Any, note: Note) -> bytes:
    """Return a value as JSON, in UTF-8."""
    return dump(to_plain(value, note))


def dump(plain: Any) -> bytes:
    """Return what `to_plain` made as JSON, in UTF-8."""
    try:
        text = _encode(plain)
    except ValueError:  # an int of more digits than Python prints unasked
        limit = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(0)
        try:
            text = _encode(plain)
        finally:
            sys.set_int_max_str_digits(limit)
    if not text.isascii():
        # Some readers end a line at these too.
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return text.encode("utf-8", "backslashreplace")  # a lone surrogate becomes its JSON escape


def to_plain(value: Any, note: Note) -> Any:
    """Return a value in the types that JSON has."""
    cls = type(value)
    if cls in SAME:
        return value
    if cls is float:
        if not math.isfinite(value):
            note("NaN and Infinity as those words, which Python reads and strict JSON lacks")
        return value
    if cls is list or cls is tuple:
        if cls is tuple:
            note("tuples as lists")
        return value if SAME.issuperset(map(type, value)) else [to_plain(item, note) for item in value]
    if cls is dict:
        if {str}.issuperset(map(type, value)):
            return {key: to_plain(item, note) for key, item in value.items()}
        note("dicts whose keys are not all text as lists of [key, value]")
        return [[to_plain(key, note), to_plain(item, note)] for key, item in value.items()]
    if cls in _LEAVES:
        change, convert = _LEAVES[cls]
        note(change)
        return to_plain(convert(value), note)
    if (array := as_array(value)) is not None:
        return _plain_array(array, note)
    note("PIL images as the base64 text of a PNG or TIFF file")
    return _base64(image_file(value))


def _plain_array(array: np.ndarray, note: Note) -> Any:
    note("arrays and tensors as lists" if array.ndim else "NumPy and torch scalars as plain values")
    if array.dtype.kind in "Mm":
        note("NumPy times as text")
        return _times(array)
    exact = array.dtype.kind in "biuU" or (array.dtype.kind == "f" and np.isfinite(array).all())
    return array.tolist() if exact else to_plain(array.tolist(), note)


def _times(array: Any) -> Any:
    return [_times(part) for part in array] if array.ndim else str(array[()])


def as_array(value: Any) -> np.ndarray | None:
    """Return an array, a tensor or a NumPy scalar as an array, and anything else as None."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # NumPy lacks bfloat16 and float8, and float32 holds them exactly.
        narrow = value.is_floating_point() and value.element_size() < 4
        return np.asarray((value.float() if narrow else value).numpy())
    return None


def image_file(image: Any) -> bytes:
    """Return a PIL image as a file that keeps its mode and pixels."""
    file = io.BytesIO()
    try:
        image.save(file, "PNG" if image.mode in _PNG_MODES else "TIFF")
    except (OSError, ValueError, SystemError) as error:
        raise UnsupportedValueError(
            f"A {image.mode} image of {image.width} x {image.height} pixels fits no PNG or TIFF file "
            f"({error}). Leave its column out with --columns."
        ) from error
    return file.getvalue()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _duration(span: dt.timedelta) -> str:
    seconds, microseconds = divmod(abs(span // dt.timedelta(microseconds=1)), 10**6)
    fraction = f".{microseconds:06d}".rstrip("0").rstrip(".")
    return f"{'-' if span.days < 0 else ''}PT{seconds}{fraction}S"


_LEAVES: dict[type, tuple[str, Callable[[Any], Any]]] = {
    bytes: ("bytes as base64 text", _base64),
    bytearray: ("bytes as base64 text", _base64),
    Image: ("image files as base64 text", lambda image: _base64(image.data)),
    complex: ("complex numbers as [real, imaginary]", lambda number: [number.real, number.imag]),
    dt.date: ("dates as ISO 8601 text", dt.date.isoformat),
    dt.time: ("times as ISO 8601 text", dt.time.isoformat),
    dt.datetime: ("times as ISO 8601 text", dt.datetime.isoformat),
    dt.timedelta: ("durations as ISO 8601 text", _duration),
    decimal.Decimal: ("decimals as text", str),
    uuid.UUID: ("UUIDs as text", str),
}
