"""The decoder that gives a stored file as a file."""

from __future__ import annotations

import io
from random import Random
from typing import Any, BinaryIO, NoReturn, cast

from numpy.typing import NDArray

from streamfmt.errors import InputError
from streamfmt.media.decoder import Decoder, unwrap


class Seekable(Decoder):
    """Gives each value as a read-only, seekable file. Of a large value, only what is read is fetched.

    >>> ds = sf.StreamingDataset(url, decode={"archive": sf.Seekable()})
    >>> zipfile.ZipFile(ds[0]["archive"]).read("notes.txt")
    b'hello'
    """

    takes_file = True

    def __repr__(self) -> str:
        return "Seekable()"

    def decode(self, value: Any, random: Random, out: NDArray[Any] | None = None) -> BinaryIO:
        return as_file(value)


class BytesFile(io.BytesIO):
    """Bytes in memory, as a read-only file."""

    def writable(self) -> bool:
        return False

    def write(self, _: Any = None, /) -> NoReturn:
        raise io.UnsupportedOperation("A stored value cannot be changed.")

    writelines = truncate = write


def as_file(value: Any) -> BinaryIO:
    """Return the file that a value holds. One that is open already stays itself."""
    file = unwrap(value)
    if isinstance(file, bytes):
        return BytesFile(file)
    if not isinstance(file, io.IOBase):
        raise InputError(f"it is of type {type(value).__name__}, and not a file. Store the file's bytes.")
    return cast(BinaryIO, file)
