"""Writes a dataset as one Parquet file, a row group at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.datasets.arrow.stream import STAND_INS, WHOLE, described_schema
from streamfmt.datasets.arrow.types import Conversion, Survey, is_unicode
from streamfmt.errors import UnsupportedValueError
from streamfmt.exporting.extract import Extract
from streamfmt.format.rows import Key

_GROUP_BYTES = 8 << 20
_GROUP_ROWS = 1 << 16


def write(extract: Extract, file: IO[bytes], note: Callable[[str | None, str], object]) -> None:
    """Write every sample. `note` gets a column's name and each change of type."""
    plans = {
        name: survey.plan(functools.partial(note, name)) for name, survey in _survey(extract, note).items()
    }
    schema = described_schema(plans, extract.table.metadata)
    # A page's size is checked only between write batches, so large values would otherwise share one page.
    with pq.ParquetWriter(file, schema, compression="zstd", write_batch_size=1) as writer:
        for group in _row_groups(extract):
            columns = [_column(name, plan, group) for name, plan in plans.items()]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _row_groups(extract: Extract) -> Iterator[list[dict[str, Any]]]:
    group, start = [], extract.bytes_read
    for row in _rows(extract, "Exporting"):
        group.append(row)
        if len(group) == _GROUP_ROWS or extract.bytes_read - start >= _GROUP_BYTES:
            yield group
            group, start = [], extract.bytes_read
    if group:
        yield group


def _has_columns(extract: Extract) -> bool:
    return extract.schema.form in ("dict", "tuple") and bool(extract.columns)


def _rows(extract: Extract, label: str, keys: list[Key] | None = None) -> Iterator[dict[str, Any]]:
    samples = extract.samples(keys, label=label)
    if not _has_columns(extract):
        return ({WHOLE: sample} for sample in samples)
    if extract.schema.form == "dict":
        return samples
    names = list(map(str, extract.columns))
    return (dict(zip(names, sample)) for sample in samples)


def _survey(extract: Extract, note: Callable[[str | None, str], object]) -> dict[str, Survey]:
    """Look at every value whose type the index does not settle."""
    surveys = {WHOLE: Survey()}
    unsettled: list[Key] | None = None
    if _has_columns(extract):
        surveys = {str(key): Survey() for key in extract.columns}
        unsettled = []
        for key in extract.columns:
            if not is_unicode(str(key)):
                raise _unfit(str(key), "its name is not valid Unicode")
            kinds = {kind.kind for kind in extract.table.value_types(key)} - {"none"}
            if "missing" in kinds:
                kinds.remove("missing")
                note(str(key), "missing values as null")
            if len(kinds) == 1 and kinds <= STAND_INS.keys() and extract.schema.form == "dict":
                surveys[str(key)].add(STAND_INS[kinds.pop()])
            else:
                unsettled.append(key)
    if unsettled != []:
        for row in _rows(extract, "Finding types", unsettled):
            for name, value in row.items():
                surveys[name].add(value)
    return surveys


def _column(name: str, plan: Conversion, rows: list[dict[str, Any]]) -> pa.Array:
    try:
        return pa.array([plan.fit(row.get(name)) for row in rows], plan.type)
    except (pa.ArrowException, OverflowError) as error:
        raise _unfit(name, f"as {plan.type}: {error}") from error


def _unfit(name: str, cause: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"Parquet cannot hold the column {name!r} ({cause}). "
        "Export JSON Lines, or leave the column out with --columns."
    )
