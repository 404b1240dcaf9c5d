"""Asks for a byte range over HTTP, and takes it from the answer, whatever the server made of the request."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable

from streamfmt.storage.retry import Attempt, Transient

UNSATISFIABLE = 416  # the range starts past the end of the file

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")
PIECE_BYTES = 4 << 20


def range_header(start: int, end: int | None) -> dict[str, str]:
    """Return the header that asks for a range, or none for a whole file."""
    if end is None:
        return {"Range": f"bytes={start}-"} if start else {}
    return {"Range": f"bytes={start}-{end - 1}"}


def is_exactly(content_range: str | None, start: int, end: int) -> bool:
    """Tell whether an answer's header announces just that range."""
    match = _CONTENT_RANGE.match(content_range or "")
    return match is not None and (int(match[1]), int(match[2])) == (start, end - 1)


async def receive(
    read: Callable[[int], Awaitable[bytes]],
    content_range: str | None,
    content_length: int | None,
    *,
    start: int,
    end: int | None,
    limit: int | None,
    attempt: Attempt,
) -> bytes | None:
    """Return the bytes of the range that the file has, or None if they exceed `limit`."""
    position, size = 0, content_length  # without a Content-Range, the body is the whole file
    if match := _CONTENT_RANGE.match(content_range or ""):
        position, size = int(match[1]), None if match[3] == "*" else int(match[3])
        if position > start:
            raise Transient(f"the server sent bytes from {position}, and was asked for those from {start}")
    known_ends = [bound for bound in (end, size) if bound is not None]
    stop = min(known_ends, default=None)
    if limit is not None and stop is not None and stop - start > limit:
        return None
    pieces = []
    while stop is None or position < stop:
        piece = await read(PIECE_BYTES if stop is None else min(stop - position, PIECE_BYTES))
        if not piece:
            if size is not None:
                raise Transient(f"the answer was cut short, at byte {position}")
            break
        attempt.progress()
        pieces.append(piece[max(start - position, 0) :])
        position += len(piece)
        if limit is not None and position - start > limit:
            return None
    return b"".join(pieces)
