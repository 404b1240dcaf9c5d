"""Reports a run's progress, and the inputs that failed."""

from __future__ import annotations

import bisect
import logging
from operator import attrgetter, itemgetter
from typing import Any

from streamfmt.format.images import warn_of_decoded_files
from streamfmt.writing.optimize.inputs import InputBatch, InputStream, show
from streamfmt.writing.optimize.parts import InputSpan, PackedPart, StoredSpan
from streamfmt.writing.skipped import Failure

_KEPT_BYTES = 64 << 10
_MAX_LOGGED = 10

_log = logging.getLogger("streamfmt")


class Reporter:
    """Counts spans in any order, and shows a progress bar if asked to."""

    def __init__(self, stream: InputStream, progress: bool) -> None:
        self._stream = stream
        self._samples = 0
        self._logged = 0
        self._warned = False
        self._failures: list[tuple[int, Failure]] = []
        self._bar: Any = None
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=stream.estimate, unit=" inputs", smoothing=0.05, dynamic_ncols=True)

    @property
    def failures(self) -> list[Failure]:
        """The failures, in the order of their inputs."""
        return [failure for _, failure in sorted(self._failures, key=itemgetter(0))]

    def note_failures(self, batch: InputBatch, span: InputSpan) -> None:
        """Keep those of a span's failures that belong to this batch."""
        low, high = (
            bisect.bisect_left(span.failures, edge, key=attrgetter("position"))
            for edge in (batch.start, batch.stop)
        )
        shown: dict[int, Any] = {}
        for position, message, whole in span.failures[low:high]:
            item = batch.items[position - batch.start]
            if position not in shown:
                # One bad record must not keep a large input in memory to the end of the run.
                shown[position] = item if whole or self._stream.size_of(item) < _KEPT_BYTES else show(item)
            self._failures.append((position, Failure(shown[position], message)))
            if whole and self._logged < _MAX_LOGGED:
                self._logged += 1
                if self._logged == _MAX_LOGGED:
                    message += " Further ones are only listed in the report."
                _log.warning("Skipped %s", message)

    def note_decoded_files(self) -> None:
        """Warn, once, that images from files are stored as pixels."""
        if not self._warned:
            self._warned = True
            warn_of_decoded_files()

    def count(self, span: StoredSpan | PackedPart, *, recovered: bool = False) -> None:
        """Count the inputs of a span as done."""
        self._samples += span.contents.samples if isinstance(span, StoredSpan) else span.entries["rows"].sum()
        if (bar := self._bar) is None:
            return
        inputs = span.stop - span.start
        if self._stream.ended:
            bar.total = self._stream.position
        elif bar.total is not None:
            bar.total = max(bar.total, self._stream.position)
        skipped = f", {len(self._failures):,} skipped" if self._failures else ""
        bar.set_postfix_str(f"{self._samples:,} samples{skipped}", refresh=False)
        if recovered:  # it took no time, so it must not count towards the rate
            bar.initial += inputs
            bar.last_print_n += inputs
        bar.update(inputs)

    def close(self) -> None:
        """End the progress bar."""
        if self._bar is not None:
            if self._stream.ended and self._stream.error is None:
                self._bar.total = self._stream.position
            self._bar.close()
