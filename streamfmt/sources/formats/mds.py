"""mosaic's MDS shards. Each describes its own columns, so it is read without the folder's index."""

from __future__ import annotations

import decimal
import itertools
import json
import posixpath
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streamfmt.errors import InputError, NotFoundError
from streamfmt.sources import media
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import Files, SourceFile
from streamfmt.sources.reader import PIECE_BYTES, Bad, Reader, Records

_Column = tuple[str, str, int | None]  # name, encoding, and size where that is fixed

# An array's first byte is its dtype's bits, plus 1 if signed or 2 if floating.
_DTYPES = {
    bits + code: f"{kind}{bits}"
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate(("uint", "int", "float"))
    if (kind, bits) != ("float", 8)
}
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, struct.error, RecursionError)


@dataclass(frozen=True, slots=True)
class _Samples:
    first: int
    columns: list[_Column]
    data: list[bytes]


def listed_shards(files: Files, found: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the shards that the topmost index files name, in their order; with no index, nothing."""
    by_path = {file.path: file for file in found}
    shards: dict[str, SourceFile] = {}
    indexes = [file for file in found if posixpath.basename(file.name) == "index.json"]
    for index in sorted(indexes, key=lambda file: file.name.count("/")):
        try:
            entries = json.loads(files.read(index))["shards"]
            if any(entry["format"] != "mds" for entry in entries):
                continue
            copies = [
                [entry[key]["basename"] for key in ("raw_data", "zip_data") if entry[key]]
                for entry in entries
            ]
            paths = [
                [posixpath.join(posixpath.dirname(index.path), name) for name in names] for names in copies
            ]
        except _MALFORMED:
            continue  # another program's index.json
        for options in filter(None, paths):
            shard = next((by_path[path] for path in options if path in by_path), None)
            if shard is None:
                raise NotFoundError(
                    f"{options[-1]} is missing, though {index} lists it. Fetch it, or give the other "
                    "shards by a glob such as '*.mds*'."
                )
            shards.setdefault(options[0], shard)
    return list(shards.values())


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
                    piece.columns, decoders, _split(data, heads.size, sizes)
                ):
                    place = f"column {name!r}"
                    sample[name] = decode(value)
            except _MALFORMED as error:
                yield number, Bad(f"{place} cannot be decoded: {str(error).removesuffix('.')}.")
            else:
                yield number, sample

    def _decoder(self, name: str, encoding: str) -> Callable[[bytes], Any]:
        if self.options.columns is not None and name not in self.options.columns:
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
    except _MALFORMED as error:
        raise InputError(f"it is not an MDS shard, or its header is damaged ({error}).") from error


def _split(data: bytes, start: int, sizes: Sequence[int]) -> list[bytes]:
    ends = list(itertools.accumulate(sizes, initial=start))
    if ends[-1] != len(data):
        raise ValueError(f"they add up to {ends[-1]:,} bytes, not {len(data):,}")
    return [data[begin:end] for begin, end in itertools.pairwise(ends)]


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


def _pixels(data: bytes) -> Any:
    width, height, mode_size = struct.unpack_from("<3I", data)
    mode, pixels = data[12 : 12 + mode_size].decode(), data[12 + mode_size :]
    if width * height > 8 * len(pixels):
        raise ValueError(f"{len(pixels):,} bytes are no image of {width} x {height} pixels")
    return media.pillow().frombytes(mode, (width, height), pixels)


def _list_of(decode: Callable[[bytes], Any], count_at: int) -> Callable[[bytes], list[Any]]:
    def decode_list(data: bytes) -> list[Any]:
        (count,) = struct.unpack_from("<I", data, count_at)
        sizes = np.frombuffer(data, "<u4", count, offset=count_at + 4).tolist()
        return [decode(item) for item in _split(data, count_at + 4 + 4 * count, sizes)]

    return decode_list


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
    "json": json.loads,
    "pil": _pixels,
    "jpeg": media.checked_image,
    "png": media.checked_image,
    "list[pil]": _list_of(_pixels, 4),
    "list[jpeg]": _list_of(media.checked_image, 4),
    "list[png]": _list_of(media.checked_image, 4),
    "jpeg_array": _list_of(media.checked_image, 0),
    "jpegarray": _list_of(media.checked_image, 0),
}
