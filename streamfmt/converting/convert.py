"""Converts raw input into a dataset: finds the files, chooses their reader, and runs `optimize`."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from streamfmt import catalog
from streamfmt.converting import destination, tokens
from streamfmt.converting.first_pass import ParallelMap
from streamfmt.converting.samples import SampleMaker
from streamfmt.errors import InputError, OptionError
from streamfmt.sources.files import Files, SourceFile
from streamfmt.sources.layouts.choose import choose_reader
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.parts import Parts
from streamfmt.sources.reader import Context, Reader
from streamfmt.sources.text.encodings import check_encoding
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store
from streamfmt.writing.commit import check_destination
from streamfmt.writing.metadata import appended
from streamfmt.writing.optimize import Report, optimize
from streamfmt.writing.parallel import runs
from streamfmt.writing.settings import Settings

# A refusal to continue can name one of these; the others are checked as one.
_FILES_NAMED = 1000
_SHORT_RUN_SECONDS = 60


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
    """Write the samples in `sources` to `url`. `note` is told, in any process, what the user should know."""
    settings = Settings.check(**writer_options)
    store = Store(url, storage_options, retry_seconds)
    destination.check_place(store, sources)
    is_new = store.local_root is not None and not store.local_root.exists()
    # After an interruption, a dataset that is in the way may be the one that this very run committed.
    base = check_destination(store, "append" if resume and runs.list_runs(store) else settings.mode)
    base = base if settings.mode == "append" else None
    known, types = (base.metadata, destination.column_types(base)) if base else ({}, {})
    options, tokenizer = _prepare(options)

    files = Files(storage_options, [*sources, url], retry_seconds)
    first_pass = ParallelMap(executor, workers, progress, store, settings)
    context = Context(options, files, _Once(note), known.get("classes") or (), types, first_pass)
    reader, chosen = choose_reader(destination.outside(files.find(sources), store), context)
    metadata = _metadata(reader, tokenizer)
    appended(store.url, known, metadata)  # a misfit should stop the run before it starts
    make = SampleMaker(reader, tokenizer, skip=on_error == "skip")
    parts = Parts(reader, chosen)
    make.look_ahead(parts)

    identity, began = _identity(chosen, options), time.monotonic()
    try:
        report = optimize(
            make,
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
        # `optimize` names its own input, a part, where the cause already names the file and line.
        raise (error.__cause__ if type(error.__cause__) is type(error) else error) from None
    if base:
        for difference in destination.differences(base, catalog.open_root(store, report.version)):
            note(difference)
    return report


class _Once:
    """Passes each note on once, though a file may be read twice. A worker's copy knows what was said."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._note(message)


def _forget_run(store: Store, identity: dict[str, Any]) -> None:
    """Drop a short run that bad input has ended, so that it does not stand in the way once that is mended."""
    for run in runs.list_runs(store):
        if run.header.get("identity") == identity and run.attempt == 1 and run.is_dead(wait=False):
            runs.delete_run(store, run.token)


def _prepare(options: ReadOptions) -> tuple[ReadOptions, tokens.Tokenizer | None]:
    if options.encoding:
        check_encoding(options.encoding)
    if options.tokenize is None:
        if options.text_column or options.eos_token:
            raise OptionError("--text-column and --eos-token apply only with --tokenize.")
        return options, None
    text = options.text_column or "text"
    if options.columns:
        # The text is needed whether it is named, its tokens are, or neither.
        columns = [text if name == tokens.COLUMN else name for name in options.columns]
        options = dataclasses.replace(options, columns=list(dict.fromkeys([*columns, text])))
    return options, tokens.Tokenizer(str(options.tokenize), text, options.eos_token)


def _metadata(reader: Reader[Any], tokenizer: tokens.Tokenizer | None) -> dict[str, Any]:
    metadata = dict(reader.metadata)
    if reader.classes:
        metadata["classes"] = list(reader.classes)
    if tokenizer:
        metadata["tokenizer"] = tokenizer.metadata
    return metadata


def _identity(chosen: Sequence[SourceFile], options: ReadOptions) -> dict[str, Any]:
    """Return what an interrupted run must share with the run that continues it."""
    files = [f"{file.path} ({file.size} bytes, stamp {file.stamp})" for file in chosen]
    if others := files[_FILES_NAMED:]:
        files[_FILES_NAMED:] = [
            f"{len(others)} more (hash {xxhash.xxh3_64_hexdigest(ascii(others).encode())})"
        ]
    flags = {f"--{name.replace('_', '-')}": value for name, value in dataclasses.asdict(options).items()}
    return flags | {"--null": list(options.null), "files": files}
