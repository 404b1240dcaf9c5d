"""Opens a file through whichever compression its first bytes show."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from streamfmt.errors import InputError, StorageError
from streamfmt.sources.files import Files, SourceFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_SAMPLE_BYTES = 4 << 20
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes

_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda source: zstd.open(source, options=_ZSTD_OPTIONS),
    rb"BZh[1-9](?:1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


@contextlib.contextmanager
def open_content(files: Files, file: SourceFile) -> Iterator[tuple[io.BufferedReader, bool]]:
    """Give the file's content as a stream, and whether the file holds it as it is."""
    with files.open(file) as source, unpacked(source) as stream:
        yield stream, stream is source


@contextlib.contextmanager
def unpacked(source: io.BufferedReader) -> Iterator[io.BufferedReader]:
    """Give a stream's content: decompressed if it starts as compressed data does, and else itself."""
    opener = _opener(source)
    if opener is None:
        yield source
        return
    try:
        with opener(source) as stream:
            yield stream
    except StorageError:
        raise
    except _DAMAGE as error:
        raise InputError(f"the compressed data is damaged or cut short ({error}).") from error


def estimate_size(files: Files, file: SourceFile) -> int:
    """Return about how large the content is, from how its start expands."""
    if not file.name.lower().endswith((*SUFFIXES, ".tgz")):
        return file.size
    with files.open(file) as source:
        opener = _opener(source)
        try:
            expanded = len(opener(source).read(_SAMPLE_BYTES)) if opener else 0
        except _DAMAGE:
            return file.size  # reading it will tell the user
        return file.size * expanded // source.tell() if expanded else file.size


def _opener(source: io.BufferedReader) -> Any:
    magic = source.peek(10)
    return next((opener for pattern, opener in _OPENERS.items() if re.match(pattern, magic)), None)
