"""Cuts a text file into passages of whole records, in UTF-8 and with their line numbers."""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from streamfmt.errors import InputError
from streamfmt.options import format_size
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.reader import PIECE_BYTES, Context
from streamfmt.sources.text.encodings import UNDECODABLE, Transcoder

#: Given bytes that start with a record, returns where their last whole record ends, or 0.
Boundary = Callable[[bytes], int]

_LINE_END = re.compile(rb"\r\n?|\n")
_LONE_CR = re.compile(rb"\r(?![\r\n]|\Z)")

LONE_CR = "its lines end in LF, and some hold a lone carriage return (CR). That ends a line too."


@dataclass(frozen=True, slots=True)
class Passage:
    """Whole records of a text file."""

    line: int  # where it starts
    content: bytes | FileRange | None  # None for one line that is past the size limit
    last: bool = False


def count_lines(data: bytes) -> int:
    """Return the number of line ends, of all three kinds."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def after_last_line(data: bytes) -> int:
    """Return where the last whole line ends, or 0. A final CR is no end, since it may be half of CRLF."""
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
        self._skips = context.skips
        self._note: Callable[[str], None] = lambda message: context.note(f"{file}: {message}")
        self._transcoder = Transcoder(context.options.encoding, self._note)
        self._offset = 0
        self._buffer = bytearray()
        if self.head(len(codecs.BOM_UTF8))[0] == codecs.BOM_UTF8:
            self.skip(codecs.BOM_UTF8)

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

    def passages(self, boundary: Boundary, by_line: bool = False) -> Iterator[Passage]:
        """Yield the rest of the file. `by_line` is for text in which nothing can quote a line's end."""
        size = usual = min(PIECE_BYTES, self._limit)
        while True:
            data, last = self.head(size)
            end = len(data) if last else boundary(data)
            if end or last:
                in_place = self._in_place and self._transcoder.unchanged
                data = data[:end]
                if by_line and b"\r" in data and b"\n" in data and _LONE_CR.search(data):
                    self._note(LONE_CR)
                yield Passage(
                    self._line, FileRange(self._offset, self._offset + end) if in_place else data, last
                )
                if last:
                    return
                self.skip(data)
                size = usual
            elif size < self._limit:
                size = min(size * 2, self._limit)
            elif boundary is after_last_line:
                yield Passage(self._line, None)
                if not self._skips:
                    return  # the line may go on for many GB
                self._skip_line()
                size = usual
            else:
                raise InputError(
                    f"from line {self._line}, a quote or a bracket is never closed, "
                    f"or {too_large(self._limit)}"
                )

    def _read_block(self) -> bytes:
        block = self._stream.read(PIECE_BYTES)
        self._ended = len(block) < PIECE_BYTES
        if not self._ended and block[-1] >= 0x80:
            block += self._stream.read(4)  # the character that decides the encoding should be whole
        return block

    def _skip_line(self) -> None:
        while True:
            data, last = self.head(PIECE_BYTES)
            data = data if last else data.removesuffix(b"\r")
            end = _LINE_END.search(data) if b"\n" in data or b"\r" in data else None
            self.skip(data[: end.end()] if end else data)
            if end or last:
                return


@contextlib.contextmanager
def open_text(file: SourceFile, context: Context) -> Iterator[Text]:
    with open_content(context.files, file) as (stream, stored_plain):
        yield Text(stream, stored_plain, file, context)


def read_text(file: SourceFile, context: Context) -> str:
    """Return all the text of a file, with LF for its line ends."""
    with open_text(file, context) as text:
        data, whole = text.head(context.options.max_record_size)
    if not whole:
        raise InputError(too_large(context.options.max_record_size))
    try:
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode()
    except UnicodeDecodeError:
        raise InputError(UNDECODABLE) from None
