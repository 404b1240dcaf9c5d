"""Finds the tables that name files: joins those that are meant so, and points out the others."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from streamfmt.errors import InputError, MissingExtraError, OptionError
from streamfmt.sources import names
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.formats.choose import open_reader
from streamfmt.sources.formats.manifest import FileColumn, place_of
from streamfmt.sources.labels import normalized
from streamfmt.sources.layouts.classes import class_folders
from streamfmt.sources.layouts.layout import SourceLayout
from streamfmt.sources.layouts.leftovers import is_companion
from streamfmt.sources.parts import Part, records
from streamfmt.sources.reader import Bad, Context, Reader, no_column
from streamfmt.sources.subsets import holds, split_of
from streamfmt.sources.survey import survey

#: The table by which Hugging Face's `datasets` describes the media beside it.
METADATA = re.compile(r"/metadata\.(csv|jsonl|parquet)$")

_FILE_NAME = re.compile(r"(.*_)?file_names?")
_COCO = re.compile(
    rb'\s*\{.*"(images|annotations)"\s*:\s*\[\s*\{[^\]]*"(file_name|image_id|segmentation)"', re.DOTALL
)
_HEAD_BYTES = 64 << 10
_MOST_TABLES_TRIED, _MOST_ROWS_TRIED, _MOST_FOLDERS_TRIED = 4, 10, 50


def find_manifests(layout: SourceLayout, context: Context) -> None:
    """If tables name the files that make the samples, make those tables the data."""
    given = [FileColumn.parse(text) for text in context.options.files]
    tables = [file for file in layout.files if _table_kind(file, layout) and not is_companion(file)]
    rows = {file: _first_row(file, layout, context, strict=True) for file in tables if given}
    if not given and layout.format in ("", *names.MEDIA_FORMATS):
        rows = _metadata_rows(tables, layout, context)
    known = dict.fromkeys(name for row in rows.values() for name in row)
    columns = given or [FileColumn(name) for name in known if _FILE_NAME.fullmatch(name)]
    for column in given:
        if column.column not in known:
            raise no_column(column.column, known, "--files")
    tables = [file for file, row in rows.items() if columns and columns[0].column in row]
    if not tables:
        return
    kinds = {_table_kind(file, layout) for file in tables}
    if len(kinds) > 1:
        raise OptionError(
            f"Tables of several formats name files: {', '.join(map(str, tables[:5]))}. Give one of them."
        )
    for column in columns:
        taken = [other.target for other in layout.file_columns]
        layout.file_columns.append(column.targeted(rows[tables[0]], taken))
    layout.add_trait("a table that names files")
    layout.format, layout.has_classes = kinds.pop(), False
    layout.media = [file for file in layout.files if file not in rows and not is_companion(file)]
    layout.files = [file for file in layout.files if file in rows or is_companion(file)]
    layout.keep(tables, f"Files that are no table with the column {columns[0].column!r}")
    tops = {file.folder.partition("/")[0] for file in layout.media if file.folder and names.medium(file.name)}
    like_classes = len(tops) > 1 and not any(
        names.split_in(top) or names.is_media_folder(top) for top in tops
    )
    if like_classes and "label" not in known and not context.options.labels:
        context.note(
            f"{tables[0]} describes the files, so folders give no label. For one, give --labels top."
        )


def _metadata_rows(
    tables: list[SourceFile], layout: SourceLayout, context: Context
) -> dict[SourceFile, dict[str, Any]]:
    """Return the first row of each metadata table, if there are files for them to describe."""
    tables = [file for file in tables if METADATA.search(file.path)]
    others = (file for file in layout.files if not (_table_kind(file, layout) or is_companion(file)))
    if not tables or not any(others):
        return {}
    subset = context.options.subset
    if subset and all(split_of(file.name) and not holds(subset, file.name) for file in tables):
        return {}
    # Another program's metadata.csv is no reason to stop.
    return {
        file: _first_row(file, layout, context, strict=b"file_name" in _head(file, context))
        for file in tables
    }


def leave_out_unnamed(layout: SourceLayout, reader: Reader[Any], context: Context) -> None:
    """Go through the tables, and leave out the files that no row names."""
    columns = layout.file_columns

    def places(table: SourceFile, piece: Any) -> list[str]:
        rows = (row for _, row in records(reader, Part(table, piece)) if isinstance(row, dict))
        named = (
            name for row in rows for column in columns for name in column.file_names(row.get(column.column))
        )
        return [place_of(table, name) for name in named]

    named: dict[str, set[str]] = {}
    for table, found in survey(reader, layout.files, places):
        named.setdefault(table.root, set()).update(map(normalized, found))
    if not layout.media:  # only tables were given, so the folders that they lead to stand for the source
        for root, found_places in named.items():
            for folder in sorted({place.rpartition("/")[0] for place in found_places}):
                if context.options.allow_outside or not (folder.startswith("..") or "://" in folder):
                    layout.media += (
                        file for file in context.files.in_folder(root, folder) if names.medium(file.name)
                    )
    used: list[SourceFile] = []
    unused: list[SourceFile] = []
    for file in layout.media:
        if normalized(file.name) in named.get(file.root, ()):
            used.append(file)
        else:
            unused.append(file)
    layout.media = used
    layout.leave_out(unused, "Files that no row names")


def note_unjoined_tables(layout: SourceLayout, context: Context) -> None:
    """Tell of a table that seems to name files, or to annotate them, and is not joined to them."""
    tables = [file for file in layout.files if _table_kind(file, layout) and not is_companion(file)]
    media = (file for file in layout.files if tables and names.medium(file.name))
    # A cell may lack the folder or the extension of its file. The media that were found show those.
    forms = list(dict.fromkeys((file.folder, file.name[file.name.rindex(".") :]) for file in media))
    if not forms:  # with no media in sight, try one table, and only if it needs no large download
        tables = [file for file in tables[:1] if file.local or names.kind(file.name) in ("json", "csv")]
    tables.sort(key=lambda file: split_of(file.name) != "train")
    has_splits = len({split_of(file.name) for file in tables} - {None}) > 1
    for table in tables[:_MOST_TABLES_TRIED]:
        is_json = names.suffix(table.name) == ".json"
        if is_json and _COCO.match(_head(table, context)):
            context.note(
                f"{table} holds COCO annotations, which are not joined to their images. To join them, follow "
                "the COCO recipe in docs/convert.md."
            )
            return
        row = _first_row(table, layout, context)
        if options := " ".join(dict.fromkeys(_naming_options(table, row, forms, context))):
            if has_splits and (split := split_of(table.name)) and split == names.split_in(options):
                options += f" --subset {split}"  # the other splits' files lie in other folders
            context.note(f"The rows of {table} name files. To store each row with its files, give {options}.")
            return
    if forms and (unused := next((file for file in tables if names.kind(file.name) == "csv"), None)):
        context.note(
            f"If the rows of {unused} name the other files, --files joins them. See docs/convert.md."
        )


def _naming_options(
    table: SourceFile, row: dict[str, Any], forms: list[tuple[str, str]], context: Context
) -> Iterator[str]:
    """Yield the options that lead from the cells of a row to media."""
    forms = [(os.path.relpath(f"/{folder}", f"/{table.folder}"), extension) for folder, extension in forms]
    cells = {column: next(iter(FileColumn(column).file_names(cell)), "") for column, cell in row.items()}
    cells = {column: name for column, name in cells.items() if 0 < len(name) < 1024 and "://" not in name}
    if whole := {column: name for column, name in cells.items() if names.medium(name)}:
        folders = dict.fromkeys([".", *(folder for folder, _ in forms), *_subfolders(table)])
        forms = [(folder, "") for folder in folders]
    # Of cells with no extension only the first is tried: any number may equal some stem.
    for column, name in whole.items() or list(cells.items())[:1]:
        for folder, extension in forms[:_MOST_FOLDERS_TRIED]:
            before = "" if folder == "." else f"{folder}/"
            place = place_of(table, before + name + extension)
            if context.files.look_up(table.root, place):
                pattern = f"{before}{{{column}}}{extension}" if before or extension else column
                yield f"--files {shlex.quote(pattern)}"
                if place.startswith("../"):
                    yield "--allow-outside"
                break


def _head(file: SourceFile, context: Context) -> bytes:
    return context.files.read(file, FileRange(0, min(file.size, _HEAD_BYTES)))


def _subfolders(table: SourceFile) -> list[str]:
    try:
        return class_folders(os.path.dirname(table.path)) if table.local else []
    except OSError:
        return []


def _table_kind(file: SourceFile, layout: SourceLayout) -> str:
    kind = layout.format if file.named and layout.format else layout.format_of(file)
    return kind if kind in names.TABLES and layout.format in (kind, "", *names.MEDIA_FORMATS) else ""


def _first_row(
    table: SourceFile, layout: SourceLayout, context: Context, strict: bool = False
) -> dict[str, Any]:
    """Return the first good row of a table, or nothing. With `strict`, a refusal is passed on."""
    limit = context.options.max_record_size if strict else min(context.options.max_record_size, _HEAD_BYTES)
    options = dataclasses.replace(context.options, columns=None, type={}, max_record_size=limit)
    quiet = dataclasses.replace(
        context, options=options, note=lambda message: None, preview=True, skips=False
    )
    try:
        reader = open_reader(_table_kind(table, layout), [table], quiet)
        rows = [row for _, row in itertools.islice(records(reader, Part(table)), _MOST_ROWS_TRIED)]
        if rows and all(isinstance(row, Bad) for row in rows):
            raise InputError(f"{table}: {rows[0].reason}")
    except (InputError, OptionError, MissingExtraError, PermissionError):
        if strict:
            raise
        return {}
    return next((row for row in rows if isinstance(row, dict)), {})
