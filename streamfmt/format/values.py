"""One Python value, to and from a type and bytes."""

from __future__ import annotations

import array
import contextlib
import datetime as dt
import decimal
import functools
import itertools
import struct
import sys
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgpack
import numpy as np

from streamfmt.errors import CorruptDataError, OptionError, StreamfmtError, UnsupportedValueError
from streamfmt.format import arrays, codecs, images, messages, times
from streamfmt.format.frames import Buffer
from streamfmt.format.limits import MAX_NESTING
from streamfmt.format.types import MISSING, NONE, ValueType, parse_type

Encoded = tuple[ValueType, bytes]
Data = memoryview | bytes

_BOOL, _INT, _FLOAT, _STR, _BYTES = map(ValueType, ("bool", "int", "float", "str", "bytes"))
_INTS, _LIST, _TUPLE, _DICT = map(ValueType, ("ints", "list", "tuple", "dict"))
_INT64, _FLOAT64, _COMPLEX128 = struct.Struct("<q"), struct.Struct("<d"), struct.Struct("<dd")
_TIMEDELTA = struct.Struct("<iii")

# What msgpack gives back unchanged. It passes an int past 64 bits to `default`.
_NATIVE = frozenset({type(None), bool, int, float, str, bytes})
_EXTENSION = 0

_DECODING_ERRORS = (ValueError, TypeError, ArithmeticError, struct.error)

# The caller's context could change the spelling, or turn malformed text into NaN.
_DECIMALS = decimal.Context(capitals=1, traps=[decimal.InvalidOperation])


def register_codec(name: str, cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    """Teach streamfmt to store instances of `cls`, in this process and its streamfmt workers.

    `encode` returns any supported value, and `decode` gets that value back. Only `name` is stored,
    so a reader registers the same codec.

    >>> sf.register_codec("fraction", Fraction, str, Fraction)
    """
    if cls in (*ENCODERS, list, tuple, dict):
        raise OptionError(f"{cls.__name__} is stored without a codec. Register one for a class of your own.")
    codecs.register(codecs.Codec(name, cls, encode, decode))


def encode(value: Any, depth: int = 0) -> Encoded:
    """Return a value's type and bytes. The bytes share no memory that could change."""
    cls = type(value)
    if encoder := ENCODERS.get(cls):
        return encoder(value)
    if cls is list:
        return _encode_list(value, depth)
    if cls is dict:
        return _DICT, _pack(value, depth)
    if cls is tuple:
        return _TUPLE, _pack(list(value), depth)
    if codec := codecs.BY_CLASS.get(cls):
        return ValueType("codec", codec.name), _pack([_run_codec(codec, value)], depth)
    if isinstance(value, np.generic) and cls.__module__ == "numpy":
        return arrays.encode_scalar(value)
    # Neither library is imported for a value that cannot be theirs.
    if (torch := sys.modules.get("torch")) and cls is torch.Tensor:
        return arrays.encode_tensor(value)
    if images.is_pil_image(value):
        return ValueType("pixels"), _pack(_load_pixels(value), depth)
    raise UnsupportedValueError(_unsupported_message(value))


class NotPlainError(Exception):
    """A value is, or holds, something that takes torch, Pillow or the user's code to decode."""


def decode(
    kind: ValueType, data: Data, *, open_images: bool = True, plain: bool = False, depth: int = 0
) -> Any:
    """Return the value that `encode` stored. Without `open_images`, a file stays an `Image`.

    With `plain`, which any thread may ask for, it raises NotPlainError before it calls other libraries.
    """
    if plain and kind.kind in ("image", "pixels", "codec", "tensor"):
        raise NotPlainError
    if kind.kind == "image":
        return images.open_image(data) if open_images else images.Image(data)
    if kind.kind in ("list", "tuple", "dict", "codec", "pixels"):
        return _decode_nested(kind, data, open_images, plain, depth)
    try:
        return _DECODERS[kind.kind](kind, data)
    except _DECODING_ERRORS as error:
        raise _malformed(kind, error) from error


def decode_all(kind: ValueType, parts: Collection[Buffer], *, plain: bool = False) -> list[Any]:
    """Return what `decode` makes of each part. The most common kinds take no Python call for each."""
    if kind.kind == "bytes":
        return list(map(bytes, parts))
    with contextlib.suppress(*_DECODING_ERRORS, NotPlainError):  # `decode` then handles it
        if kind.kind == "str":
            return list(map(str, parts, itertools.repeat("utf-8")))
        if (
            kind.kind in ("bool", "int", "float", "scalar")
            and kind.is_numeric
            and isinstance(parts, np.ndarray)
        ):
            numbers = parts.view(np.dtype(kind.dtype)).reshape(len(parts))
            return list(numbers) if kind.kind == "scalar" else numbers.tolist()
        if kind.kind in _DECODERS and kind.kind != "tensor":
            return list(map(_DECODERS[kind.kind], itertools.repeat(kind), parts))
        if kind.kind in ("list", "dict"):
            decoded = messages.unpack_all(parts, _refuse_extension)
            if set(map(type, decoded)) == {list if kind.kind == "list" else dict}:
                return decoded
    return [decode(kind, memoryview(part), plain=plain) for part in parts]


def _refuse_extension(code: int, payload: bytes) -> Any:
    raise NotPlainError


def _malformed(kind: ValueType, error: Exception) -> CorruptDataError:
    return CorruptDataError(f"a stored {kind.label} is malformed ({messages.fault(error)})")


def _encode_int(value: int) -> Encoded:
    try:
        return _INT, _INT64.pack(value)
    except struct.error:
        return ValueType("bigint"), value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)


def _encode_list(value: list[Any], depth: int) -> Encoded:
    if set(map(type, value)) <= {int}:
        try:
            return _INTS, array.array("i", value).tobytes()
        except OverflowError:
            pass
    return _LIST, _pack(value, depth)


def _run_codec(codec: codecs.Codec, value: Any) -> Any:
    try:
        return codec.encode(value)
    except Exception as error:
        raise UnsupportedValueError(f"the codec {codec.name!r} failed with {error!r}.") from error


def _load_pixels(image: Any) -> list[Any]:
    try:
        return images.to_pixels(image)
    except UnsupportedValueError:
        raise
    except Exception as error:  # Pillow reads a file lazily, and fails in many ways
        raise UnsupportedValueError(
            f"the PIL image cannot be loaded ({messages.fault(error)}). "
            "Write it while its file is open and whole."
        ) from error


def _unsupported_message(value: Any) -> str:
    cls = type(value)
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
    tensor = getattr(sys.modules.get("torch"), "Tensor", dict)
    plain = next((base for base in (*ENCODERS, list, tuple, tensor) if isinstance(value, base)), None)
    plain = dict if isinstance(value, Mapping) else plain
    convert = f"a plain {plain.__name__}" if plain else "a supported type, such as a list, dict or array"
    return f"type {name} cannot be stored. Convert it to {convert}, or call streamfmt.register_codec."


def _pack(value: Any, depth: int) -> bytes:
    packable = _with_extensions(value, depth)
    try:
        packed: bytes = msgpack.packb(
            packable, default=_extension, strict_types=True, unicode_errors="surrogatepass"
        )
    except ValueError as error:  # one item is past MessagePack's 4 GiB
        raise UnsupportedValueError("the value is past the limit of 1 GiB a sample. Split it.") from error
    return packed


def _with_extensions(value: Any, depth: int) -> Any:
    """Return `value` with an extension in place of all that msgpack would refuse or retype."""
    cls = type(value)
    if cls in _NATIVE:
        return value
    if cls is not list and cls is not dict:
        return _extension(value, depth)
    if depth >= MAX_NESTING:
        raise UnsupportedValueError(
            f"the value is nested more than {MAX_NESTING} levels deep, or holds itself. Flatten it."
        )
    flat = _NATIVE.issuperset(map(type, value))
    if cls is list:
        return value if flat else [_with_extensions(item, depth + 1) for item in value]
    if flat:
        return {
            key: item if type(item) in _NATIVE else _with_extensions(item, depth + 1)
            for key, item in value.items()
        }
    _check_keys(value, depth + 1)
    return {
        _with_extensions(key, depth + 1): _with_extensions(item, depth + 1) for key, item in value.items()
    }


def _check_keys(value: dict[Any, Any], depth: int) -> None:
    """Refuse keys such as tensors and images, which no copy equals, so that no entry is lost."""
    for key in value:
        if type(key) not in _NATIVE:
            encoded = encode(key, depth)
            try:
                found = decode(*encoded) in {key}
            except Exception:  # noqa: BLE001 - it does not decode, or has no hash
                found = False
            if not found:
                raise UnsupportedValueError(
                    f"a dict's key of type {type(key).__name__} would not come back equal. "
                    "Use str or int keys."
                )


def _extension(value: Any, depth: int = 0) -> Any:
    kind, data = encode(value, depth)
    described = msgpack.packb(kind)
    return msgpack.ExtType(_EXTENSION, len(described).to_bytes(2, "little") + described + data)


@functools.lru_cache(maxsize=256)
def _extension_type(described: bytes) -> ValueType:
    return parse_type(messages.unpack(described))


def _unpack(data: Data, expected: type, extension: Callable[[int, bytes], Any] = msgpack.ExtType) -> Any:
    value = messages.unpack(data, extension)
    if type(value) is not expected:
        raise CorruptDataError(f"a stored {expected.__name__} holds a {type(value).__name__}")
    return value


class _InnerValueError(Exception):
    """Carries an error of an image or a codec past the handler that reports malformed bytes."""


def _decode_nested(kind: ValueType, data: Data, open_images: bool, plain: bool, depth: int) -> Any:
    def extension(code: int, payload: bytes) -> Any:
        if code != _EXTENSION or depth >= MAX_NESTING:
            raise CorruptDataError("a stored value has an unknown extension, or is nested too deeply")
        end = 2 + int.from_bytes(payload[:2], "little")
        inner = _extension_type(payload[2:end])
        try:
            return decode(
                inner, memoryview(payload)[end:], open_images=open_images, plain=plain, depth=depth + 1
            )
        except Exception as error:
            raise _InnerValueError(error) from error

    try:
        value = _unpack(data, dict if kind.kind == "dict" else list, extension)
        if kind.kind == "pixels":
            return images.from_pixels(value)
        if kind.kind == "codec":
            (value,) = value
    except _InnerValueError as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    except StreamfmtError:
        raise
    except (ValueError, TypeError, ArithmeticError, LookupError) as error:
        raise _malformed(kind, error) from error
    if kind.kind == "codec":
        return codecs.decode(kind.name, value)
    return tuple(value) if kind.kind == "tuple" else value


#: What `encode` does with the types that hold no other values.
ENCODERS: dict[type, Callable[[Any], Encoded]] = {
    type(None): lambda value: (NONE, b""),
    bool: lambda value: (_BOOL, b"\x01" if value else b"\x00"),
    int: _encode_int,
    float: lambda value: (_FLOAT, _FLOAT64.pack(value)),
    complex: lambda value: (ValueType("complex"), _COMPLEX128.pack(value.real, value.imag)),
    str: lambda value: (_STR, value.encode("utf-8", "surrogatepass")),
    bytes: lambda value: (_BYTES, value),
    bytearray: lambda value: (ValueType("bytearray"), bytes(value)),
    np.ndarray: arrays.encode_array,
    np.memmap: arrays.encode_array,
    images.Image: lambda value: (ValueType("image"), value.data),
    dt.datetime: lambda value: (ValueType("datetime"), _pack(times.to_fields(value), 0)),
    dt.date: lambda value: (ValueType("date"), value.isoformat().encode()),
    dt.time: lambda value: (ValueType("time"), _pack(times.to_fields(value), 0)),
    dt.timedelta: lambda span: (
        ValueType("timedelta"),
        _TIMEDELTA.pack(span.days, span.seconds, span.microseconds),
    ),
    decimal.Decimal: lambda value: (ValueType("decimal"), _DECIMALS.to_sci_string(value).encode()),
    uuid.UUID: lambda value: (ValueType("uuid"), value.bytes),
}

_DECODERS: dict[str, Callable[[ValueType, Data], Any]] = {
    MISSING.kind: lambda kind, data: None,
    "none": lambda kind, data: None,
    "bool": lambda kind, data: struct.unpack("?", data)[0],
    "int": lambda kind, data: _INT64.unpack(data)[0],
    "bigint": lambda kind, data: int.from_bytes(data, "little", signed=True),
    "float": lambda kind, data: _FLOAT64.unpack(data)[0],
    "complex": lambda kind, data: complex(*_COMPLEX128.unpack(data)),
    "str": lambda kind, data: str(data, "utf-8", "surrogatepass"),
    "bytes": lambda kind, data: bytes(data),
    "bytearray": lambda kind, data: bytearray(data),
    "ints": lambda kind, data: np.frombuffer(data, kind.dtype).tolist(),
    "array": arrays.decode_array,
    "scalar": lambda kind, data: arrays.decode_array(kind, data)[()],
    "tensor": lambda kind, data: arrays.to_tensor(arrays.decode_array(kind, data), kind),
    "date": lambda kind, data: dt.date.fromisoformat(str(data, "ascii")),
    "time": lambda kind, data: times.from_fields(dt.time, _unpack(data, list)),
    "datetime": lambda kind, data: times.from_fields(dt.datetime, _unpack(data, list)),
    "timedelta": lambda kind, data: dt.timedelta(*_TIMEDELTA.unpack(data)),
    "decimal": lambda kind, data: decimal.Decimal(str(data, "ascii"), _DECIMALS),
    "uuid": lambda kind, data: uuid.UUID(bytes=bytes(data)),
}
