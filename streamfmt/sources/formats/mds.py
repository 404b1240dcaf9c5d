"""mosaic's MDS shards. Each describes its own columns, so it is read without the folder's index."""

from __future__ import annotations

import decimal
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streamfmt.errors import InputError
from streamfmt.sources import media
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats.serialized import MALFORMED, list_of, pixels, split
from streamfmt.sources.reader import PIECE_BYTES, Bad, Reader, Records

_Column = tuple[str, str, int | None]  # name, encoding, and size where that is fixed

# An array's first byte is its dtype's bits, plus 1 if signed or 2 if floating.
_DTYPES = {
    bits + code: f"{kind}{bits}"
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate(("uint", "int", "float"))
    if (kind, bits) != ("float", 8)
}


@dataclass(frozen=True, slots=True)
class _Samples:
    first: int
    columns: list[_Column]
    data: list[bytes]


class MdsReader(Reader[_Samples]):
    unit = "sample"

    def cut(self, file: SourceFile) -> Iterator[_Samples]:
        if file.name.lower().endswith((".br", ".snappy")):
            raise InputError("brotli and snappy are not read. Decompress the shards, or see docs/convert.md.")
        with open_content(self.files, file) as (stream, _):
            columns, sizes = _read_header(stream)
            piece, size = _Samples(1, columns, []), 0
            for number, length in enumerate(sizes, 1):
                data = stream.read(length)
                if len(data) < length:
                    yield piece
                    raise InputError(f"it is cut short in sample {number:,} of {len(sizes):,}.")
                piece.data.append(data)
                size += length + 1
                if size >= PIECE_BYTES:
                    yield piece
                    piece, size = _Samples(number + 1, columns, []), 0
            stream.read(1)  # a compressed stream's checksum is at its end
        yield piece

    def read(self, file: SourceFile, piece: _Samples) -> Records:
        decoders = [self._decoder(name, encoding) for name, encoding, _ in piece.columns]
        heads = struct.Struct(f"<{sum(size is None for _, _, size in piece.columns)}I")
        for number, data in enumerate(piece.data, piece.first):
            sample, place = {}, "its sizes"
            try:
                varying = iter(heads.unpack_from(data))
                sizes = [next(varying) if size is None else size for _, _, size in piece.columns]
                for (name, _, _), decode, value in zip(
                    piece.columns, decoders, split(data, heads.size, sizes)
                ):
                    place = f"column {name!r}"
                    sample[name] = decode(value)
            except MALFORMED as error:
                yield number, Bad(f"{place} cannot be decoded: {str(error).removesuffix('.')}.")
            else:
                yield number, sample

    def _decoder(self, name: str, encoding: str) -> Callable[[bytes], Any]:
        if not self.wants(name):
            return bytes
        if encoding.partition(":")[0] == "ndarray":
            return lambda data: _array(data, *encoding.split(":")[1:])
        if encoding in _DTYPES.values():
            return lambda data: np.frombuffer(data, encoding)[0]
        if encoding not in _DECODERS:
            kind = (
                "pickled. It is never loaded"
                if encoding == "pkl"
                else f"encoded as {encoding!r}. It is not decoded"
            )
            self.context.note(f"The column {name!r} is {kind}, and is kept as bytes.")
        return _DECODERS.get(encoding, bytes)


def _read_header(stream: IO[bytes]) -> tuple[list[_Column], list[int]]:
    """Return the columns and the size of each sample. The header is a count, offsets, and then JSON."""
    try:
        count, first = struct.unpack("<II", stream.read(8))
        described = first - 4 * (count + 2)
        if not 0 < described <= PIECE_BYTES:
            raise ValueError("its offsets are wrong")
        offsets = np.frombuffer(stream.read(4 * count), "<u4", count)
        sizes = np.diff(offsets.astype(np.int64), prepend=first)
        if sizes.min(initial=0) < 0:
            raise ValueError("its offsets are out of order")
        config = json.loads(stream.read(described))
        names, encodings, fixed = (config[f"column_{key}"] for key in ("names", "encodings", "sizes"))
        return list(zip(map(str, names), map(str, encodings), fixed, strict=True)), sizes.tolist()
    except MALFORMED as error:
        raise InputError(f"it is not an MDS shard, or its header is damaged ({error}).") from error


def _array(data: bytes, dtype: str | None = None, fixed_shape: str | None = None) -> np.ndarray:
    if dtype is None:
        dtype, data = _DTYPES[data[0]], data[1:]
    if fixed_shape is not None:
        shape = [int(length) for length in fixed_shape.split(",")]
    else:
        dimensions, width = data[0] >> 2, 1 << (data[0] & 3)
        shape = np.frombuffer(data, f"<u{width}", dimensions, offset=1).tolist()
        data = data[1 + dimensions * width :]
    return np.frombuffer(data, dtype).reshape(shape)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
    "json": json.loads,
    "pil": pixels,
    "jpeg": media.checked_image,
    "png": media.checked_image,
    "list[pil]": list_of(pixels, 4),
    "list[jpeg]": list_of(media.checked_image, 4),
    "list[png]": list_of(media.checked_image, 4),
    "jpeg_array": list_of(media.checked_image, 0),
    "jpegarray": list_of(media.checked_image, 0),
}
