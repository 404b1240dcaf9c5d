"""Token ids in one long row: a .bin as nanoGPT or llm.c writes it, or a .npy."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamfmt.errors import InputError, OptionError
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.media import ArrayHeader
from streamfmt.sources.reader import PIECE_BYTES, Context, Reader, Records
from streamfmt.sources.text.passages import too_large

_Piece = tuple[int, np.ndarray, list[int]]  # the first sample's number, tokens, and where each sample ends

_RUN_TOKENS = 4096
# llm.c's header is 256 int32: a magic number that tells the dtype, a version, and the number of tokens.
_LLMC_HEADER = struct.Struct("<3i1012x")
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LARGEST_VOCABULARY = 1 << 19


class FlatTokensReader(Reader[_Piece]):
    settings = ("token_dtype", "eos_token")
    unit = "sample"
    columns = ("tokens",)

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        given = self.options.eos_token
        if given is not None and not given.isdecimal():
            raise OptionError(f"For token files, --eos-token is an id such as 50256, not {given!r}.")
        self._end = None if given is None else int(given)
        if self._end is None:
            context.note(
                f"The tokens are stored in runs of {_RUN_TOKENS:,}, which pack() joins again. "
                "To make a sample "
                "of each document, give the id that ends one with --eos-token."
            )

    def cut(self, file: SourceFile) -> Iterator[_Piece]:
        with open_content(self.files, file) as (stream, _):
            dtype, expected = self._read_header(stream)
            number, count, rest = 1, 0, np.empty(0, dtype)
            while data := stream.read(PIECE_BYTES):
                if len(data) % dtype.itemsize:
                    raise InputError(
                        f"it ends inside a {dtype} token. It is cut short, or needs --token-dtype."
                    )
                count += len(data) // dtype.itemsize
                tokens = np.concatenate([rest, np.frombuffer(data, dtype)])
                if ends := self._ends(tokens):
                    yield number, tokens[: ends[-1]], ends
                    number += len(ends)
                rest = tokens[ends[-1] :] if ends else tokens
                if rest.nbytes > self.options.max_record_size:
                    raise InputError(f"no --eos-token follows, or {too_large(self.options.max_record_size)}")
            if expected not in (None, count):
                raise InputError(f"it holds {count:,} tokens, and its header says {expected:,}.")
            if len(rest):
                yield number, rest, [len(rest)]

    def read(self, file: SourceFile, piece: _Piece) -> Records:
        first, tokens, ends = piece
        for number, (start, end) in enumerate(zip([0, *ends], ends), first):
            yield number, {"tokens": tokens[start:end]}

    def _ends(self, tokens: np.ndarray) -> list[int]:
        if self._end is None:
            return list(range(_RUN_TOKENS, len(tokens) + 1, _RUN_TOKENS))
        return list(map(int, np.flatnonzero(tokens == self._end) + 1))

    def _read_header(self, stream: io.BufferedReader) -> tuple[np.dtype[Any], int | None]:
        """Return the dtype, and the number of tokens if the file tells it."""
        head = stream.peek(4096)[:4096]
        if head.startswith(b"\x93NUMPY"):
            header = ArrayHeader.read(stream)
            if len(header.shape) != 1 or header.dtype.kind not in "iu":
                raise InputError(f"it holds {header.dtype} of shape {header.shape}. Give --format npy.")
            return header.dtype, header.shape[0]
        if (magic := int.from_bytes(head[:4], "little")) in _LLMC_DTYPES:
            _, _, count = _LLMC_HEADER.unpack(stream.read(_LLMC_HEADER.size).ljust(_LLMC_HEADER.size))
            return np.dtype(_LLMC_DTYPES[magic]), count
        if self.options.token_dtype:
            return np.dtype(self.options.token_dtype), None
        dtype = _widest_dtype(head)
        self.context.note(
            f"Token files with no header are read as {dtype}. If that is wrong, give --token-dtype."
        )
        return dtype, None


def _widest_dtype(head: bytes) -> np.dtype[Any]:
    """Guess the dtype. Read as wider integers than they are, ids come out far too large."""
    for size, dtype in ((8, "<i8"), (4, "<u4")):
        if 0 < np.frombuffer(head, f"<u{size}", len(head) // size).max(initial=0) < _LARGEST_VOCABULARY:
            return np.dtype(dtype)
    return np.dtype("<u2")
