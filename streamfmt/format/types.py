"""The type of a stored value: what its bytes mean."""

from __future__ import annotations

import functools
import math
import re
import reprlib
from typing import Any, NamedTuple

import numpy as np

from streamfmt.errors import CorruptDataError
from streamfmt.format.limits import MAX_CODEC_NAME, MAX_DIMENSIONS, MAX_SAMPLE_BYTES

#: The NumPy dtype that holds each tensor dtype. Those that NumPy lacks are held as integers.
TENSOR_DTYPES = {
    "bool": "|b1",
    "uint8": "|u1",
    "uint16": "<u2",
    "uint32": "<u4",
    "uint64": "<u8",
    "int8": "|i1",
    "int16": "<i2",
    "int32": "<i4",
    "int64": "<i8",
    "float16": "<f2",
    "float32": "<f4",
    "float64": "<f8",
    "complex64": "<c8",
    "complex128": "<c16",
    "bfloat16": "<i2",
    "float8_e4m3fn": "|u1",
    "float8_e5m2": "|u1",
}
_NUMPY_DTYPE = re.compile(
    r"\|(b1|[iu]1|S[1-9][0-9]{0,8})"
    r"|[<>]([iuf][248]|c8|c16|U[1-9][0-9]{0,7}|[Mm]8(\[([1-9][0-9]{0,8})?([YMWDhm]|[munpfa]?s)\])?)"
)
_NUMBERS = {"bool": "|b1", "int": "<i8", "float": "<f8", "ints": "<i4"}
_PLAIN_KINDS = frozenset(
    {"missing", "none", "bigint", "complex", "str", "bytes", "bytearray", "list", "tuple", "dict"}
    | {"date", "time", "datetime", "timedelta", "decimal", "uuid", "image", "pixels", *_NUMBERS}
)

Shape = tuple[int | None, ...]


class ValueType(NamedTuple):
    """A kind of value, with its dtype or codec name, and its shape if it is an array.

    A first dimension of None follows from the value's length, so ragged rows share one type.
    """

    kind: str
    name: str = ""
    shape: Shape = ()

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype of the stored elements, if the value is a number or an array."""
        return _dtype(self.kind, self.name)

    @property
    def is_numeric(self) -> bool:
        """Whether torch has the elements' dtype."""
        return self.dtype is not None and self.dtype.kind in "biufc" and self.dtype.str[0] != ">"

    @property
    def tensor_dtype(self) -> str:
        """The name of the torch dtype that a batch of such numbers has."""
        return self.name if self.kind == "tensor" else _dtype_name(self.dtype)

    @property
    def is_vector(self) -> bool:
        """Whether the value is a run of numbers, whose elements the index counts."""
        return self.is_numeric and (self.kind == "ints" or self.shape == (None,))

    @property
    def label(self) -> str:
        """The type as people read it."""
        if self.kind in ("array", "scalar"):
            return f"{self.kind}[{self.dtype}]"
        if self.kind == "ints":
            return "list[int]"
        return f"{self.kind}[{self.name}]" if self.name else self.kind

    def shape_for(self, length: int) -> tuple[int, ...]:
        """Return the shape of a number or array of this type that is `length` bytes long."""
        shape: Any = (None,) if self.kind == "ints" else self.shape
        itemsize = self.dtype.itemsize if self.dtype is not None else 0
        if shape and shape[0] is None:
            shape = (length // max(1, itemsize * math.prod(shape[1:])), *shape[1:])
        if math.prod(shape) * itemsize != length:
            raise CorruptDataError(f"{length} bytes are no value of type {self.label}")
        return tuple(shape)


MISSING = ValueType("missing")
NONE = ValueType("none")


def storable(dtype: np.dtype[Any]) -> bool:
    """Return whether a NumPy dtype means the same on every machine."""
    return dtype.fields is None and _NUMPY_DTYPE.fullmatch(dtype.str) is not None


def is_codec_name(name: object) -> bool:
    """Return whether a codec may have this name."""
    return isinstance(name, str) and 0 < len(name) <= MAX_CODEC_NAME and name.isprintable()


def parse_type(stored: Any) -> ValueType:
    """Return the type that a stored [kind, name, shape] describes."""
    if isinstance(stored, (list, tuple)) and len(stored) == 3:
        kind, name, shape = stored
        well_formed = (
            type(kind) is type(name) is str and type(shape) in (list, tuple) and _is_valid_shape(kind, shape)
        )
        if well_formed and _is_known_name(kind, name):
            return ValueType(kind, name, tuple(shape))
    raise CorruptDataError(f"unknown value type {reprlib.repr(stored):.80}")


def _is_known_name(kind: str, name: str) -> bool:
    if kind in _PLAIN_KINDS:
        return not name
    if kind == "codec":
        return is_codec_name(name)
    # The length is checked first, so that no long name stays in the cache of `_dtype`.
    return len(kind + name) < 32 and _dtype(kind, name) is not None


def _is_valid_shape(kind: str, shape: Any) -> bool:
    if kind not in ("array", "tensor"):
        return not shape
    sizes = shape[1:] if shape and shape[0] is None else shape
    return (
        len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in sizes)
        and math.prod(size or 1 for size in sizes) <= MAX_SAMPLE_BYTES
    )


_dtype_name = functools.lru_cache(maxsize=1024)(str)  # NumPy works a name out in Python


@functools.lru_cache(maxsize=1024)
def _dtype(kind: str, name: str) -> np.dtype[Any] | None:
    if kind in ("array", "scalar"):
        return np.dtype(name) if _NUMPY_DTYPE.fullmatch(name) else None
    text = TENSOR_DTYPES.get(name) if kind == "tensor" else _NUMBERS.get(kind)
    return None if text is None else np.dtype(text)
