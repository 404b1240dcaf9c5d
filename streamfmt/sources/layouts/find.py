"""Looks at a source, names its layout, and returns the reader that gives what its maker meant."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from streamfmt.errors import InputError
from streamfmt.sources import names
from streamfmt.sources.files import SourceFile, no_files
from streamfmt.sources.formats.choose import check_options, open_reader, reads_whole_files
from streamfmt.sources.formats.manifest import ManifestReader
from streamfmt.sources.layouts import hugging_face, lakes, leftovers, manifests, pairs, shards, splits
from streamfmt.sources.layouts.classes import find_classes
from streamfmt.sources.layouts.kinds import choose_format
from streamfmt.sources.layouts.layout import SourceLayout, folder_of
from streamfmt.sources.reader import Context, Reader

_FAMILIES = {"jsonl": "json", "tsv": "csv"}
_MOST_PREVIEW_BYTES = 8 << 20
# The steps that recognise what other tools wrote. Each comes with the values of --format under which it
# still runs; an empty list means all of them.
_LAYOUT_STEPS: tuple[tuple[Sequence[str], Callable[[SourceLayout, Context], None]], ...] = (
    ((), hugging_face.follow_hub_cache),
    (("arrow",), hugging_face.follow_saved),
    (("parquet",), lakes.follow_delta),
    (("parquet",), lakes.refuse_iceberg),
    (names.TABLES, lakes.follow_spark),
    (("mds",), shards.follow_mds),
    (("litdata",), shards.follow_litdata),
    (("megatron",), shards.pair_megatron),
    (("webdataset", "images"), shards.follow_img2dataset),
    ((), hugging_face.follow_card),
    ((), shards.find_flat_tokens),
)


def find_layout(found: Sequence[SourceFile], context: Context) -> SourceLayout:
    """Return the format of the files, and which of them are data."""
    options = context.options
    layout = SourceLayout(found)
    layout.format = _FAMILIES.get(options.format or "", options.format or "")
    if not layout.files:
        raise no_files(layout.empty_folders[0].path)
    raw_files = layout.format == "files"
    if not raw_files:
        for formats, step in _LAYOUT_STEPS:
            if not (layout.format and formats) or layout.format in formats:
                step(layout, context)
        if not layout.files:
            raise InputError(f"The index in {folder_of(found[0])} lists no data. Nothing was written.")
        manifests.find_manifests(layout, context)
    if options.subset:
        splits.take_subset(layout, options.subset)
    if not layout.file_columns and (options.pair or not raw_files):
        pairs.join_by_stem(layout, context)
        manifests.note_unjoined_tables(layout, context)
    if not raw_files:
        leftovers.refuse_pointers(layout, context)
    choose_format(layout, context)
    return layout


def open_source(found: Sequence[SourceFile], context: Context) -> tuple[SourceLayout, Reader[Any]]:
    """Return the layout of the files and their reader, and note what is left out, joined or guessed."""
    options, layout = context.options, find_layout(found, context)
    if layout.file_columns:
        reader = _open_manifests(layout, context)
    elif reads_whole_files(layout.format, options):
        check_options(layout.format, options)
        labels = find_classes(layout, layout.files, context)
        reader = open_reader(layout.format, layout.files, dataclasses.replace(context, labels=labels))
    elif given := [folder for folder in layout.empty_folders if folder.named]:
        raise no_files(given[0].path)
    else:
        check_options(layout.format, options)
        reader = open_reader(layout.format, layout.files, context)
    if not options.subset:
        splits.note_joined(layout, reader.context)
    leftovers.note_gaps_and_copies(layout, context)
    for reason, files in layout.left_out.items():
        shown = ", ".join(map(str, files[:3])) + (", ..." if len(files) > 3 else "")
        context.note(f"{reason} are left out: {len(files):,} ({shown}).")
    return layout, reader


def _open_manifests(layout: SourceLayout, context: Context) -> Reader[Any]:
    options = context.options
    check_options(layout.format, options, ("files", "allow_outside", "labels", "classes_from", "max_side"))
    naming = [column.column for column in layout.file_columns]
    needed = options.columns and [*options.columns, *naming]
    # A preview goes through a small table whole, to tell which files it leaves out.
    preview = context.preview and sum(file.size for file in layout.files) > _MOST_PREVIEW_BYTES
    table_context = dataclasses.replace(
        context, options=dataclasses.replace(options, columns=needed), preview=preview
    )
    table = open_reader(layout.format, layout.files, table_context)
    if preview:
        context.note("The table is large, so only a real run counts the files that no row names.")
    else:
        manifests.leave_out_unnamed(layout, table, context)
    if options.labels or options.classes_from:
        layout.has_classes = True
        labels = find_classes(layout, layout.media, context)
        context = dataclasses.replace(context, labels=labels)
    shared = options.subset and not splits.in_subset(layout, options.subset, layout.files)
    return ManifestReader(table, layout.file_columns, options.subset if shared else None, context)
