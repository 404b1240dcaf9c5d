"""Writes a dataset as one file of another format, and reports every change of type."""

from __future__ import annotations

import contextlib
import gzip
import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import zstandard

from streamfmt.errors import OptionError, import_extra
from streamfmt.exporting.extract import Extract
from streamfmt.exporting.json_lines import to_line
from streamfmt.exporting.output import open_output
from streamfmt.storage.location import redact
from streamfmt.storage.opening import open_stores
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS

#: The names of the standard output.
STDOUT = ("-", "/dev/stdout")

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".pq": "parquet"}
_COMPRESSORS: dict[str, Any] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".zst": lambda file: zstandard.ZstdCompressor().stream_writer(file, closefd=False),
}


class Exported(NamedTuple):
    """How many samples were written, and a sentence for each thing that the file holds in another form."""

    samples: int
    notes: list[str]


def export(
    url: str,
    destination: str,
    *,
    form: str | None = None,
    columns: Sequence[str] | None = None,
    version: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    retry_seconds: float = DEFAULT_RETRY_SECONDS,
) -> Exported:
    """Write a dataset as "jsonl" or "parquet". By default the destination's name decides."""
    form, compression = _choose_format(destination, form)
    if form == "parquet":
        import_extra("pyarrow.parquet", "arrow", "Exporting Parquet")
    source, target = open_stores([url, destination], storage_options, retry_seconds)
    extract = Extract(source, version, columns)
    changes: dict[str | None, dict[str, None]] = {}

    def note(column: str | None, change: str) -> None:
        changes.setdefault(column, {})[change] = None

    with extract.converting(), contextlib.ExitStack() as stack:
        file: IO[bytes] = sys.stdout.buffer
        if destination not in STDOUT:
            file = stack.enter_context(
                open_output(destination, target.storage_options, retry_seconds, overwrite)
            )
        if compression:
            file = stack.enter_context(_COMPRESSORS[compression](file))
        if form == "parquet":
            from streamfmt.exporting import parquet

            parquet.write(extract, file, note)
        else:
            for sample in extract.samples(label="Exporting"):
                file.write(to_line(sample, note))
    notes = [
        f"In {'the samples' if column is None else f'the column {column!r}'}, wrote {'; '.join(found)}."
        for column, found in changes.items()
    ]
    notes += [f"Values of the codec {name!r} are written as it stored them." for name in extract.codecs]
    if form == "jsonl" and extract.table.metadata:
        notes.append('JSON Lines has no place for the metadata, which "streamfmt info --json" shows.')
    return Exported(extract.count, notes)


def _choose_format(destination: str, form: str | None) -> tuple[str, str | None]:
    """Return the format, and the suffix of the compression around it."""
    name = PurePosixPath(redact(destination).lower())
    compression = name.suffix if name.suffix in _COMPRESSORS else None
    suffix = PurePosixPath(name.stem).suffix if compression else name.suffix
    form = form or ("jsonl" if destination in STDOUT else _FORMATS.get(suffix))
    if form is None:
        raise OptionError(
            f"The name {redact(destination)} does not say which format to write. End it in .jsonl, "
            ".jsonl.gz, .jsonl.zst or .parquet, or give --format."
        )
    if form == "parquet" and compression:
        raise OptionError(f"Parquet is compressed inside. Leave {compression} out of the name.")
    if form == "parquet" and destination in STDOUT and sys.stdout.isatty():
        raise OptionError("Parquet is not for a terminal. Give the name of a file to write.")
    return form, compression
