"""Converts raw input into a dataset: finds the files, chooses their reader, and runs `optimize`."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from streamfmt.errors import ExistsError, InputError, OptionError
from streamfmt.sources import tokens
from streamfmt.sources.encodings import check_encoding
from streamfmt.sources.files import Files, SourceFile
from streamfmt.sources.formats import choose_reader
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.parts import Parts
from streamfmt.sources.reader import Context, Reader
from streamfmt.sources.samples import SampleMaker
from streamfmt.sources.survey import ParallelMap
from streamfmt.storage.store import Store
from streamfmt.writing.commit import check_destination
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
    **writer_options: Any,
) -> Report:
    """Write the samples in `sources` to `url`. `note` is told, in any process, what the user should know."""
    settings = Settings.check(**writer_options)
    store = Store(url, storage_options)
    _check_place(store, sources)
    # After an interruption, a dataset that is in the way may be the one that this very run committed.
    base = check_destination(store, "append" if resume and runs.list_runs(store) else settings.mode)
    known = base.metadata if base and settings.mode == "append" else {}
    options, tokenizer = _prepare(options)

    files = Files(storage_options)
    first_pass = ParallelMap(executor, workers, progress, store, settings)
    context = Context(options, files, _Once(note), known.get("classes") or (), first_pass)
    reader, chosen = choose_reader(_outside(files.find(sources), store), context)
    metadata = _metadata(reader, tokenizer, known)
    make = SampleMaker(reader, tokenizer, skip=on_error == "skip")
    parts = Parts(reader, chosen)
    make.look_ahead(parts)

    identity, began = _identity(chosen, options), time.monotonic()
    try:
        return optimize(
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
            **writer_options,
        )
    except InputError as error:
        if time.monotonic() - began < _SHORT_RUN_SECONDS:
            _forget_run(store, identity)
        # `optimize` names its own input, a part, where the cause already names the file and line.
        raise (error.__cause__ if type(error.__cause__) is type(error) else error) from None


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


def _check_place(store: Store, sources: Sequence[str]) -> None:
    """Refuse a destination that is really a source, as when it was forgotten after a shell's glob."""
    place, last = store.local_root, Path(sources[-1]).absolute()
    if place is None or not place.exists():
        return
    advice = "The last argument is the folder to write the dataset to."
    if not place.is_dir():
        raise ExistsError(f"{place} is a file. {advice}")
    if any(os.path.isdir(source) and place.samefile(source) for source in sources):
        raise OptionError(f"{place} is both a source and the destination. {advice}")
    held = [entry for entry in place.iterdir() if entry.is_file() and entry.name != "index.json"]
    suffixes = {entry.suffix for entry in last.iterdir()} if last.is_dir() else set()
    if last.parent == place.parent and any(entry.suffix in suffixes - {""} for entry in held):
        raise ExistsError(f"{place} holds files like those of {last}, and seems to be a source. {advice}")


def _outside(found: list[SourceFile], store: Store) -> list[SourceFile]:
    """Leave out the destination's own files, where it lies inside a source."""
    files = [file for file in found if not file.path.startswith(f"{store.url}/")]
    if not files:
        raise OptionError(f"All the input lies in {store.url}, the destination. Write to another folder.")
    paths = {file.path for file in files}
    for file in files:
        dataset, marker, _ = file.path.partition("/versions/0000")
        if marker and f"{dataset}/index.json" in paths:
            raise InputError(
                f'{dataset} is already a streamfmt dataset. Join datasets with "streamfmt merge", or give '
                "a glob that leaves it out."
            )
    return files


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


def _metadata(
    reader: Reader[Any], tokenizer: tokens.Tokenizer | None, known: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what to record, if it agrees with what the dataset that is appended to has recorded."""
    metadata = dict(reader.metadata)
    if reader.classes:
        classes, before = list(reader.classes), known.get("classes") or []
        if classes[: len(before)] != before[: len(classes)]:
            raise InputError(
                f"The input's labels stand for the classes {classes[:10]}, and the dataset's for "
                f"{before[:10]}. Convert it to a dataset of its own."
            )
        metadata["classes"] = max(classes, before, key=len)
    if tokenizer:
        metadata["tokenizer"] = tokenizer.metadata
        before = known.get("tokenizer")
        if isinstance(before, dict) and before.get("digest") != tokenizer.metadata["digest"]:
            raise OptionError(
                f"The dataset was tokenized with {before.get('name')}, which gives other ids. "
                "Append with that tokenizer and its end-of-text token."
            )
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
