"""The chosen columns of a dataset, read without the code that wrote them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from streamfmt.format import codecs
from streamfmt.format.rows import Key
from streamfmt.reading import sweep
from streamfmt.reading.reader import Reader
from streamfmt.reading.samples import Schema
from streamfmt.storage.store import Store


class Selection:
    """Some or all columns of one version. Image files stay encoded, and a codec's values stay as stored."""

    def __init__(self, store: Store, version: int | None, names: Sequence[str] | None) -> None:
        self.reader = Reader(store, version)
        root = self.reader.root
        sys.set_int_max_str_digits(0)  # an int of any size can be stored, and must be printed
        self.count = root.samples
        self._chosen: list[Key] | None = None
        if names is not None:
            places = set(root.forms) == {"tuple"}
            self._chosen = [int(name) if places and name.isdecimal() else name for name in names]
        self.schema = Schema.of(root, self._chosen, store.url)
        self.columns = {key: root.columns[key] for key in self.schema.keys}
        self.row_bytes = self.reader.row_bytes(self.schema.keys)
        #: The codecs that were met, and that this process lacks.
        self.codecs: list[str] = []
        for column in self.columns.values():
            for kind in column.types:
                if kind.kind == "codec" and kind.name not in codecs.BY_NAME:
                    self._stand_in_for(kind.name)

    def samples(
        self, keys: list[Key] | None = None, *, label: str = "", stop: int | None = None
    ) -> Iterator[Any]:
        """Yield the first samples or all, with only `keys` if given. A `label` asks for a progress bar."""
        with sweep.progress_bar(label, self.count, " samples") as bar:
            for sample in self.reader.scan(keys or self._chosen, stop):
                bar.update()
                yield sample

    def _stand_in_for(self, name: str) -> None:
        self.codecs.append(name)
        codecs.register(codecs.Codec(name, type(name, (), {}), repr, lambda stored: stored))
