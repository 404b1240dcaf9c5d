"""StreamingDataset: a stored dataset, and its views."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
from numpy.typing import NDArray

from streamfmt.cache import Cache
from streamfmt.datasets.balancing import weighted_classes
from streamfmt.datasets.base import SampleSequence, address, check_index, check_indices, fetch
from streamfmt.datasets.column_map import check_transform
from streamfmt.datasets.columnar.inspecting import (
    assignable_property,
    sample_column,
    sample_lengths,
    stored_indices,
)
from streamfmt.datasets.columnar.zipping import rename, zip_views
from streamfmt.datasets.filtering import matching, matching_batches
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.packing.views import documents_in, pack
from streamfmt.datasets.pipeline.decoding import check_decoders
from streamfmt.datasets.splitting import split
from streamfmt.datasets.states.unseen import unseen
from streamfmt.datasets.subclasses import current_row
from streamfmt.datasets.view import Transform, View
from streamfmt.errors import OptionError, import_extra
from streamfmt.foreign import open_table
from streamfmt.keywords import LOADER_KEYWORDS, explain_keywords
from streamfmt.media.decoder import Decoder
from streamfmt.options import check_callable, check_flag
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS

if TYPE_CHECKING:
    import pyarrow

    from streamfmt.datasets.combined import CombinedStreamingDataset

_KEYWORD_ADVICE = {
    **LOADER_KEYWORDS,
    **dict.fromkeys(("input_dir", "remote"), "Give the dataset's url first."),
    "local": "Give the dataset's url first, and for a remote one perhaps cache_dir.",
    "cache_limit": "Give max_cache_size.",
    "item_loader": "For sequences of tokens, use pack(seq_len).",
}


class StreamingDataset(SampleSequence):
    """A stored dataset, as a map-style torch dataset. It knows nothing of ranks, workers or epochs.

    >>> ds = sf.StreamingDataset("s3://bucket/photos", columns=["image", "label"])
    >>> train, validation = ds.split([0.9, 0.1])

    Args:
        url: The dataset's folder: a path, or any fsspec URL. Parquet, MDS, litdata and Megatron data are read
            where they lie, and may also be given as a file, a glob or a list.
        columns: Read only these columns.
        transform: A function that each sample goes through, or a dict of functions by column.
        decode: A decoder for each of some columns, such as `DecodeImage`. It runs before `transform`, on the
            loader's threads. With False, image files stay `Image`s, so that writing them keeps their bytes.
        format: "streamfmt", "parquet", "mds", "litdata" or "megatron", where the files leave a doubt.
        version: Open this version, not the newest.
        cache_dir: Where downloaded blocks are kept. A local dataset of ours is read in place.
        max_cache_size: A hard limit on the cache's use of the disk, such as "50GB".
        storage_options: Passed to fsspec.
        retry_seconds: How long a failing store is tried again.
    """

    @explain_keywords(_KEYWORD_ADVICE)
    def __init__(
        self,
        url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        columns: Iterable[str] | Iterable[int] | None = None,
        transform: Transform | Mapping[Any, Transform] | None = None,
        *,
        decode: Mapping[Any, Decoder] | bool | None = None,
        format: str | None = None,
        version: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        check_transform("transform", transform, None)
        if not self._overrides_getitem:
            for name in ("__iter__", "__getitems__", "transform"):
                if getattr(type(self), name) is not getattr(StreamingDataset, name):
                    raise OptionError(
                        f"The loader would bypass {type(self).__name__}.{name}. Override __getitem__, which "
                        "every way of reading calls, or give transform=."
                    )
            set_before_init = vars(self).pop("transform", None)
            if transform is None:
                transform = set_before_init
        cache = Cache(cache_dir, max_cache_size)
        view = View.of(open_table(url, columns, format, version, cache, storage_options, retry_seconds))
        decoders = check_decoders(decode, view.table, columns)
        view = replace(view, decoders=decoders, open_images=decode is not False)
        self._set_view(replace(view, transform=check_transform("transform", transform, view.schema)))

    def __repr__(self) -> str:
        url = self._view.table.url
        return f"<{type(self).__name__} of {len(self._mixture):,} samples from {url}, version {self.version}>"

    @overload
    def __getitem__(self, index: slice) -> StreamingDataset: ...
    @overload
    def __getitem__(self, index: int) -> Any: ...
    def __getitem__(self, index: int | slice) -> Any:
        """Return a sample, or for a slice a view."""
        if not isinstance(index, slice):
            sources, indices = address(self._base_mixture, check_index(index, len(self._view)))
            if self._overrides_getitem and (prefetched := current_row(self._view.table, indices.item())):
                samples, row = prefetched
                sample, transform = samples.sample(row), self._base_mixture.views[0].transform
                return sample if transform is None else transform(sample)
            return fetch(self._base_mixture, sources, indices)[0]
        try:
            chosen = range(len(self._view))[index]
        except (TypeError, ValueError) as error:
            raise OptionError(f"{index!r} is not allowed: {error}.") from None
        return _dataset(self._view.sliced(chosen))

    @property
    def version(self) -> int:
        """The version of the stored dataset that this reads."""
        return self._view.table.version

    @property
    def fingerprint(self) -> str:
        """A hash of the stored samples, their blocks, and which of them this view keeps."""
        return self._view.fingerprint

    @property
    def metadata(self) -> dict[str, Any]:
        """What the writer was given as `metadata`, such as the class names of a converted folder."""
        return copy.deepcopy(dict(self._view.table.metadata))

    @property
    def columns(self) -> list[str | int]:
        """The columns that are read, before any transform."""
        return [key for key in self._base_mixture.views[0].schema.columns if key is not None]

    @property
    def transform(self) -> Transform | None:
        """The function that each sample goes through, before those of `map`."""
        if "transform" in vars(self):  # a subclass has stored its own
            return cast("Transform | None", vars(self)["transform"])
        return self._base_mixture.views[0].transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        if self._overrides_getitem:
            # Such a subclass calls what it stores here itself, so applying it too would do it twice.
            vars(self)["transform"] = transform
        elif "_base_mixture" not in vars(self):
            # A subclass sets it before calling __init__, which will pick it up.
            vars(self)["transform"] = check_transform("transform", transform, None)
        else:
            view = self._base_mixture.views[0]
            self._set_view(replace(view, transform=check_transform("transform", transform, view.schema)))

    def select(self, indices: Iterable[int]) -> StreamingDataset:
        """Return a view of these samples, in this order. An index may repeat, or count from the end."""
        return _dataset(self._view.picked(check_indices(indices, len(self._view))))

    def split(
        self, fractions: Sequence[float], seed: int = 0, *, by: str = "sample"
    ) -> list[StreamingDataset]:
        """Return disjoint random views that hold these fractions of the samples.

        With `by="block"` the parts are whole blocks: their sizes are less exact, but a small part downloads
        little.
        """
        return list(map(_dataset, split(self._view, fractions, seed, by)))

    def filter(
        self,
        predicate: Callable[[Any], object],
        columns: Iterable[str] | None = None,
        *,
        batched: bool = False,
    ) -> StreamingDataset:
        """Return a view of the samples for which `predicate` is true. It reads the dataset once, now.

        With `columns`, the predicate sees only those, as they are stored, and no other is decoded.
        If `batched`, it gets batches as the loader gives them, of any size, and returns a bool for each row.

        >>> cats = ds.filter(lambda sample: sample["label"] == 3, columns=["label"])
        """
        check_callable("predicate", predicate, optional=False)
        find = matching_batches if check_flag("batched", batched) else matching
        return _dataset(self._view.picked(find(self._view, predicate, columns)))

    def map(self, fn: Transform | Mapping[Any, Transform]) -> StreamingDataset:
        """Return a view whose samples go through `fn` when they are read.

        With a dict of functions by column, only those columns change, in a sample and in a batch.

        >>> lower = ds.map({"text": str.lower})
        """
        function = check_transform("fn", fn, self._view.final_schema, optional=False)
        return _dataset(replace(self._view, maps=(*self._view.maps, function)))

    def pack(
        self,
        seq_len: int,
        column: str | Sequence[str] = "tokens",
        drop_last: bool = True,
        *,
        dtype: Any = None,
        pad_value: int | Mapping[str, float] = 0,
        whole: bool = False,
        overflow: str = "split",
        boundary_token: int | None = None,
    ) -> StreamingDataset:
        """Return a view of the documents' tokens, joined and cut into sequences of `seq_len`.

        A sample has the column, and "position_ids", which restart with each document and each sequence, and
        after each `boundary_token`. With `drop_last=False` the last sequence is padded, and all have
        "attention_mask". These are int64 unless `dtype` is given. Columns with one value for each token, such
        as labels, are cut alike. To choose those yourself, give a list with the tokens first. `pad_value`
        pads the tokens, or as a dict any column; else "labels" are padded with -100, and others with 0.

        With `whole=True` no document that fits is cut, and sequences are padded and have "segment_ids".
        `overflow` says what becomes of a longer document: "split", "truncate", "drop" or "raise".

        >>> packed = ds.pack(2048)
        """
        rules: dict[str, Any] = {"whole": whole, "overflow": overflow, "boundary_token": boundary_token}
        return _dataset(pack(self._view, seq_len, column, drop_last, dtype, pad_value, **rules))

    def documents(self, index: int) -> list[tuple[int, int, int]]:
        """Return (document, start, stop) for each document in a packed sequence, in order.

        `document` is an index of the view that was packed, and the sequence has its tokens [start:stop].
        """
        return documents_in(self._view, check_index(index, len(self._view)))

    def rename(self, mapping: Mapping[str, str]) -> StreamingDataset:
        """Return a view in which some columns have other names.

        >>> ds = ds.rename({"label": "target"})
        """
        return _dataset(rename(self._view, mapping))

    def zip(self, other: StreamingDataset) -> StreamingDataset:
        """Return a view whose samples have the columns of both. Of two with one name, `other`'s is kept.

        It has this dataset's order and fingerprint, so a loader's state goes on with it.

        >>> both = ds.zip(sf.StreamingDataset("s3://bucket/latents"))
        """
        if not isinstance(other, StreamingDataset):
            raise OptionError(
                f"Cannot zip a {type(other).__name__}. Give a StreamingDataset, or a view of one."
            )
        return _dataset(zip_views(self._view, other._view))

    def compute(
        self,
        fn: Callable[[Any], Mapping[str, Any]],
        url: str | os.PathLike[str],
        columns: Iterable[str] | Iterable[int] | None = None,
        batch_size: int = 256,
        **options: Any,
    ) -> StreamingDataset:
        """Write the columns that `fn` makes of each batch to `url`, and return them as a dataset to `zip`.

        >>> latents = ds.compute(lambda batch: {"latent": encode(batch["image"])}, "data/latents", ["image"])

        Args:
            fn: Takes a batch as the loader gives it, and returns a dict of columns, a row for each sample.
            url: The new dataset's folder.
            columns: Read only these columns.
            batch_size: The samples in a batch.
            options: Those of `Writer`, and `num_workers`, `executor`, `resume` and `progress` as in
                `optimize`. By default `fn` runs in this process, so it can use a GPU.
        """
        from streamfmt.datasets.derived.computing import compute

        return _dataset(compute(self._view, fn, url, columns, batch_size, options))

    def save(self, url: str | os.PathLike[str], **options: Any) -> StreamingDataset:
        """Write these samples and the metadata to `url`, and return the new dataset.

        Image files that no function or decoder gets keep their bytes. `options` are as for `compute`.

        >>> cats = ds.filter(lambda sample: sample["label"] == 3, columns=["label"]).save("data/cats")
        """
        from streamfmt.datasets.derived.saving import save

        return _dataset(save(self._view, url, options))

    def balance(self, column: str, power: float = 0) -> CombinedStreamingDataset:
        """Return a mixture of the classes in a stored column, each weighted by its count to this power.

        >>> even = ds.balance("label")
        """
        from streamfmt.datasets.combined import CombinedStreamingDataset

        classes, weights = weighted_classes(self._view, column, power)
        return CombinedStreamingDataset({name: _dataset(view) for name, view in classes.items()}, weights)

    def column(self, name: str | int) -> NDArray[Any]:
        """Return a column: [samples, *shape] if it holds numbers or equal arrays, and else objects.

        >>> counts = numpy.bincount(ds.column("label"))
        """
        return sample_column(self._view, name)

    def lengths(self, name: str | int) -> NDArray[np.int64]:
        """Return the length of each sample's value: of an array or a list, or in bytes of a text or a file.

        >>> tokens = ds.lengths("tokens").sum()
        """
        return sample_lengths(self._view, name)

    @assignable_property
    def indices(self) -> NDArray[np.int64]:
        """Each sample's index in the stored dataset, or for a zip in the first of them."""
        return stored_indices(self._view)

    def to_arrow(self) -> pyarrow.RecordBatchReader:
        """Return the samples as a stream of Arrow batches.

        >>> frame = ds.to_arrow().read_pandas()
        """
        import_extra("pyarrow", "arrow", "Reading a dataset as Arrow")
        from streamfmt.datasets.arrow.stream import to_arrow

        return to_arrow(self._view)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Give pandas, Polars, DuckDB and pyarrow a new stream of the samples."""
        return StreamingDataset.to_arrow(self).__arrow_c_stream__(requested_schema)

    def unseen(self, state: Mapping[str, Any]) -> StreamingDataset:
        """Return a view of what the present pass had not delivered when a loader of this saved `state`.

        Of a packed view it holds the documents that lie wholly in the undelivered sequences, as they were
        before `pack`. Give it to a new loader, and after one pass go back to the full dataset.

        >>> longer = ds.pack(2048).unseen(loader.state_dict()).pack(4096)
        """
        return _dataset(unseen(self._mixture, state)[0])

    @property
    def _overrides_getitem(self) -> bool:
        return type(self).__getitem__ is not StreamingDataset.__getitem__

    def _set_view(self, view: View) -> None:
        # What this class's __getitem__ reads, without any subclass's override.
        self._base_mixture = Mixture([view])
        if self._overrides_getitem:
            # Every way of reading must then go through the subclass.
            view = replace(view, transform=None, maps=(), getitem=self.__getitem__)
        self._view, self._mixture = view, Mixture([view])


def _dataset(view: View) -> StreamingDataset:
    """Return a dataset that wraps a view, without opening anything."""
    dataset = StreamingDataset.__new__(StreamingDataset)
    dataset._set_view(view)
    return dataset
