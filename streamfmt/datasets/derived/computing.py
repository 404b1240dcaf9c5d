"""`compute`: a function of each batch of a view, stored as a dataset that can be zipped with that view."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from streamfmt.datasets.columnar.zipping import COMPUTED_FROM
from streamfmt.datasets.derived.deriving import check_options, derive_dataset
from streamfmt.datasets.mixture import Window
from streamfmt.datasets.pipeline.batching import batch_of
from streamfmt.datasets.projection import only_columns
from streamfmt.datasets.view import View
from streamfmt.errors import ExistsError, OptionError, UnsupportedValueError
from streamfmt.format import images
from streamfmt.format.batches import RefusedRowError, batch_length, encode_batch
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Key
from streamfmt.options import check_callable, check_int
from streamfmt.processes.pickling import sending_code_of
from streamfmt.writing.settings import check_metadata


def compute(
    view: View,
    fn: Callable[[Any], Mapping[str, Any]],
    url: str | os.PathLike[str],
    columns: Iterable[Key] | None,
    batch_size: int,
    options: Mapping[str, Any],
) -> View:
    """Write the columns that `fn` makes of each batch, and return the new dataset."""
    check_callable("fn", fn, optional=False)
    batch_size = check_int("batch_size", batch_size, 1)
    check_options("compute", options)
    if options.get("mode") == "append":
        raise OptionError(
            'compute cannot take mode="append": its rows must match those of one view. Give "overwrite" or '
            "another url, or resume=True to continue an interrupted run."
        )
    metadata = {**check_metadata(options.get("metadata")), COMPUTED_FROM: view.fingerprint}
    starts = range(0, len(view), batch_size)
    chosen, settings = only_columns(view, columns), {**options, "metadata": metadata}
    try:
        with sending_code_of(fn):
            return derive_dataset(chosen, _Computer(fn), starts, url, batch_size, settings)
    except ExistsError as error:  # the writer's advice is to append, which compute cannot
        if options.get("mode") == "overwrite":
            raise
        raise ExistsError(
            "The url already holds a dataset. If that is this work's finished result, open it with "
            'StreamingDataset. Else give mode="overwrite", or another url.'
        ) from error


class _Computer:
    """Makes the encoded rows of one batch."""

    def __init__(self, fn: Callable[[Any], Mapping[str, Any]]) -> None:
        self._fn = fn
        self._warned = False

    def __call__(self, rows: Window) -> Iterator[RawBlock]:
        result = _checked(self._fn(batch_of(rows)), len(rows))
        try:
            encoded = encode_batch(result, len(rows))
        except RefusedRowError as error:
            raise UnsupportedValueError(
                f"Cannot write what fn made of {rows.name_of(error.row)}: {error}"
            ) from error.__cause__
        if not self._warned and images.holds_decoded_file(result):
            self._warned = True
            images.warn_of_decoded_files()
        ends = _block_ends(rows)
        for start, stop in itertools.pairwise(sorted({0, *ends, len(rows)})):
            yield replace(encoded.part(start, stop), ends_block=stop in ends)


def _checked(result: Any, rows: int) -> dict[str, Any]:
    """Return the columns that `fn` gave, if each has a value for every row of its batch."""
    if not isinstance(result, Mapping) or not result or any(type(key) is not str for key in result):
        raise OptionError(
            f"fn returned {result!r:.60}, which is not a dict of named columns. Return one such as "
            '{"score": values}, with a value for each sample of the batch.'
        )
    if (length := batch_length(result)) != rows:
        raise OptionError(
            f"fn returned {length:,} rows for a batch of {rows:,} samples, so they would not line up. "
            "Return one row for each sample, with None where there is no value, and filter afterwards."
        )
    return dict(result)


def _block_ends(rows: Window) -> set[int]:
    """Return after how many of these rows a block of their view ends."""
    layout, first = rows.mixture.views[0].selection.layout, int(rows.indices[0])
    if layout.arrangement is not None:  # its blocks are not runs of samples
        return set()
    low, high = layout.starts.searchsorted([first, first + len(rows)], "right")
    return set((layout.starts[low:high] - first).tolist())
