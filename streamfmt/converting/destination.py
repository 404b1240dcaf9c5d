"""What a conversion must know of its destination: that it is no source, and what it already holds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from streamfmt.errors import ExistsError, InputError, OptionError
from streamfmt.format.columns import ColumnStats
from streamfmt.format.index import Root
from streamfmt.sources.files import SourceFile
from streamfmt.storage.store import Store


def check_place(store: Store, sources: Sequence[str]) -> None:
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


def outside(found: list[SourceFile], store: Store | None) -> list[SourceFile]:
    """Return the files that are not in the destination, which may lie inside a source.

    A source that holds another streamfmt dataset is refused.
    """
    inside = f"{store.url}/" if store else ()
    files = [file for file in found if not file.path.startswith(inside)]
    if store and not files:
        raise OptionError(f"All the input lies in {store.url}, the destination. Write to another folder.")
    roots = {file.path for file in files if file.basename == "index.json"}
    for file in files if roots else ():
        dataset, marker, _ = file.path.partition("/versions/0000")
        if marker and f"{dataset}/index.json" in roots:
            raise InputError(
                f'{dataset} is already a streamfmt dataset. Join datasets with "streamfmt merge", or give '
                "a glob that leaves it out."
            )
    return files


def column_types(root: Root) -> dict[str, str]:
    """Return the type of each column whose values, None aside, have just one."""
    return {
        key: labels[0]
        for key, column in root.columns.items()
        if isinstance(key, str) and len(labels := _type_names(column)) == 1
    }


def differences(before: Root, after: Root) -> Iterator[str]:
    """Yield a sentence for each way in which appended samples are unlike the earlier ones."""
    partial = []
    for key, column in after.columns.items():
        old = before.columns.get(key)
        old_types, new_types = ", ".join(_type_names(old) if old else ()), ", ".join(_type_names(column))
        if old_types and old_types != new_types:
            yield f"Column {key!r} held {old_types}, and now holds {new_types}."
        if column.count < after.samples and (old is None or old.count == before.samples):
            partial.append(key)
    if partial:
        yield f"After this append, only some samples have the columns {partial!r:.200}."


def remove_if_empty(store: Store) -> None:
    """Remove the local folders that a failed run made and put nothing in."""
    if store.local_root:
        for folder in (store.local_root / "runs", store.local_root):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _type_names(column: ColumnStats) -> list[str]:
    return sorted({kind.label for kind in column.types} - {"none"})
