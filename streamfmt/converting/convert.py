"""Converts raw input into a dataset: finds the files and their layout, and runs `optimize` on them."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from streamfmt import catalog
from streamfmt.converting import chat, destination, tokens
from streamfmt.converting.class_lists import read_classes
from streamfmt.converting.conversations import TEXT_COLUMNS
from streamfmt.converting.first_pass import ParallelMap
from streamfmt.converting.notes import UniqueNotes, shared_notes
from streamfmt.converting.samples import SampleMaker
from streamfmt.converting.shrinking import ShrinkingReader
from streamfmt.errors import InputError
from streamfmt.format.index import Root
from streamfmt.sources.files import Files
from streamfmt.sources.layouts.find import open_source
from streamfmt.sources.layouts.layout import SourceLayout
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.parts import Parts, records
from streamfmt.sources.reader import PREVIEW_FILES, Context, Reader
from streamfmt.sources.text.encodings import check_encoding
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store
from streamfmt.writing.commit import check_destination
from streamfmt.writing.metadata import appended
from streamfmt.writing.optimize import Report, optimize, runs
from streamfmt.writing.settings import Settings

# A run's identity lists this many files, so that an error can name the one that changed. The rest are hashed.
_FILES_NAMED = 1000
_SHORT_RUN_SECONDS = 60
_PREVIEW_RECORDS = 20


def convert(
    sources: Sequence[str],
    url: str,
    options: ReadOptions,
    *,
    note: Callable[[str], None],
    workers: int | None = None,
    executor: str = "process",
    on_error: str = "raise",
    resume: bool = True,
    progress: bool = True,
    storage_options: dict[str, Any] | None = None,
    retry_seconds: float = DEFAULT_RETRY_SECONDS,
    **writer_options: Any,
) -> Report:
    """Write the samples in `sources` to `url`, and return the report of `optimize`.

    `note` is called with each remark for the user, in whichever process comes upon it.
    """
    settings = Settings.check(**writer_options)
    store = Store(url, storage_options, retry_seconds)
    destination.check_place(store, sources)
    is_new = store.local_root is not None and not store.local_root.exists()
    # After an interruption, a dataset that is in the way may be the one that this very run committed.
    base = check_destination(store, "append" if resume and runs.list_runs(store) else settings.mode)
    base = base if settings.mode == "append" else None
    files = Files(storage_options, [*sources, url], retry_seconds)
    first_pass = ParallelMap(executor, workers, progress, store, settings)
    with shared_notes(note) as note_once:
        context = Context(options, files, note_once, map=first_pass, skips=on_error == "skip")
        layout, sample_maker, parts, metadata = _open(sources, store, base, context)

        identity, began = _identity(layout, options), time.monotonic()
        del layout  # which may list millions of files that a table names
        try:
            report = optimize(
                sample_maker,
                parts,
                url,
                num_workers=workers,
                executor=executor,
                resume=resume,
                progress=progress,
                identity=identity,
                metadata=metadata,
                storage_options=storage_options,
                retry_seconds=retry_seconds,
                **writer_options,
            )
        except InputError as error:
            if time.monotonic() - began < _SHORT_RUN_SECONDS:
                _forget_run(store, identity)
            if is_new:
                destination.remove_if_empty(store)
            # `optimize` wraps the error to name its part. The cause is better: it names the file and line.
            raise (error.__cause__ if type(error.__cause__) is type(error) else error) from None
    if base:
        for difference in destination.differences(base, catalog.open_root(store, report.version)):
            note(difference)
    return report


@dataclass(frozen=True)
class DryRun:
    """What a conversion would read, and how it would start."""

    layout: SourceLayout
    metadata: dict[str, Any]
    samples: list[Any]


def preview(
    sources: Sequence[str],
    url: str | None,
    options: ReadOptions,
    *,
    note: Callable[[str], None],
    mode: str = "create",
    on_error: str = "raise",
    storage_options: dict[str, Any] | None = None,
    retry_seconds: float = DEFAULT_RETRY_SECONDS,
) -> DryRun:
    """Look at `sources` as `convert` would, but read little of them, and write nothing."""
    store = Store(url, storage_options, retry_seconds) if url else None
    if store:
        destination.check_place(store, sources)
    base = check_destination(store, mode) if store and mode == "append" else None
    files = Files(storage_options, [*sources, url or ""], retry_seconds)
    context = Context(options, files, UniqueNotes(note), skips=on_error == "skip", preview=True)
    layout, sample_maker, parts, metadata = _open(sources, store, base, context)
    return DryRun(layout, metadata, sample_maker.first(parts, _PREVIEW_RECORDS))


def _open(
    sources: Sequence[str], store: Store | None, base: Root | None, context: Context
) -> tuple[SourceLayout, SampleMaker, Parts, dict[str, Any]]:
    """Return the input's layout, what makes samples of its parts, the parts, and the dataset's metadata."""
    options, tokenizer = _prepare(context.options, context.note)
    old_metadata, types = (base.metadata, destination.column_types(base)) if base else ({}, {})
    if options.chat:
        types |= dict.fromkeys(TEXT_COLUMNS, "str")
    classes = (
        read_classes(options.classes_from, context) if options.classes_from else old_metadata.get("classes")
    )
    context = dataclasses.replace(context, options=options, classes=classes or (), types=types)
    layout, reader = open_source(destination.outside(context.files.find(sources), store), context)
    if options.max_side:
        reader = ShrinkingReader(reader, options.max_side)
    metadata = _metadata(reader, tokenizer)
    if store:
        appended(store.url, old_metadata, metadata)  # a misfit should stop the run before it starts
    sample_maker = SampleMaker(reader, tokenizer, context.skips)
    parts = Parts(reader, layout.files[:PREVIEW_FILES] if context.preview else layout.files)
    sample_maker.look_ahead(parts)
    first_records = (record for part in parts for _, record in records(reader, part))
    if isinstance(tokenizer, chat.ChatTokenizer):
        tokenizer.check_columns(first_records)
    elif isinstance(reader, ShrinkingReader):
        reader.note_if_no_images(first_records)
    return layout, sample_maker, parts, metadata


def _forget_run(store: Store, identity: dict[str, Any]) -> None:
    """Delete the record of a short run that failed on bad input, so that it does not block the next run."""
    for run in runs.list_runs(store):
        if run.header.get("identity") == identity and run.attempt == 1 and run.is_dead(wait=False):
            runs.delete_run(store, run.token)


def _prepare(
    options: ReadOptions, note: Callable[[str], None]
) -> tuple[ReadOptions, tokens.Tokenizer | None]:
    """Return the options that the reader should use, and the tokenizer if --tokenize was given."""
    if options.encoding:
        check_encoding(options.encoding)
    if options.tokenize is None:
        return options, None
    if options.chat:
        # Only a record shows which columns hold its conversation, so the tokenizer applies --columns.
        return dataclasses.replace(options, columns=None), chat.ChatTokenizer(options, note)
    text = options.text_column or "text"
    if options.columns:
        # The reader must give the text column, even if --columns names only its tokens or leaves it out.
        columns = [text if name == tokens.COLUMN else name for name in options.columns]
        options = dataclasses.replace(options, columns=list(dict.fromkeys([*columns, text])))
    return options, tokens.Tokenizer(options, note)


def _metadata(reader: Reader[Any], tokenizer: tokens.Tokenizer | None) -> dict[str, Any]:
    metadata = dict(reader.metadata)
    if reader.classes:
        metadata["classes"] = list(reader.classes)
    if tokenizer:
        metadata["tokenizer"] = tokenizer.metadata
    return metadata


def _identity(layout: SourceLayout, options: ReadOptions) -> dict[str, Any]:
    """Return what an interrupted run must share with the run that continues it."""
    attached = (other for file in layout.files for _, other in file.attached)
    read = itertools.chain(layout.files, attached, layout.media)
    described = (f"{file.path} ({file.size} bytes, stamp {file.stamp})" for file in read)
    files = list(itertools.islice(described, _FILES_NAMED))
    digest, others = xxhash.xxh3_64(), 0
    for text in described:
        digest.update(ascii(text).encode())
        others += 1
    if others:
        files.append(f"{others} more (hash {digest.hexdigest()})")
    flags = {f"--{name.replace('_', '-')}": value for name, value in dataclasses.asdict(options).items()}
    return flags | {"--null": list(options.null), "--files": list(options.files), "files": files}
