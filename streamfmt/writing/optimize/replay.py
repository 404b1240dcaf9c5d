"""Finds the work that an interrupted run has left for the next inputs, and checks that they are the same."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable

from streamfmt.storage.store import Store
from streamfmt.writing.optimize.inputs import InputBatch, InputStream
from streamfmt.writing.optimize.journal import refusal
from streamfmt.writing.optimize.parts import InputSpan, PackedPart, StoredSpan


class Replay:
    """The recovered spans that lie ahead. Chunks are taken whole, and parts fill the gaps between them."""

    def __init__(self, store: Store, spans: list[StoredSpan | PackedPart], *, skip: bool) -> None:
        self._store = store
        ordered = sorted(spans, key=lambda span: (span.start, -span.stop))
        self._stored = deque(span for span in ordered if isinstance(span, StoredSpan))
        self._parts = deque(span for span in ordered if isinstance(span, PackedPart))
        for failure in (
            failure for span in ordered for failure in span.failures if failure.whole and not skip
        ):
            raise refusal(store, f'on_error was "skip", and left out {failure.message}')

    def gap(self, position: int) -> int:
        """Return how many inputs from this position on have no recovered work."""
        while self._stored and self._stored[0].start < position:
            self._stored.popleft()
        while self._parts and self._parts[0].stop <= position:
            self._parts.popleft()
        starts = [spans[0].start for spans in (self._stored, self._parts) if spans]
        return max(0, min(starts, default=sys.maxsize) - position)

    def take(
        self, stream: InputStream, seen: Callable[[InputBatch, InputSpan], None]
    ) -> StoredSpan | PackedPart:
        """Return the span that begins at the next input, and read its inputs. `gap` must be 0."""
        start = stream.position
        limit = self._stored[0].start if self._stored else sys.maxsize
        span = self._stored.popleft() if limit == start else self._parts[0]
        # A part that chunks cut short is checked with them, since a digest covers all the inputs before it.
        stop = span.stop if isinstance(span, StoredSpan) else min(span.stop, limit)
        while stream.position < stop and not stream.ended:
            seen(stream.take(min(stop - stream.position, 1 << 14)), span)
        if stream.position < stop:
            self.check_ended(stream, span)
        if stop == span.stop and stream.digest != span.digest:
            raise refusal(self._store, f"some of its first {stop:,} inputs differed")
        return span if isinstance(span, StoredSpan) else span.clip(start, stop, stream.digest)

    def check_ended(self, stream: InputStream, span: InputSpan | None = None) -> None:
        """Raise if the stream has ended in an error, or before inputs that the interrupted run had."""
        if stream.error is not None:
            raise stream.error
        self.gap(stream.position)
        if span or self._stored or self._parts:
            raise refusal(self._store, f"it had more inputs than the {stream.position:,} that there are now")
