"""Divides the input into parts, each the work of one call in a worker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streamfmt.errors import InputError
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import AmbiguousInputError, Bad, Reader, Records


@dataclass(frozen=True, slots=True, repr=False)
class Part:
    """A piece of a file, or with no piece a whole file, which the worker then cuts for itself."""

    file: SourceFile
    piece: Any = None

    def __repr__(self) -> str:
        return str(self.file)


class Parts:
    """The parts of some files, in order, cut as they are asked for."""

    def __init__(self, reader: Reader[Any], sources: Sequence[SourceFile]) -> None:
        self._reader = reader
        self.sources = sources
        self._total_size = sum(file.size for file in sources)

    def __iter__(self) -> Iterator[Part]:
        for file in self.sources:
            if self._reader.cuts(file, self._total_size):
                yield from (Part(file, piece) for piece in pieces(self._reader, Part(file)))
            else:
                yield Part(file)

    def __length_hint__(self) -> int:
        """Estimate their number, for the progress bar."""
        cut = [file for file in self.sources if self._reader.cuts(file, self._total_size)]
        whole = len(self.sources) - len(cut)
        if not cut:
            return whole
        largest = max(cut, key=lambda file: file.size)
        pieces_a_byte = self._reader.estimate_pieces(largest) / largest.size
        return whole + sum(max(round(file.size * pieces_a_byte), 1) for file in cut)


def pieces(reader: Reader[Any], part: Part) -> Iterator[Any]:
    """Yield a part's pieces. The last is a `Bad` if the file cannot be followed to its end."""
    if part.piece is not None:
        yield part.piece
        return
    began = False
    try:
        for piece in reader.cut(part.file):
            began = True
            yield piece
    except AmbiguousInputError as error:
        raise AmbiguousInputError(f"{part.file}: {error}") from None
    except InputError as error:
        yield Bad(f"{error} The rest of the file cannot be read." if began else str(error))


def records(reader: Reader[Any], part: Part, *, by_column: bool = False) -> Records:
    """Yield a part's records. With `by_column`, they are as `Reader.read_columns` gives them."""
    read = reader.read_columns if by_column else reader.read
    for piece in pieces(reader, part):
        try:
            if isinstance(piece, Bad):
                yield None, piece
            else:
                yield from read(part.file, piece)
        except AmbiguousInputError as error:
            raise AmbiguousInputError(f"{part.file}: {error}") from None
        except InputError as error:
            yield None, Bad(str(error))
