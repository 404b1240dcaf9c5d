"""Megatron's token files: a .bin of sequences, and an .idx that says where each lies."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamfmt.errors import InputError
from streamfmt.format.limits import MAX_BLOCK_ROWS, MAX_SAMPLE_BYTES
from streamfmt.sources.files import FileRange, Files, SourceFile
from streamfmt.sources.reader import PIECE_BYTES, Reader, Records
from streamfmt.storage.executors import in_parallel

MAGIC = b"MMIDIDX\0\0"

# The magic, the version, the dtype, and the counts of sequences and of document boundaries. Then follow an
# int32 length for each sequence, an int64 offset in bytes for each, and the boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


@dataclass(frozen=True, slots=True)
class Sequences:
    """One pair of files. It holds only the index's header, and reads all else by range."""

    index: SourceFile
    data: SourceFile
    dtype: str
    count: int
    documents: int

    @classmethod
    def open(cls, files: Files, index: SourceFile, data: SourceFile) -> Sequences:
        header = files.read(index, FileRange(0, min(_HEADER.size, index.size))).ljust(_HEADER.size, b"\0")
        magic, version, code, count, boundaries = _HEADER.unpack(header)
        if magic != MAGIC or version != 1 or code not in _DTYPES:
            raise InputError(f"{index} is not an index of Megatron's, version 1.")
        if index.size < _HEADER.size + 12 * count + 8 * boundaries:
            raise InputError(f"{index} is cut short: it should describe {count:,} sequences.")
        return cls(index, data, _DTYPES[code], count, max(boundaries - 1, 0))

    def lengths(self, files: Files, rows: range) -> np.ndarray:
        """Return the number of tokens in each of these sequences."""
        return self._entries(files, _HEADER.size, "<i4", rows)

    def runs(self, files: Files, size: int) -> Iterator[tuple[range, np.ndarray]]:
        """Yield runs of sequences of about `size` bytes, with their lengths. The index alone decides."""
        every = range(self.count)
        parts = [every[first : first + MAX_BLOCK_ROWS] for first in every[::MAX_BLOCK_ROWS]]
        for rows, lengths in zip(parts, in_parallel(lambda part: self.lengths(files, part), parts)):
            sizes = lengths * np.dtype(self.dtype).itemsize
            ends = (np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // size)) + 1).tolist()
            yield from ((rows[a:b], lengths[a:b]) for a, b in zip([0, *ends], [*ends, len(rows)]))

    def offsets(self, files: Files, rows: range) -> np.ndarray:
        """Return [rows + 1]: where each of these sequences starts in the .bin file."""
        sizes = self.lengths(files, rows) * np.dtype(self.dtype).itemsize
        starts = self._entries(files, _HEADER.size + 4 * self.count, "<i8", rows)
        ends = starts + sizes
        place = f"sequences {rows.start + 1:,} to {rows.stop:,}"
        if sizes.min() < 0 or starts.min() < 0 or (starts[1:] != ends[:-1]).any():
            raise InputError(f"{self.index} is damaged: {place} do not follow one another.")
        if max(starts[0], ends[-1]) > self.data.size:
            raise InputError(f"it is cut short: its index has {place} end at byte {ends[-1]:,}.")
        if sizes.max() > MAX_SAMPLE_BYTES:
            raise InputError(f"one of {place} has {sizes.max():,} bytes, and the limit is 1 GiB a sample.")
        return np.append(starts, ends[-1])

    def read(self, files: Files, rows: range) -> list[np.ndarray]:
        """Return these sequences, with one read of the tokens."""
        offsets = self.offsets(files, rows)
        data = memoryview(files.read(self.data, FileRange(int(offsets[0]), int(offsets[-1]))))
        spans = itertools.pairwise((offsets - offsets[0]).tolist())
        return [np.frombuffer(data[start:end], self.dtype) for start, end in spans]

    def _entries(self, files: Files, table: int, dtype: str, rows: range) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        data = files.read(self.index, FileRange(table + size * rows.start, table + size * rows.stop))
        return np.frombuffer(data, dtype).astype(np.int64)


class MegatronReader(Reader[tuple[Sequences, range]]):
    unit = "sequence"
    columns = ("tokens",)

    def cut(self, file: SourceFile) -> Iterator[tuple[Sequences, range]]:
        if not file.attached:
            raise InputError("it is no .bin file with Megatron's .idx beside it.")
        sequences = Sequences.open(self.files, file.attached[0][1], file)
        if 0 < sequences.documents < sequences.count:
            self.context.note(
                f"{file}: its {sequences.documents:,} documents are stored as {sequences.count:,} sequences, "
                "and each sequence becomes a sample."
            )
        yield from ((sequences, rows) for rows, _ in sequences.runs(self.files, PIECE_BYTES))

    def read(self, file: SourceFile, piece: tuple[Sequences, range]) -> Records:
        sequences, rows = piece
        for row, tokens in zip(rows, sequences.read(self.files, rows)):
            yield row + 1, {"tokens": tokens}
