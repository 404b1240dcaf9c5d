"""A first pass over all the input, for formats that must see every record before they convert one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from streamfmt.sources.files import SourceFile
from streamfmt.sources.parts import Part, Parts, pieces
from streamfmt.sources.reader import PREVIEW_FILES, Bad, Reader

T = TypeVar("T")


def survey(
    reader: Reader[Any], sources: Sequence[SourceFile], measure: Callable[[SourceFile, Any], T]
) -> Iterator[tuple[SourceFile, T]]:
    """Yield what `measure` makes of each piece, in order. The second pass reports what is bad."""

    def measure_part(part: Part) -> list[tuple[SourceFile, T]]:
        found = itertools.islice(pieces(reader, part), 1 if reader.context.preview else None)
        good = (piece for piece in found if not isinstance(piece, Bad))
        return [(part.file, measure(part.file, piece)) for piece in good]

    if reader.context.preview:
        measured: Iterator[list[tuple[SourceFile, T]]] = map(measure_part, map(Part, sources[:PREVIEW_FILES]))
    else:
        measured = reader.context.map(measure_part, Parts(reader, sources))
    for results in measured:
        yield from results
