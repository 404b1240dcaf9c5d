"""Tables and figures as Markdown, and the marked parts of a page that take them."""

from __future__ import annotations

import math
from collections.abc import Iterable

ABSENT = "–"


def table(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    """Return a table, or "" if it has no lines."""
    names, body = list(header), list(lines)
    if not body:
        return ""
    return "\n".join(f"| {' | '.join(line)} |" for line in [names, ["---"] * len(names), *body])


def times(ratio: float | None) -> str:
    """Return a ratio, rounded down so that a loss never reads as a tie. A loss is in bold."""
    if ratio is None:
        return ABSENT
    digits = 2 if ratio < 10 else 1
    text = f"{math.floor(ratio * 10**digits + 1e-9) / 10**digits:.{digits}f}×"
    return f"**{text}**" if ratio < 1 else text


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 2}f} ms"


def megabytes(size: float | None) -> str:
    return ABSENT if size is None else f"{size / 1e6:,.1f} MB"


def fill(page: str, name: str, content: str) -> str:
    """Return `page` with `content` in place of what stands between the two marks of this name."""
    start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    head, _, rest = page.partition(start)
    _, found, tail = rest.partition(end)
    if not found:
        raise SystemExit(f"The page needs the lines {start} and {end}, to put the tables between.")
    return f"{head}{start}\n\n{content.strip()}\n\n{end}{tail}"
