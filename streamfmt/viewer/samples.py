"""Reads the samples that a page shows, and keeps only their previews."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamfmt.datasets.mixture import Mixture, Window
from streamfmt.datasets.view import View
from streamfmt.errors import CorruptDataError, StorageError
from streamfmt.format.rows import Key
from streamfmt.media.seekable import Seekable
from streamfmt.order.permutation import Ints
from streamfmt.reading import Table, holds_large_values
from streamfmt.viewer.markup import Preview
from streamfmt.viewer.values import Classes, preview

# This many samples are in memory at a time.
_READ_TOGETHER = 8

_FILE_KINDS = {"bytes", "bytearray", "image", "dict", "none", "missing"}


@dataclass(frozen=True)
class Card:
    """One sample, as it is shown."""

    source: int
    index: int
    previews: Mapping[Key, Preview]
    #: Why it could not be made, if it could not.
    error: str | None = None


def read_cards(mixture: Mixture, sources: Ints, indices: Ints) -> Iterator[Card]:
    """Yield these samples: as the user's functions make them, or with no functions as they are stored."""
    if not mixture.transformed:
        mixture = replace(mixture, views=list(map(_as_stored, mixture.views)))
    classes = [_classes(view.table) for view in mixture.views]
    for first in range(0, len(indices), _READ_TOGETHER):
        rows = slice(first, first + _READ_TOGETHER)
        window = mixture.read(sources[rows], indices[rows])
        for row, source in enumerate(window.sources.tolist()):
            yield _card(window, row, classes[source])


def _as_stored(view: View) -> View:
    """Return a view that decodes nothing, and that opens a large file in place of reading it."""
    table = view.table
    varying = [key for key, fixed in table.schema.columns.items() if fixed is None]
    kinds = {key: {kind.kind for kind in table.value_types(key)} for key in varying}
    files = [
        key
        for key, found in kinds.items()
        if found and found <= _FILE_KINDS and holds_large_values(table, key)
    ]
    return replace(view, open_images=False, decoders=dict.fromkeys(files, Seekable()))


def _card(window: Window, row: int, classes: Classes) -> Card:
    source, index = int(window.sources[row]), int(window.indices[row])
    try:
        columns = _columns(window.sample(row))
        return Card(source, index, {key: preview(value, classes, str(key)) for key, value in columns.items()})
    except (StorageError, CorruptDataError):
        raise
    except Exception as error:  # noqa: BLE001 - a sample that fails is one that is worth seeing
        return Card(source, index, {}, str(error))


def _columns(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, tuple):
        return dict(enumerate(sample))
    return sample if isinstance(sample, Mapping) else {None: sample}


def _classes(table: Table) -> Classes:
    by_column = table.metadata.get("column_classes")
    named = {"label": table.metadata.get("classes"), **(by_column if isinstance(by_column, dict) else {})}
    return {name: names for name, names in named.items() if isinstance(names, list)}
