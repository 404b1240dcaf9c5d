"""The values in litdata's items, by the name that its index gives each one's encoding."""

from __future__ import annotations

import io
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from streamfmt.sources import media
from streamfmt.sources.formats.serialized import list_of, pixels

# By litdata's numbers for them. Tensors are read as NumPy arrays, which have no bfloat16 (10).
_NUMPY_CODES = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 ?"
_TORCH_CODES = "f4 f4 f8 f8 c8 c8 c16 c16 f2 f2 bfloat16 u1 i1 i2 i2 i4 i4 i8 i8 ? u2"
_NUMPY_DTYPES, _TORCH_DTYPES = _NUMPY_CODES.split(), _TORCH_CODES.split()
_FILES = ("bytes", "file", "audio", "video", "pdf", "nifti", "mesh", "tifffile")


def decoder(encoding: str) -> Callable[[bytes], Any] | None:
    """Return the decoder of an encoding, or None if it is pickled or unknown."""
    name = encoding.partition(":")[0]
    if name in ("no_header_numpy", "no_header_tensor"):
        return lambda data: np.frombuffer(data, vector_dtype(encoding))
    return bytes if name in _FILES else _DECODERS.get(name)


def vector_dtype(encoding: str) -> np.dtype[Any]:
    """Return the dtype of an array that is stored with no header. It raises as a decoder does."""
    name, _, code = encoding.partition(":")
    return np.dtype({"no_header_numpy": _NUMPY_DTYPES, "no_header_tensor": _TORCH_DTYPES}[name][int(code)])


def assemble(spec: dict[str, Any], leaves: Iterator[Any]) -> Any:
    """Return the item that a tree's description makes of its leaves."""
    if spec["type"] is None:
        return next(leaves)
    children = [assemble(child, leaves) for child in spec["children_spec"]]
    if spec["type"] in ("builtins.dict", "collections.OrderedDict"):
        return dict(zip(spec["keys"], children, strict=True))
    return children if spec["type"] == "builtins.list" else tuple(children)


def parse_spec(text: str) -> dict[str, Any]:
    """Return the description of an item's tree, with the keys of its dicts."""

    def with_keys(node: dict[str, Any]) -> dict[str, Any]:
        context = node.get("context")
        return node | {"keys": json.loads(context) if isinstance(context, str) and context[:1] == "[" else ()}

    _, spec = json.loads(text, object_hook=with_keys)
    return dict(spec)


def _array(data: bytes, order: str, dtypes: list[str]) -> np.ndarray:
    code, dimensions = struct.unpack_from(f"{order}2I", data)
    shape = np.frombuffer(data, f"{order}u4", dimensions, offset=8).tolist()
    return np.frombuffer(data, dtypes[code], offset=8 + 4 * dimensions).reshape(shape)


class _Nested:
    """Reads litdata's binary form of a list or a dict, in which a byte before each value tells its kind."""

    def __init__(self, data: bytes) -> None:
        self._stream = io.BytesIO(data)

    def value(self) -> Any:
        match self._number("B"):
            case 0:
                return json.loads(self._text())
            case 1:
                return [self._text() for _ in range(self._number("I"))]
            case 2 | 3 | 4 as kind:
                return [self._number("qd?"[kind - 2]) for _ in range(self._number("I"))]
            case 5:
                return {self._text(): self.value() for _ in range(self._number("I"))}
            case 6:
                rows, keys = self._number("I"), [self._text() for _ in range(self._number("I"))]
                if not keys and rows > 1 << 20:  # they take no bytes, so nothing else would end them
                    raise ValueError(f"a list claims {rows:,} empty records")
                return [{key: self.value() for key in keys} for _ in range(rows)]
            case 7 | 17:
                return self._text()
            case 8 | 9 | 10 | 18 | 19 | 20 as kind:
                return self._number("qd?"[(kind - 8) % 10])
            case 11 | 16:
                return None
            case kind:
                raise ValueError(f"a nested value has the unknown kind {kind}")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._stream.read(struct.calcsize(f"<{code}")))[0]

    def _text(self) -> str:
        return self._stream.read(self._number("I")).decode()


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "str": bytes.decode,
    "text": bytes.decode,
    "bool": lambda data: struct.unpack("?", data)[0],
    "int": lambda data: struct.unpack("<q", data)[0],
    "float": lambda data: struct.unpack("<d", data)[0],
    "json": lambda data: json.loads(data) if data[0] > 32 else _Nested(data).value(),
    "numpy": lambda data: _array(data, "<", _NUMPY_DTYPES),
    "tensor": lambda data: _array(data, ">", _TORCH_DTYPES),
    "pil": pixels,
    "jpeg": media.checked_image,
    "image": media.checked_image,
    "jpeg_array": list_of(media.checked_image, 0),
}
