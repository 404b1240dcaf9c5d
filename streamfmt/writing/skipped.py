"""What `optimize` leaves out: the marker that a generator yields, and the entry in the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Skipped:
    """Yielded in place of a sample, to report one bad record and go on.

    >>> def numbers(lines):
    ...     for line in lines:
    ...         yield int(line) if line.isdigit() else sf.Skipped(f"{line!r} is no number")
    """

    message: str


class Failure(NamedTuple):
    """An input that failed, or that had a bad record, and the reason."""

    input: Any
    error: str
