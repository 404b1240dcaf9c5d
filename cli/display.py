"""Text for people: counts, tables, and stored words made safe for a terminal."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TextIO

from streamfmt.control_codes import without_codes


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1,000 samples"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_versions(versions: Sequence[int]) -> str:
    """Return rising numbers as words, such as "versions 1-3, 7"."""
    groups = itertools.groupby(enumerate(versions), lambda pair: pair[1] - pair[0])
    runs = [[version for _, version in group] for _, group in groups]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"version{'' if len(versions) == 1 else 's'} {spans}"


def printable(text: str) -> str:
    """Return `text` with each character that is not printable replaced by its escape sequence."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class SafeOutput:
    """A text stream that shows control codes as text, whichever name or value brought them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(without_codes(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def shorten(text: str, width: int) -> str:
    """Return `text`, cut to `width` characters with a mark if it is longer."""
    return text if len(text) <= width else f"{text[: width - 3]}..."


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Return rows as aligned lines. `align` has a "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)) for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
