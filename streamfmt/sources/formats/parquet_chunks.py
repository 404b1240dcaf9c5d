"""Checks a Parquet footer's column chunks. pyarrow aborts the process if Python looks at a bad one."""

from __future__ import annotations

import mmap
import re

import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.errors import InputError

_ABOUT_THE_FOOTER = re.compile("histogram|column metadata|unencoded byte array", re.IGNORECASE)


class EncryptedError(InputError):
    """A file, or a column of it, needs a key."""


def check_chunks(metadata: pq.FileMetaData, file_size: int) -> None:
    """Raise an InputError if a chunk is encrypted or wrongly described. Nothing is read from the file.

    Arrow's own reader goes through all chunks before its first read, and reports what it finds. So it is
    given a file of zeros, and whatever it then says of the pages is of no account.
    """
    zeros = pa.py_buffer(mmap.mmap(-1, file_size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    try:
        parquet = pq.ParquetFile(pa.BufferReader(zeros), metadata=metadata, pre_buffer=True)
        next(parquet.iter_batches(1, use_threads=False), None)
    except (pa.ArrowException, OSError) as error:
        if "crypt" in str(error):
            raise EncryptedError("it is encrypted, and no key can be given.") from error
        if _ABOUT_THE_FOOTER.search(str(error)):
            raise InputError(f"it is cut short, or its footer is damaged ({error}).") from error
