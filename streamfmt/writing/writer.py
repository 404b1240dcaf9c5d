"""The Writer: samples in, one new version of a dataset out."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from streamfmt.errors import OptionError, StreamfmtWarning, UnsupportedValueError
from streamfmt.format import images
from streamfmt.format.batches import batch_length, encode_batch
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Row, encode_sample
from streamfmt.keywords import explain_keywords
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store
from streamfmt.writing.commit import check_destination, commit
from streamfmt.writing.pipeline import Pipeline
from streamfmt.writing.settings import Settings

_ADVICE_FOR_KEYWORDS = {
    "columns": "Leave it out: each sample's keys and types are stored as they come.",
    "hashes": "Leave it out: every byte has a checksum.",
    "size_limit": "Give chunk_bytes.",
}

# Going by column has a fixed cost, which is that of about this many single rows.
_FEWEST_ROWS_BY_COLUMN = 8


class Writer:
    """Writes samples to a path or fsspec URL. They appear all at once on `close`, or not at all.

    >>> with sf.Writer("data/squares") as writer:
    ...     for n in range(1000):
    ...         writer.write({"n": n, "square": n * n})

    Args:
        url: The dataset's folder.
        mode: If it holds a dataset: "create" refuses, "append" adds to it and "overwrite" replaces it.
        compression: "zstd", "zstd:LEVEL" or None.
        chunk_bytes: The most uncompressed bytes in one stored file.
        chunk_size: The most samples in one stored file.
        block_bytes: The most uncompressed bytes in a block, the unit of download and of shuffling.
        metadata: A JSON-safe dict, read back as `StreamingDataset.metadata`. An append updates it.
        storage_options: Passed to fsspec.
        retry_seconds: How long a failing store is tried again.
    """

    @explain_keywords(_ADVICE_FOR_KEYWORDS)
    def __init__(
        self,
        url: str | os.PathLike[str],
        mode: str = "create",
        *,
        compression: str | None = "zstd",
        chunk_bytes: int | str = "64MiB",
        chunk_size: int | None = None,
        block_bytes: int | str = "2MiB",
        metadata: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        self._settings = Settings.check(
            mode=mode,
            compression=compression,
            chunk_bytes=chunk_bytes,
            chunk_size=chunk_size,
            block_bytes=block_bytes,
            metadata=metadata,
        )
        self._store = Store(url, storage_options, retry_seconds)
        self._pipeline = Pipeline(self._store, self._settings, self._settings.compressor())
        self._cutter = self._pipeline.cutter
        base = check_destination(self._store, mode, self._settings.metadata)
        if base is not None and mode == "append":
            self._cutter.admit(list(base.columns))
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._samples = 0
        self._failure: BaseException | None = None
        self._open = True
        self._warned = False
        #: The number of the version that `close` committed.
        self.version: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __del__(self) -> None:
        if getattr(self, "_open", False) and self._samples and self._pid == os.getpid():
            warnings.warn(
                f"A Writer for {self._store.url} was never closed, so its {self._samples:,} samples were not "
                'committed. Use "with", or call close().',
                StreamfmtWarning,
                stacklevel=1,
            )

    def write(self, sample: Any) -> None:
        """Add a sample: a dict, whose keys are the columns, or any other value.

        A sample that is refused leaves the writer as it was.
        """
        with self._lock:
            if not self._open or self._pid != os.getpid():
                self._check_open()
            try:
                block = self._cutter.add(encode_sample(sample))
            except UnsupportedValueError as error:
                raise self._refusal(error, 0) from error.__cause__
            self._samples += 1
            if block is not None:
                with self._aborting():
                    self._pipeline.submit(block)
            if block is not None or self._samples == 1:  # a look at every sample would slow small ones
                self._note_decoded_files(sample)

    def write_batch(self, batch: Mapping[str, Any]) -> None:
        """Add one sample for each row of these equally long columns, or none if one is refused.

        >>> writer.write_batch({"x": np.zeros((64, 28, 28), np.uint8), "y": list(range(64))})
        """
        with self._lock:
            self._check_open()
            if not isinstance(batch, Mapping) or not all(isinstance(key, str) for key in batch):
                raise OptionError(
                    "write_batch takes a dict from names to lists or arrays, not this "
                    f"{type(batch).__name__}. For a list of samples, call write on each."
                )
            if not (rows := batch_length(batch)):
                return
            encode = self._by_row if rows < _FEWEST_ROWS_BY_COLUMN else self._by_column
            encoded = encode(batch, rows)
            self._note_decoded_files(dict(batch))
            self._samples += rows
            with self._aborting():
                self._pipeline.extend(encoded)

    def close(self) -> None:
        """Store what is left, and commit. Closing again, or after `abort`, does nothing."""
        with self._lock:
            if not self._open and self._failure is None:
                return
            self._check_open()
            with self._aborting():
                contents = self._pipeline.finish()
                root = commit(self._store, contents, self._settings.mode, self._settings.metadata)
            self.version, self._open = root.version, False

    def abort(self) -> None:
        """Stop, and commit nothing. "streamfmt prune" deletes the chunks that were already stored."""
        if self._open and self._pid == os.getpid():
            self._open = False
            self._pipeline.abort()

    def _by_column(self, batch: Mapping[str, Any], rows: int) -> RawBlock:
        try:
            encoded = encode_batch(batch, rows)
            self._cutter.admit(list(encoded.segments))
        except UnsupportedValueError as error:
            raise self._refusal(error, getattr(error, "row", 0)) from error.__cause__
        return encoded

    def _by_row(self, batch: Mapping[str, Any], rows: int) -> list[Row]:
        encoded: list[Row] = []
        try:
            for values in zip(*batch.values()):
                encoded.append(encode_sample(dict(zip(batch, values))))
            self._cutter.admit(encoded[0][0])
        except UnsupportedValueError as error:
            # Keys that are refused are already those of the first row.
            failed = len(encoded) if len(encoded) < rows else 0
            raise self._refusal(error, failed) from error.__cause__
        return encoded

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise OptionError(
                "A Writer works only in the process that made it. For parallel writes, use optimize."
            )
        if not self._open:
            why = "is closed" if self._failure is None else f"failed ({self._failure}) and committed nothing"
            raise OptionError(f"The Writer for {self._store.url} {why}. Make a new one.") from self._failure

    def _note_decoded_files(self, sample: Any) -> None:
        if not self._warned and images.holds_decoded_file(sample):
            self._warned = True
            images.warn_of_decoded_files()

    def _refusal(self, error: UnsupportedValueError, row_in_batch: int) -> UnsupportedValueError:
        return UnsupportedValueError(f"Cannot write sample {self._samples + row_in_batch}: {error}")

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        """End the writer on any failure, so that no later `close` can commit a dataset with a hole."""
        try:
            yield
        except BaseException as error:
            self._failure = error
            self.abort()
            raise
