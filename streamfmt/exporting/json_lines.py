"""A sample as one line of JSON."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from streamfmt.datasets.arrow.json_text import SAME, dump, to_plain


def to_line(sample: Any, note: Callable[[str | None, str], object]) -> bytes:
    """Return a sample as one line. `note` gets the column, if samples have any, and each change of type."""
    if type(sample) is dict and {str}.issuperset(map(type, sample)):
        plain = {
            key: value if type(value) in SAME else to_plain(value, lambda change: note(key, change))  # noqa: B023
            for key, value in sample.items()
        }
    else:
        plain = to_plain(sample, lambda change: note(None, change))
    return dump(plain) + b"\n"
