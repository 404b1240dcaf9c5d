"""StreamingDataset: a stored dataset, and its views."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.filtering import matching
from streamfmt.datasets.packing import MASK, POSITIONS, PackedRows, check_dtype
from streamfmt.datasets.rows import OverriddenRows, StoredRows
from streamfmt.datasets.selections import Selection
from streamfmt.datasets.sequence import SampleSequence, address, check_index, check_indices, fetch
from streamfmt.datasets.view import Transform, View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format.rows import Key
from streamfmt.options import check_callable, check_choice, check_flag, check_int
from streamfmt.reading.reader import Reader
from streamfmt.reading.samples import check_columns
from streamfmt.storage.cache import Cache
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store

_LONGEST_SEQUENCE = 1 << 26


class StreamingDataset(SampleSequence):
    """A stored dataset, as a map-style torch dataset. It knows nothing of ranks, workers or epochs.

    >>> ds = sf.StreamingDataset("s3://bucket/photos", columns=["image", "label"])
    >>> train, validation = ds.split([0.9, 0.1])

    Args:
        url: The dataset's folder: a path, or any fsspec URL.
        columns: Read only these columns.
        transform: A function that each sample goes through.
        version: Open this version, not the newest.
        cache_dir: Where downloaded blocks are kept. A local dataset is read in place.
        max_cache_size: A hard limit on the cache's use of the disk, such as "50GB".
        storage_options: Passed to fsspec.
        retry_seconds: How long a failing store is tried again.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        columns: Iterable[str] | Iterable[int] | None = None,
        transform: Transform | None = None,
        *,
        version: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        check_callable("transform", transform)
        reader = Reader(Store(url, storage_options, retry_seconds), version, Cache(cache_dir, max_cache_size))
        self._adopt(replace(View.of(reader, columns), transform=transform))

    def __repr__(self) -> str:
        url = self._view.rows.reader.store.url
        return f"<{type(self).__name__} of {len(self._blend):,} samples from {url}, version {self.version}>"

    @overload
    def __getitem__(self, index: slice) -> StreamingDataset: ...
    @overload
    def __getitem__(self, index: int) -> Any: ...
    def __getitem__(self, index: int | slice) -> Any:
        """Return a sample, or for a slice a view."""
        if not isinstance(index, slice):
            return fetch(self._direct, *address(self._direct, check_index(index, len(self._view))))[0]
        try:
            chosen = range(len(self._view))[index]
        except (TypeError, ValueError) as error:
            raise OptionError(f"{index!r} is not allowed: {error}.") from None
        how = [chosen[0], len(chosen), chosen.step] if chosen else []
        return _dataset(self._view.narrowed(self._view.selection.slice(chosen), "slice", how))

    @property
    def version(self) -> int:
        """The version of the stored dataset that this reads."""
        return self._view.rows.reader.root.version

    @property
    def fingerprint(self) -> str:
        """A hash of the stored samples, their blocks, and which of them this view keeps."""
        return self._view.fingerprint

    @property
    def metadata(self) -> dict[str, Any]:
        """What the writer was given as `metadata`, such as the class names of a converted folder."""
        return copy.deepcopy(dict(self._view.rows.reader.root.metadata))

    @property
    def columns(self) -> list[str | int]:
        """The columns that are read, before any transform."""
        return [key for key in self._direct.views[0].rows.schema.columns if key is not None]

    @property
    def transform(self) -> Transform | None:
        """The function that each sample goes through, before those of `map`."""
        return self._direct.views[0].transform

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        self._adopt(replace(self._direct.views[0], transform=check_callable("transform", transform)))

    def select(self, indices: Iterable[int]) -> StreamingDataset:
        """Return a view of these samples, in this order. An index may repeat, or count from the end."""
        return _dataset(self._view.picked(check_indices(indices, len(self._view))))

    def split(
        self, fractions: Sequence[float], seed: int = 0, *, by: str = "sample"
    ) -> list[StreamingDataset]:
        """Return disjoint random views that hold these fractions of the samples.

        With `by="block"` the parts are whole blocks: their sizes are less exact, but a small part downloads
        little, and each can be packed.
        """
        view, seed = self._view, check_int("seed", seed, None)
        shares = _check_fractions(fractions)
        counts = _apportion(shares, len(view))
        if check_choice("by", by, ("sample", "block")) == "sample":
            parts = view.selection.split_samples(counts, seed)
        else:
            parts = view.selection.split_blocks(counts, seed)
            if any(count and not part.layout.length for count, part in zip(counts, parts)):
                raise OptionError(
                    f"{np.count_nonzero(view.selection.layout.sizes)} blocks are too few for the parts "
                    f"{shares}. Split by sample, take slices, or write with a smaller block_bytes."
                )
        return [_dataset(view.narrowed(part, "split", by, seed, counts, n)) for n, part in enumerate(parts)]

    def filter(
        self, predicate: Callable[[Any], object], columns: Iterable[str] | None = None
    ) -> StreamingDataset:
        """Return a view of the samples for which `predicate` is true. It reads the dataset once, now.

        With `columns`, the predicate sees only those, as they are stored, and no other is decoded.

        >>> cats = ds.filter(lambda sample: sample["label"] == 3, columns=["label"])
        """
        check_callable("predicate", predicate, optional=False)
        return _dataset(self._view.picked(matching(self._view, predicate, columns)))

    def map(self, fn: Transform) -> StreamingDataset:
        """Return a view whose samples go through `fn` when they are read."""
        return _dataset(
            replace(self._view, maps=(*self._view.maps, check_callable("fn", fn, optional=False)))
        )

    def pack(
        self,
        seq_len: int,
        column: str | Sequence[str] = "tokens",
        drop_last: bool = True,
        *,
        dtype: Any = "int64",
        pad_value: int = 0,
    ) -> StreamingDataset:
        """Return a view of the documents' tokens, joined and cut into sequences of `seq_len`.

        A sample has the column, and "position_ids", which restart with each document and each sequence.
        With `drop_last=False` the last sequence is filled with `pad_value`, and all have "attention_mask".
        Name several columns, the tokens first, to have the others cut alike.

        >>> packed = ds.pack(2048, ["tokens", "loss_mask"])
        """
        view, firsts = self._view, self._view.selection.firsts()
        if view.functions or not isinstance(view.rows, StoredRows):
            raise OptionError(
                "pack reads tokens as they are stored, so it cannot follow transform=, map or another pack. "
                "Pack the stored dataset first: ds.pack(seq_len).map(fn)."
            )
        if firsts is None:
            raise OptionError(
                "pack needs whole runs of documents, which select, filter, a stepped slice and a split by "
                'sample do not leave. Use ds[a:b] or split(by="block"), or pack first and then take the view.'
            )
        seq_len, pad_value = (
            check_int("seq_len", seq_len, 1, _LONGEST_SEQUENCE),
            check_int("pad_value", pad_value, None),
        )
        columns = _packed_columns(view.rows, column)
        rows = PackedRows(
            view.rows.reader,
            firsts,
            view.selection.layout.sizes,
            columns,
            seq_len=seq_len,
            drop_last=check_flag("drop_last", drop_last),
            dtype=check_dtype(dtype, pad_value),
            pad_value=pad_value,
        )
        packed = view.narrowed(Selection(rows.layout), "pack", next(iter(columns)), seq_len, bool(drop_last))
        return _dataset(replace(packed, rows=rows))

    def _adopt(self, view: View) -> None:
        self._direct = Blend([view])
        if type(self).__getitem__ is not StreamingDataset.__getitem__:
            # Every way of reading must then go through the subclass.
            view = View(OverriddenRows(view.rows, self.__getitem__), view.selection, view.fingerprint)
        self._view, self._blend = view, Blend([view])


def _dataset(view: View) -> StreamingDataset:
    dataset = StreamingDataset.__new__(StreamingDataset)
    dataset._adopt(view)
    return dataset


def _packed_columns(rows: StoredRows, column: Any) -> dict[str, Key]:
    """Return the stored key of each column that is to be packed."""
    names = column if isinstance(column, Iterable) and not isinstance(column, str) else [column]
    if rows.schema.form == "value" and isinstance(column, str):
        columns: dict[str, Key] = {column: None}
    else:
        known = [key for key in rows.schema.columns if isinstance(key, str)] if rows.count else None
        columns = {str(key): key for key in check_columns(names, known, rows.reader.store.url)}
    if taken := columns.keys() & {POSITIONS, MASK}:
        raise ColumnError(f"pack makes the column {taken.pop()!r} itself. Leave it out.")
    return columns


def _check_fractions(fractions: Any) -> list[float]:
    if isinstance(fractions, str) or not isinstance(fractions, Iterable):
        raise OptionError(f"fractions={fractions!r} is not a list. Give one such as [0.9, 0.1].")
    shares = list(fractions)
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
            raise OptionError(
                f"The fraction {share!r} is not allowed. Give numbers from 0 to 1 that add up to 1."
            )
    shares = list(map(float, shares))
    if not math.isclose(math.fsum(shares), 1, abs_tol=1e-6):
        raise OptionError(f"The fractions {shares} add up to {math.fsum(shares):.7g}. Make them add up to 1.")
    return shares


def _apportion(shares: list[float], total: int) -> list[int]:
    """Return whole counts in these proportions. The largest remainders get what rounding down leaves."""
    exact = [total * share / math.fsum(shares) for share in shares]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(shares)), key=lambda part: (counts[part] - exact[part], -shares[part]))
    for part in itertools.islice(by_remainder, total - sum(counts)):
        counts[part] += 1
    return counts
