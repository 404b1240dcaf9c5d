"""Decides which of the files to convert, and with which reader."""

from __future__ import annotations

import collections
import dataclasses
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from streamfmt.errors import InputError, OptionError, import_extra
from streamfmt.sources import names
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import folders, mds
from streamfmt.sources.formats.csv_rows import CsvReader
from streamfmt.sources.formats.json_records import JsonReader
from streamfmt.sources.formats.npy import NpyReader
from streamfmt.sources.formats.plain_text import TextReader
from streamfmt.sources.formats.webdataset import WebDatasetReader
from streamfmt.sources.options import FORMATS, ReadOptions
from streamfmt.sources.reader import AmbiguousInputError, Context, Reader

_READERS: dict[str, type[Reader[Any]]] = {
    "json": JsonReader,
    "csv": CsvReader,
    "text": TextReader,
    "npy": NpyReader,
    "images": folders.ImagesReader,
    "audio": folders.AudioReader,
    "files": folders.FilesReader,
    "webdataset": WebDatasetReader,
    "mds": mds.MdsReader,
}
_WHOLE_FILE_READERS: dict[str, type[Reader[Any]]] = {
    "text": folders.DocumentsReader,
    "npy": folders.ArraysReader,
}
_SPLITS = {"text": ("line", "paragraph", "file"), "npy": ("row", "file")}
_FAMILIES = {"jsonl": "json", "tsv": "csv"}
_FOR_ALL_FORMATS = {"format", "columns", "max_record_size", "tokenize", "text_column", "eos_token"}

# What lies beside the data in a folder, and describes it.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst))?|_(success|\w*metadata)|.*\.crc"
    r"|(dataset_infos?|dataset_dict|state|index|sizes|_info|.*_stats)\.json"
)
_MAGIC = {
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1|\xff\xff\xff\xff",
    "npy": rb"\x93NUMPY",
    "webdataset": rb"(?s:.{257})ustar",
    "json": rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"',
}


def choose_reader(found: Sequence[SourceFile], context: Context) -> tuple[Reader[Any], list[SourceFile]]:
    """Return the reader and the files for it, having told the user of any that are left out."""
    given = context.options.format
    kind = _FAMILIES.get(given, given) if given else _detect(found, context)
    sources = _select(found, kind, context)
    _report_left_out(found, sources, kind, context)
    if repeated := [
        path for path, count in collections.Counter(file.path for file in sources).items() if count > 1
    ]:
        context.note(
            f"Files that several sources name are read each time: {len(repeated):,}, such as {repeated[0]}."
        )
    reader = _reader_class(kind, context.options)
    _check_settings(reader, kind, context.options)
    return reader(sources, context), sources


def _detect(found: Sequence[SourceFile], context: Context) -> str:
    data = [file for file in found if not _is_companion(file)] or found
    kinds = collections.Counter(names.kind(file.name) or "files" for file in data)
    (kind, count), *others = kinds.most_common()
    if kind == "files" and not others:
        return _detect_by_samples(data, context)
    if kind == "files" and _looks_like_classes(data):
        return kind
    if any(file.named for file in data):
        clear = not others
    elif kind in ("images", "audio", "files"):
        clear = count > len(data) - count
    else:
        clear = all(other == "files" for other, _ in others) and count * 2 >= len(data)
    if not clear or kind == "files":
        listing = ", ".join(f"{count:,} {_label(kind)}" for kind, count in kinds.most_common())
        raise AmbiguousInputError(
            f"The input mixes kinds of file: {listing}. Give --format to take one kind from a folder, or "
            "--format files to store each file as it is. To join several kinds, use --mode append."
        )
    if kind in _SPLITS and not context.options.split and _looks_like_classes(data):
        raise AmbiguousInputError(
            f"The {kind} files lie in subfolders, which may be classes. Give --split file to make each file "
            f"one labelled sample, or --split {_SPLITS[kind][0]} to make each {_SPLITS[kind][0]} a sample. "
            "--format files stores the files' bytes."
        )
    partitioned = any("=" in posixpath.dirname(file.name) for file in data)
    if kind in ("json", "csv", "parquet", "arrow") and _looks_like_classes(data) and not partitioned:
        context.note(f"The {kind} files of several folders are joined, and the folders' names are not kept.")
    return kind


def _detect_by_samples(data: Sequence[SourceFile], context: Context) -> str:
    """Return the format of files whose names tell none. In a folder, one may start like a table by chance."""
    filled = [file for file in data if file.size] or data
    places = [0] if filled[0].named else sorted({0, len(filled) // 2, len(filled) - 1})
    kinds = {_detect_by_content(filled[place], context) for place in places}
    return kinds.pop() if len(kinds) == 1 else "files"


def _detect_by_content(file: SourceFile, context: Context) -> str:
    try:
        with open_content(context.files, file) as (stream, _):
            head = stream.read(4096)
    except InputError:
        head = b""
    kind = next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)
    if kind is None and file.named:
        raise AmbiguousInputError(
            f"{file}: neither its name nor its start shows its format. Give --format, one of "
            f"{', '.join(FORMATS)}."
        )
    return kind or "files"


def _select(found: Sequence[SourceFile], kind: str, context: Context) -> list[SourceFile]:
    if kind == "files":
        return list(found)
    if kind == "mds" and (shards := mds.listed_shards(context.files, found)):
        return shards
    data = [file for file in found if not _is_companion(file)]
    fitting = {file for file in data if names.kind(file.name) == kind}
    # Where no name fits the format, the names mean nothing.
    return [file for file in data if file in fitting or file.named or not fitting] or list(found)


def _report_left_out(
    found: Sequence[SourceFile], sources: Sequence[SourceFile], kind: str, context: Context
) -> None:
    taken = set(sources)
    left_out = [file for file in found if file not in taken]
    if kind == "mds":  # an index is read, and so is one copy of each shard
        stems = {file.path.partition(".mds")[0] for file in sources}
        left_out = [file for file in left_out if file.path.partition(".mds")[0] not in stems]
        left_out = [file for file in left_out if posixpath.basename(file.name) != "index.json"]
    if left_out:
        shown = ", ".join(map(str, left_out[:3])) + (", ..." if len(left_out) > 3 else "")
        context.note(f"Files that are not {_label(kind)} data are left out: {len(left_out):,} ({shown}).")
    for file in sources:
        if not file.size and kind in ("json", "csv", "text") and len(sources) > 1:
            context.note(f"{file} is empty.")


def _reader_class(kind: str, options: ReadOptions) -> type[Reader[Any]]:
    if options.split and kind in _SPLITS and options.split not in _SPLITS[kind]:
        raise OptionError(
            f"--split {options.split} does not apply to {kind}. Give {' or '.join(_SPLITS[kind])}."
        )
    if options.split == "file" and kind in _WHOLE_FILE_READERS:
        return _WHOLE_FILE_READERS[kind]
    if kind in _READERS:
        return _READERS[kind]
    import_extra("pyarrow.parquet", "arrow", f"Reading {kind.title()}")
    from streamfmt.sources.formats import arrow

    return arrow.ParquetReader if kind == "parquet" else arrow.ArrowReader


def _check_settings(reader: type[Reader[Any]], kind: str, options: ReadOptions) -> None:
    defaults = dataclasses.asdict(ReadOptions())
    for name, value in dataclasses.asdict(options).items():
        if value != defaults[name] and name not in _FOR_ALL_FORMATS and name not in reader.settings:
            raise OptionError(
                f"--{name.replace('_', '-')} does not apply to {kind} input. Leave it out, or give --format."
            )


def _is_companion(file: SourceFile) -> bool:
    media = names.kind(file.name) in ("images", "audio")
    return not file.named and not media and bool(_COMPANION.fullmatch(posixpath.basename(file.name).lower()))


def _looks_like_classes(files: Sequence[SourceFile]) -> bool:
    tops = {file.name.split("/")[0] for file in files if "/" in file.name and not file.named}
    return len(tops) > 1


def _label(kind: str) -> str:
    return {"files": "other", "images": "image"}.get(kind, kind)
