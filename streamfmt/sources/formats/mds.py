"""mosaic's MDS shards. Each describes its own columns, so it is read without the folder's index."""

from __future__ import annotations

import contextlib
import decimal
import io
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streamfmt.errors import InputError, StorageError, import_extra
from streamfmt.sources import media
from streamfmt.sources.compressed import unpacked
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats.serialized import MALFORMED, list_of, pixels, split
from streamfmt.sources.reader import PIECE_BYTES, Bad, Reader, Records

MdsColumn = tuple[str, str, int | None]  # name, encoding, and size where that is fixed

#: An array's first byte is its dtype's bits, plus 1 if signed or 2 if floating.
DTYPES = {
    bits + code: f"{kind}{bits}"
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate(("uint", "int", "float"))
    if (kind, bits) != ("float", 8)
}

# The densest snappy spends 3 bytes on 64.
_SNAPPY_EXPANSION = 22


@dataclass(frozen=True, slots=True)
class _Samples:
    first: int
    columns: list[MdsColumn]
    data: list[bytes]


class MdsReader(Reader[_Samples]):
    unit = "sample"

    def cut(self, file: SourceFile) -> Iterator[_Samples]:
        with self.files.open(file) as source, open_shard(source, file.name) as stream:
            columns, sizes = read_header(stream)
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
        if (decode := decoder(encoding)) is None:
            self.context.note(kept_as_bytes(name, encoding))
        return decode or bytes


def decoder(encoding: str) -> Callable[[bytes], Any] | None:
    """Return the decoder of an encoding, or None if it is pickled or unknown."""
    if encoding.partition(":")[0] == "ndarray":
        return lambda data: _array(data, *encoding.split(":")[1:])
    if encoding in DTYPES.values():
        return lambda data: np.frombuffer(data, encoding)[0]
    return _DECODERS.get(encoding)


def kept_as_bytes(name: str, encoding: str) -> str:
    """Return the note for a column that has no decoder."""
    kind = (
        "pickled. It is never loaded" if encoding == "pkl" else f"encoded as {encoding!r}. It is not decoded"
    )
    return f"The column {name!r} is {kind}, and is kept as bytes."


@contextlib.contextmanager
def open_shard(source: io.BufferedReader, name: str) -> Iterator[IO[bytes]]:
    """Give a shard's content. Only its name tells of brotli and snappy, which start with no magic."""
    if not name.lower().endswith((".br", ".snappy")):
        with unpacked(source) as stream:
            yield stream
        return
    pa = import_extra("pyarrow", "arrow", "Reading shards that are compressed with brotli or snappy")
    try:
        if name.lower().endswith(".br"):
            yield pa.CompressedInputStream(pa.BufferReader(source.read()), "brotli")
        else:
            data = source.read()
            yield io.BytesIO(pa.decompress(data, _snappy_size(data), "snappy", asbytes=True))
    except StorageError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"the compressed data is damaged or cut short ({error}).") from error


def _snappy_size(data: bytes) -> int:
    """Return the size that snappy data starts with, 7 bits to a byte, if so much data can hold it."""
    last = next((place for place, byte in enumerate(data[:5]) if byte < 128), 4)
    size = sum((byte & 127) << 7 * place for place, byte in enumerate(data[: last + 1]))
    if size > _SNAPPY_EXPANSION * len(data):
        raise InputError("the compressed data is damaged or cut short (it claims too many bytes).")
    return size


def read_header(stream: IO[bytes]) -> tuple[list[MdsColumn], list[int]]:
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
        dtype, data = DTYPES[data[0]], data[1:]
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
