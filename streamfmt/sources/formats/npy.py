"""NumPy's .npy: a sample for each row of the array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamfmt.errors import InputError, UnsupportedValueError
from streamfmt.format.batches import encode_batch
from streamfmt.format.limits import MAX_SAMPLE_BYTES
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.media import ArrayHeader
from streamfmt.sources.reader import PIECE_BYTES, Reader, Records

_MOST_ROWS = 1 << 16


@dataclass(frozen=True, slots=True)
class _Rows:
    first: int
    header: ArrayHeader  # of these rows alone
    content: bytes | FileRange


class NpyReader(Reader[_Rows]):
    settings = ("split",)
    unit = "row"

    def cut(self, file: SourceFile) -> Iterator[_Rows]:
        with open_content(self.files, file) as (stream, stored_plain):
            header = ArrayHeader.read(stream)
            total, *row_shape = header.shape or (1,)
            row_bytes = math.prod(row_shape) * header.dtype.itemsize
            if row_bytes > MAX_SAMPLE_BYTES:
                raise InputError(f"each row has {row_bytes:,} bytes, and the limit is 1 GiB a sample.")
            if (
                not row_shape
                and header.dtype.kind in "iu"
                and not (self.options.format or self.options.split)
            ):
                self.context.note(
                    "Each number of a flat array becomes a sample. If they are token ids, "
                    "give --format tokens."
                )
            start = stream.tell() if stored_plain else 0
            if stored_plain and file.size - start != header.size:
                raise InputError(f"it holds {file.size - start:,} bytes of an array of {header.size:,}.")
            whole: np.ndarray | None = None
            if header.by_column and row_shape and header.size:  # a row is spread over the whole file
                if stored_plain and file.local:
                    whole = np.memmap(file.path, header.dtype, "r", start, header.shape, "F")
                else:
                    whole = header.array(stream.read())
            step = min(max(PIECE_BYTES // max(row_bytes, 1), 1), _MOST_ROWS)
            for first in range(0, total, step):
                rows = replace(header, shape=(min(step, total - first), *row_shape), by_column=False)
                content: bytes | FileRange
                if whole is not None:
                    content = whole[first : first + step].tobytes()
                elif stored_plain:
                    content = FileRange(start + first * row_bytes, start + first * row_bytes + rows.size)
                elif len(content := stream.read(rows.size)) < rows.size:
                    raise InputError(f"it ends within rows {first + 1:,} to {total:,}.")
                yield _Rows(first + 1, rows, content)
            if not stored_plain and stream.read(1):
                raise InputError("more bytes follow its array.")

    def read(self, file: SourceFile, piece: _Rows) -> Records:
        columns = self._columns(file, piece)
        for number, values in enumerate(zip(*columns.values()), piece.first):
            yield number, dict(zip(columns, values))

    def read_columns(self, file: SourceFile, piece: _Rows) -> Records:
        columns = {name: column for name, column in self._columns(file, piece).items() if self.wants(name)}
        try:
            block = encode_batch(columns, piece.header.shape[0])
        except UnsupportedValueError:  # row by row, each refusal is told or skipped
            return self.read(file, piece)
        return iter([(piece.first, block)])

    def _columns(self, file: SourceFile, piece: _Rows) -> dict[str, np.ndarray]:
        array = piece.header.array(self.files.fetch(file, piece.content))
        return {name: array[name] for name in array.dtype.names or ()} or {"array": array}
