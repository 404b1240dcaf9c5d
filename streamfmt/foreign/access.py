"""Reads the files of another format, and notices when one is no longer the file that was opened."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
from collections.abc import Iterator, Sequence

import numpy as np

from streamfmt.errors import (
    AccessError,
    CorruptDataError,
    InputError,
    MissingExtraError,
    NotFoundError,
    StorageError,
)
from streamfmt.order.permutation import Ints
from streamfmt.sources.files import FileRange, Files, SourceFile
from streamfmt.storage.executors import in_parallel

# A longer range is downloaded in parts, side by side.
_REQUEST_BYTES = 8 << 20

# Reading this many more bytes of a local file costs less than another call.
_LOCAL_GAP_BYTES = 2048


class SourceAccess(Files):
    """Files that are only ever read."""

    #: While a dataset is opened, the whole files that were read: several steps look at one index.
    remembered: dict[str, bytes] | None = None

    def read(self, file: SourceFile, span: FileRange | None = None) -> bytes:
        if span is not None or self.remembered is None:
            return super().read(file, span)
        if file.path not in self.remembered:
            self.remembered[file.path] = super().read(file)
        return self.remembered[file.path]

    def download(self, file: SourceFile, spans: Sequence[FileRange]) -> list[bytes]:
        """Return some ranges of a file, which are requested side by side."""
        if file.local:
            return [self.read(file, span) for span in spans]
        cuts = [[*range(span.start, span.end, _REQUEST_BYTES), span.end] for span in spans]
        parts = [FileRange(*pair) for own in cuts for pair in itertools.pairwise(own)]
        received = iter(
            list((in_parallel if len(parts) > 1 else map)(lambda part: self.read(file, part), parts))
        )
        return [b"".join(itertools.islice(received, len(own) - 1)) for own in cuts]

    def read_rows(self, file: SourceFile, starts: Ints, ends: Ints) -> list[bytes]:
        """Return some runs of a file's bytes, given in rising order. Neighbours are read together."""
        apart = starts[1:] - ends[:-1] > (_LOCAL_GAP_BYTES if file.local else 0)
        firsts, lasts = np.append(True, apart), np.append(apart, True)
        if file.local:
            contents = self.read_values(file, starts[firsts], ends[lasts])
        else:
            contents = self.download(
                file, list(map(FileRange, starts[firsts].tolist(), ends[lasts].tolist()))
            )
        if len(contents) == len(starts):
            return contents
        owners = firsts.cumsum() - 1
        within = starts - starts[firsts][owners]
        runs = zip(owners.tolist(), within.tolist(), (within + ends - starts).tolist())
        return [contents[owner][start:end] for owner, start, end in runs]

    def map(self, file: SourceFile) -> mmap.mmap:
        """Return a map of a local file, for a short look. Were it cut meanwhile, a read would be fatal."""
        self.check_unchanged(file)
        with open(file.path, "rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def read_values(self, file: SourceFile, starts: Ints, ends: Ints) -> list[bytes]:
        """Return some ranges of a local file, in any order, each with a call of its own."""
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            return [
                os.pread(descriptor, end - start, start) for start, end in zip(starts.tolist(), ends.tolist())
            ]
        finally:
            os.close(descriptor)

    def check_unchanged(self, file: SourceFile) -> None:
        """Raise an error if a file is gone, or is not as it was listed. Ask after reading it."""
        if file.root.startswith("hf://") and "@" in file.root:  # a commit never changes
            return
        now = self.look_up(file.root, file.name)
        if now is None:
            raise _missing(file)
        # Azure puts a tag in quotes in some answers only.
        if now.size != file.size or (file.stamp and now.stamp.strip('"') != file.stamp.strip('"')):
            how = (
                "been replaced" if now.size == file.size else f"gone from {file.size:,} bytes to {now.size:,}"
            )
            raise CorruptDataError(
                f"{file} has {how} since the dataset was opened. Restore the file, or open the dataset again."
            )

    @contextlib.contextmanager
    def reading(self, file: SourceFile) -> Iterator[None]:
        """Surround code that reads a file, so that whatever goes wrong names the file and the true cause."""
        try:
            yield
        except FileNotFoundError:
            raise _missing(file) from None
        except InputError as error:
            self.check_unchanged(file)
            raise damaged(file, error) from error
        except CorruptDataError:  # a store's own advice is for our format
            self.check_unchanged(file)
            raise
        except (StorageError, MissingExtraError):
            raise
        except OSError as error:
            failure = AccessError if isinstance(error, PermissionError) else StorageError
            raise failure(f"Could not read {file}: {error.strerror or error}.") from error

    def counts(self) -> dict[str, float]:
        """Return what this process has downloaded."""
        stores = [store for store in self._stores.copy().values() if not store.local_root]
        return {
            "bytes_downloaded": sum(store.bytes_read for store in stores),
            "download_seconds": sum(store.read_seconds for store in stores),
            "retries": sum(store.retries for store in stores),
        }


def damaged(file: SourceFile, fault: object) -> CorruptDataError:
    """Return the error for a file that is not what its format or its index says."""
    return CorruptDataError(f"{file}: {str(fault).removesuffix('.')}. Restore the file.")


def _missing(file: SourceFile) -> NotFoundError:
    return NotFoundError(
        f"{file} was there when the dataset was opened, and is missing now. Restore the file, or open the "
        "dataset again."
    )
