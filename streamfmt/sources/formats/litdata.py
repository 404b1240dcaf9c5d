"""litdata's chunks, which their folder's index.json describes."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from streamfmt.errors import InputError, StorageError, import_extra
from streamfmt.format.limits import MAX_SAMPLE_BYTES
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import Files, SourceFile
from streamfmt.sources.formats import litdata_values
from streamfmt.sources.formats.serialized import MALFORMED, split
from streamfmt.sources.reader import Bad, Context, Reader, Records

_ARROW_END = b"LDARW01\0"
# The magic, a version, flags, the number of items, the items in a frame, and the number of frames.
_FRAMED_HEADER, _FRAMED_MAGIC = struct.Struct("<8sHHIII"), b"LDFZ01\0\0"
_FRAME_ENTRY_BYTES = 24


@dataclass(frozen=True)
class Index:
    """What an index.json says: the chunks in order, and how their items are encoded."""

    chunks: dict[str, int]  # the items in each file
    sizes: dict[str, Any]  # its bytes, before any compression of the whole file
    encodings: list[str]  # of an item's leaves
    spec: dict[str, Any]  # the tree that the leaves make
    is_tokens: bool  # an item is one array, with no sizes before it
    items_compressed: bool
    config: dict[str, Any]

    @classmethod
    def read(cls, files: Files, file: SourceFile) -> Index:
        try:
            index = json.loads(files.read(file))
            config = index["config"]
            loader = config.get("item_loader") or "PyTreeLoader"
            if config.get("encryption") or loader not in ("PyTreeLoader", "TokensLoader"):
                raise ValueError("they are encrypted" if config.get("encryption") else f"they need {loader}")
            return cls(
                {chunk["filename"]: int(chunk["chunk_size"]) for chunk in index["chunks"]},
                {chunk["filename"]: chunk.get("chunk_bytes") for chunk in index["chunks"]},
                [str(encoding) for encoding in config["data_format"]],
                litdata_values.parse_spec(config["data_spec"]),
                loader == "TokensLoader",
                config.get("compression_level") == "sample",
                config,
            )
        except (*MALFORMED, AttributeError) as error:
            raise InputError(
                f"The chunks that {file} describes cannot be read ({error}). Follow the litdata recipe in "
                "docs/convert.md."
            ) from error

    def samples(self, files: Files, chunk: SourceFile, arrays: bool) -> Iterator[Any]:
        """Yield the samples of a chunk, with a `Bad` for each that cannot be decoded."""
        with open_content(files, chunk) as (stream, _):
            data = stream.read()
        count = self.chunks[chunk.basename]
        with blaming_the_chunk():
            if has_arrow(data):
                for batch in arrow_batches(data, count):
                    yield from _arrow_rows(batch, arrays)
            else:
                yield from self._decode(items(data, count))

    def unpack(self, item: bytes) -> bytes:
        """Return an item's sizes and leaves, which may be compressed."""
        return zstandard.ZstdDecompressor().stream_reader(item).read() if self.items_compressed else item

    def _decode(self, stored: Iterator[bytes]) -> Iterator[Any]:
        decoders: list[Callable[[bytes], Any]]
        decoders = [litdata_values.decoder(encoding) or bytes for encoding in self.encodings]
        sizes = struct.Struct(f"<{len(decoders)}I")
        for packed in stored:
            try:
                item = self.unpack(packed)
                leaves = [item] if self.is_tokens else split(item, sizes.size, sizes.unpack_from(item))
                sample = litdata_values.assemble(
                    self.spec, iter([f(leaf) for f, leaf in zip(decoders, leaves)])
                )
            except (*MALFORMED, StopIteration, zstandard.ZstdError) as error:
                yield Bad(f"it cannot be decoded: {str(error).removesuffix('.')}.")
            else:
                is_ids = isinstance(sample, np.ndarray) and sample.ndim == 1 and sample.dtype.kind in "iu"
                yield {"tokens": sample} if is_ids else sample


@contextlib.contextmanager
def blaming_the_chunk() -> Iterator[None]:
    """Surround code that takes a chunk apart, so that whatever it trips over is an InputError."""
    try:
        yield
    except (InputError, StorageError):
        raise
    except (*MALFORMED, OSError, zstandard.ZstdError) as error:
        raise InputError(f"it is damaged or cut short ({error}).") from error


def has_arrow(data: bytes) -> bool:
    """Tell whether a chunk holds its rows as an Arrow file."""
    return data[-len(_ARROW_END) :] == _ARROW_END


def items(data: bytes, count: int) -> Iterator[bytes]:
    """Yield a chunk's items. It holds their count, offsets and bytes, or has those bytes in zstd frames."""
    framed = data.startswith(_FRAMED_MAGIC)
    table = _FRAMED_HEADER.size if framed else 4
    _check_count(_FRAMED_HEADER.unpack_from(data)[3] if framed else struct.unpack_from("<I", data)[0], count)
    offsets = np.frombuffer(data, "<u4", count + 1, table).tolist()
    body = memoryview(data)[table + 4 * (count + 1) :]
    stream: Any
    if framed:
        frames = body[_FRAME_ENTRY_BYTES * _FRAMED_HEADER.unpack_from(data)[5] :]
        stream = zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True)
    else:
        stream = io.BytesIO(data)
        stream.seek(offsets[0])
    for number, (start, end) in enumerate(itertools.pairwise(offsets), 1):
        if not 0 <= end - start <= MAX_SAMPLE_BYTES or len(item := stream.read(end - start)) < end - start:
            raise ValueError(f"item {number:,} does not lie where its offset says")
        yield item


def arrow_batches(data: bytes, count: int) -> list[Any]:
    """Return the record batches of the Arrow file that a chunk ends with, before its size and a magic."""
    pa = import_extra("pyarrow", "arrow", "Reading these litdata chunks")
    end = len(data) - len(_ARROW_END) - 4
    (size,) = struct.unpack_from("<I", data, end)
    try:
        table = pa.ipc.open_file(pa.py_buffer(data)[max(end - size, 0) : end]).read_all()
        table.validate(full=True)
    except pa.ArrowException as error:
        raise ValueError(error) from error
    _check_count(table.num_rows, count)
    return [batch for batch in table.to_batches() if batch.num_rows]


def _arrow_rows(batch: Any, arrays: bool) -> Iterator[dict[str, Any]]:
    from streamfmt.sources.formats import arrow_values  # which needs pyarrow

    columns = [arrow_values.finished(column, None, arrays) for column in batch.columns]
    return (dict(zip(batch.schema.names, row)) for row in zip(*columns))


def _check_count(found: int, listed: int) -> None:
    if found != listed:
        raise ValueError(f"it has {found:,} items, and its index says {listed:,}")


class LitdataReader(Reader[SourceFile]):
    unit = "sample"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        indexes = {index for file in sources for _, index in file.attached}
        self._indexes = {file: Index.read(self.files, file) for file in indexes}
        for encoding in {encoding for index in self._indexes.values() for encoding in index.encodings}:
            if litdata_values.decoder(encoding) is None:
                context.note(
                    f"Values that litdata stored as {encoding!r} are never loaded, and are kept as bytes."
                )

    def cuts(self, file: SourceFile, total_size: int) -> bool:
        return False

    def cut(self, file: SourceFile) -> Iterator[SourceFile]:
        if not file.attached:
            raise InputError("no index.json of litdata's lists it. Give the folder that holds both.")
        yield file

    def read(self, file: SourceFile, piece: SourceFile) -> Records:
        return enumerate(self._indexes[file.attached[0][1]].samples(self.files, file, self.options.arrays), 1)
