"""Builds the reader of a format."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from streamfmt.errors import OptionError, import_extra
from streamfmt.sources import names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import folders
from streamfmt.sources.formats.csv_rows import CsvReader
from streamfmt.sources.formats.flat_tokens import FlatTokensReader
from streamfmt.sources.formats.json_records import JsonReader
from streamfmt.sources.formats.litdata import LitdataReader
from streamfmt.sources.formats.mds import MdsReader
from streamfmt.sources.formats.megatron import MegatronReader
from streamfmt.sources.formats.npy import NpyReader
from streamfmt.sources.formats.partitions import PartitionedReader, folder_values
from streamfmt.sources.formats.plain_text import TextReader
from streamfmt.sources.formats.webdataset import WebDatasetReader
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.reader import Context, Reader

#: What --split may be for each format that it applies to.
SPLITS = {"text": ("line", "paragraph", "file"), "npy": ("row", "file")}

_READERS: dict[str, type[Reader[Any]]] = {
    "json": JsonReader,
    "csv": CsvReader,
    "text": TextReader,
    "npy": NpyReader,
    "images": folders.ImagesReader,
    "audio": folders.AudioReader,
    "videos": folders.VideosReader,
    "files": folders.FilesReader,
    "webdataset": WebDatasetReader,
    "mds": MdsReader,
    "litdata": LitdataReader,
    "megatron": MegatronReader,
    "tokens": FlatTokensReader,
}
_WHOLE_FILE_READERS: dict[str, type[Reader[Any]]] = {
    "text": folders.DocumentsReader,
    "npy": folders.ArraysReader,
}
_FOR_ALL_FORMATS = ("format", "columns", "subset", "arrays", "max_record_size", "tokenize")
_FOR_TOKENIZING = ("chat", "split_special_tokens", "text_column", "eos_token")
_WITH_IMAGES = ("images", "webdataset", "parquet", "arrow", "mds", "litdata")


def open_reader(kind: str, sources: Sequence[SourceFile], context: Context) -> Reader[Any]:
    """Return the reader for files of one format."""
    reader = _reader_class(kind, context.options)(sources, context)
    if kind in names.TABLES and any(map(folder_values, sources)):
        return PartitionedReader(reader, sources)
    return reader


def reads_whole_files(kind: str, options: ReadOptions) -> bool:
    """Say if each file becomes one sample."""
    return issubclass(_reader_class(kind, options), folders.FilesReader)


def check_options(kind: str, options: ReadOptions, others: Sequence[str] = ()) -> None:
    """Refuse an option that was given but does not apply to the format, unless it is among `others`."""
    applicable = {*_FOR_ALL_FORMATS, *_reader_class(kind, options).settings, *others}
    if kind in _WITH_IMAGES:
        applicable.add("max_side")
    if options.tokenize:
        applicable.update(_FOR_TOKENIZING)
    defaults = dataclasses.asdict(ReadOptions())
    for name, value in dataclasses.asdict(options).items():
        if value != defaults[name] and name not in applicable:
            flag = f"--{name.replace('_', '-')}"
            if name in _FOR_TOKENIZING:
                raise OptionError(f"{flag} applies only with --tokenize. Name the tokenizer there.")
            raise OptionError(f"{flag} does not apply to {kind} input. Leave it out, or give --format.")


def _reader_class(kind: str, options: ReadOptions) -> type[Reader[Any]]:
    if options.split and kind in SPLITS and options.split not in SPLITS[kind]:
        raise OptionError(
            f"--split {options.split} does not apply to {kind}. Give {' or '.join(SPLITS[kind])}."
        )
    if options.split == "file" and kind in _WHOLE_FILE_READERS:
        return _WHOLE_FILE_READERS[kind]
    if kind not in ("parquet", "arrow"):  # whose readers need pyarrow, and so are imported only now
        return _READERS[kind]
    import_extra("pyarrow.parquet", "arrow", f"Reading {kind.title()}")
    from streamfmt.sources.formats import arrow

    return arrow.ParquetReader if kind == "parquet" else arrow.ArrowReader
