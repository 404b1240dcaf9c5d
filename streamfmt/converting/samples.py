"""Turns a part of the input into finished samples: chosen columns, tokens, and bad records named."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from streamfmt.converting import tokens
from streamfmt.errors import InputError, UnsupportedValueError
from streamfmt.format.raw import RawBlock
from streamfmt.options import suggest
from streamfmt.sources.number_lists import with_arrays
from streamfmt.sources.parts import Part, Parts, records
from streamfmt.sources.reader import Bad, Reader, no_column
from streamfmt.writing.skipped import Skipped

#: How many records are looked at, before the work starts, for a good one and for the named columns.
_LOOK_AHEAD = 100_000


class SampleMaker:
    """The function that `optimize` calls on each part."""

    def __init__(self, reader: Reader[Any], tokenizer: tokens.Tokenizer | None, skip: bool) -> None:
        self._reader = reader
        self._tokenizer = tokenizer
        self._skip = skip

    def __call__(self, part: Part) -> Generator[Any, None, None]:
        needs_finishing = self._tokenizer or self._reader.options.columns or self._reader.options.arrays
        for number, record in records(self._reader, part, by_column=not self._tokenizer):
            sample = self._finish(record) if needs_finishing else record
            if type(sample) is not Bad:
                try:
                    yield sample
                    continue
                except UnsupportedValueError as refusal:  # the writer throws it back
                    sample = Bad(str(refusal))
            problem = self._describe_problem(part, number, sample)
            self._stop_unless_skipping(problem)
            yield Skipped(problem)

    def look_ahead(self, parts: Parts) -> None:
        """Refuse, before anything is written, an input with no sample or without a named column."""
        wanted = self._reader.options.columns or []
        seen: dict[str, None] = dict.fromkeys(self._reader.columns or ())
        count, good, problem = 0, False, ""
        for part, number, record in itertools.islice(self._records(parts), _LOOK_AHEAD):
            count += 1
            if isinstance(record, dict) and self._reader.columns is None:
                seen |= dict.fromkeys(record)
            if isinstance(sample := self._finish(record), Bad):
                problem = problem or self._describe_problem(part, number, sample)
            else:
                good = True
            if problem and count > 1:  # with one record, advice to skip it would not help
                self._stop_unless_skipping(problem)
            if good and (self._reader.columns is not None or seen.keys() >= set(wanted)):
                break
        if not count:
            first, *others = parts.sources
            place = f"{first} or the other files" if others else first
            raise InputError(f"There are no records in {place}. Nothing was written.")
        if not good:
            raise InputError(
                problem if count == 1 else f"None of the first {count:,} records is good. {problem}"
            )
        for name in wanted:
            if name in seen:
                continue
            if suggest(name, seen) or count < _LOOK_AHEAD or seen.keys().isdisjoint(wanted):
                raise no_column(name, seen, "--columns")
            self._reader.context.note(f"None of the first {count:,} records has the column {name!r}.")

    def first(self, parts: Parts, count: int) -> list[Any]:
        """Return the samples among the first `count` records."""
        samples = []
        for part, number, record in itertools.islice(self._records(parts), count):
            if isinstance(sample := self._finish(record), Bad):
                self._stop_unless_skipping(self._describe_problem(part, number, sample))
            else:
                samples.append(sample)
        return samples

    def _records(self, parts: Iterable[Part]) -> Iterator[tuple[Part, int | None, Any]]:
        return ((part, number, record) for part in parts for number, record in records(self._reader, part))

    def _finish(self, record: Any) -> Any:
        """Return a record as a sample, with --columns, --arrays and --tokenize applied, or else a `Bad`."""
        if isinstance(record, Bad):
            return record
        if isinstance(record, RawBlock):
            order = self._reader.options.columns or record.segments
            return RawBlock(
                record.rows, {key: record.segments[key] for key in order if key in record.segments}
            )
        if columns := self._reader.options.columns:
            if not isinstance(record, dict):
                return Bad(
                    f"it is a {type(record).__name__}, and has no columns for --columns to choose from."
                )
            record = {name: record[name] for name in columns if name in record}
        if self._reader.options.arrays and isinstance(record, dict):
            record = {name: with_arrays(value) for name, value in record.items()}
        try:
            return self._tokenizer(record) if self._tokenizer else record
        except InputError as error:
            return Bad(str(error))

    def _describe_problem(self, part: Part, number: int | None, bad: Bad) -> str:
        place = f"{part.file}, {self._reader.unit} {number}" if number else part.file
        return f"{place}: {bad.reason}"

    def _stop_unless_skipping(self, problem: str) -> None:
        if not self._skip:
            raise InputError(f"{problem} To leave out bad records and list them, give --on-error skip.")
