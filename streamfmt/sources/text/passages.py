"""Cuts a text file into passages of whole records, in UTF-8 and with their line numbers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from streamfmt.errors import InputError
from streamfmt.options import format_size
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile, Span
from streamfmt.sources.reader import PIECE_BYTES, Context
from streamfmt.sources.text.encodings import Transcoder

#: Given bytes that start with a record, returns where their last whole record ends, or 0.
Boundary = Callable[[bytes], int]

_LINE_END = re.compile(rb"\r\n?|\n")


@dataclass(frozen=True, slots=True)
class Passage:
    """Whole records of a text file."""

    line: int  # where it starts
    content: bytes | Span | None  # None for one line that is past the size limit
    last: bool = False


def count_lines(data: bytes) -> int:
    """Return the number of line ends, of all three kinds."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def after_last_line(data: bytes) -> int:
    """The boundary of records that are lines. A final CR may be the first half of CRLF."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


def too_large(limit: int) -> str:
    return f"the record is larger than {format_size(limit)}. If that is intended, raise --max-record-size."


class Text:
    """A text file that is being read once, from its start."""

    def __init__(self, stream: IO[bytes], stored_plain: bool, file: SourceFile, context: Context) -> None:
        self._stream = stream
        self._limit = context.options.max_record_size
        self._in_place = stored_plain and file.local
        self._line = 1
        self._ended = False
        block = self._read_block()
        self._transcoder = Transcoder(
            block, context.options.encoding, lambda message: context.note(f"{file}: {message}")
        )
        self._offset = self._transcoder.mark
        self._buffer = bytearray(self._transcoder.convert(block[self._offset :], self._ended))

    def head(self, size: int) -> tuple[bytes, bool]:
        """Return the next bytes without using them up, and whether they are all that is left."""
        while len(self._buffer) <= size and not self._ended:
            self._buffer += self._transcoder.convert(self._read_block(), self._ended)
        return bytes(memoryview(self._buffer)[:size]), len(self._buffer) <= size

    def skip(self, data: bytes) -> None:
        """Use up `data`, which `head` gave."""
        self._line += count_lines(data)
        self._offset += len(data)
        del self._buffer[: len(data)]

    def passages(self, boundary: Boundary) -> Iterator[Passage]:
        """Yield the rest of the file."""
        size = usual = min(PIECE_BYTES, self._limit)
        while True:
            data, last = self.head(size)
            end = len(data) if last else boundary(data)
            if end or last:
                in_place = self._in_place and self._transcoder.unchanged
                data = data[:end]
                yield Passage(self._line, Span(self._offset, self._offset + end) if in_place else data, last)
                if last:
                    return
                self.skip(data)
                size = usual
            elif size < self._limit:
                size = min(size * 2, self._limit)
            elif boundary is after_last_line:
                yield Passage(self._line, None)
                self._skip_line()
                size = usual
            else:
                raise InputError(
                    f"from line {self._line}, a quote or a bracket is never closed, "
                    f"or {too_large(self._limit)}"
                )

    def _read_block(self) -> bytes:
        block = self._stream.read(PIECE_BYTES)
        wanted = PIECE_BYTES
        if len(block) == wanted and block[-1] >= 0x80:
            # The first characters past ASCII decide the encoding, so they should not be cut in two.
            block, wanted = block + self._stream.read(4), wanted + 4
        self._ended = len(block) < wanted
        return block

    def _skip_line(self) -> None:
        while True:
            data, last = self.head(PIECE_BYTES)
            data = data if last else data.removesuffix(b"\r")
            end = _LINE_END.search(data)
            self.skip(data[: end.end()] if end else data)
            if end or last:
                return


@contextlib.contextmanager
def open_text(file: SourceFile, context: Context) -> Iterator[Text]:
    with open_content(context.files, file) as (stream, stored_plain):
        yield Text(stream, stored_plain, file, context)
