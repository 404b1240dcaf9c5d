"""The chosen columns of a dataset, read without the code that wrote them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.scanning import scan_windows
from streamfmt.datasets.view import View
from streamfmt.errors import CorruptDataError
from streamfmt.foreign import open_table
from streamfmt.format import codecs
from streamfmt.format.limits import MAX_NESTING
from streamfmt.format.rows import Key
from streamfmt.progress import progress_bar
from streamfmt.storage.store import Store


class Extract:
    """Some or all columns of one version. Image files stay encoded, and a codec's values stay as stored."""

    def __init__(self, store: Store, version: int | None, names: Sequence[str] | None) -> None:
        # A number may be a column's name, or a place in a tuple.
        are_names = names is not None and not any(name.isdecimal() for name in names)
        self.table = open_table(store, names if are_names else None, version=version)
        self._url = store.url
        self.count = int(self.table.block_rows.sum())
        self._chosen: list[Key] | None = None
        if names is not None:
            places = self.table.schema.form == "tuple"
            self._chosen = [int(name) if places and name.isdecimal() else name for name in names]
        self.schema = self.table.with_columns(self._chosen).schema
        self.columns = self.schema.keys
        #: The bytes of the values that `samples` has yielded so far.
        self.bytes_read = 0
        #: The codecs that were met, and that this process lacks.
        self.codecs: dict[str, None] = {}

    def samples(
        self, keys: list[Key] | None = None, *, label: str = "", stop: int | None = None
    ) -> Iterator[Any]:
        """Yield the first samples or all, with only `keys` if given. A `label` asks for a progress bar."""
        view = replace(View.of(self.table.with_columns(keys or self._chosen)), open_images=False)
        context = codecs.allowing_missing(self.codecs)
        with progress_bar(label, self.count, " samples") as bar:
            for window in scan_windows(Mixture([view.sliced(range(self.count)[:stop])])):
                for row, size in enumerate(window.sizes().tolist()):
                    sample = context.run(window.sample, row)
                    self.bytes_read += size
                    bar.update()
                    yield sample

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        """Surround code that walks the samples. The decoder lets lists of any depth pass, for speed."""
        try:
            yield
        except RecursionError:
            raise CorruptDataError(
                f"A sample of {self._url} is nested more than {MAX_NESTING} levels deep, which no writer "
                "allows. Leave its column out with --columns."
            ) from None
