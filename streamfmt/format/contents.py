"""The description of a run of blocks. Descriptions join, which is all that append and merge need."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import UnsupportedValueError
from streamfmt.format.columns import ColumnStats, join_columns
from streamfmt.format.limits import MAX_COLUMNS
from streamfmt.format.rows import Key
from streamfmt.lazy import cached_property

CHUNK = np.dtype([("name", "V16"), ("blocks", "<u4")])
BLOCK = np.dtype(
    [
        ("rows", "<u4"),
        ("size", "<u4"),
        ("header_size", "<u4"),
        ("checksum", "<u4"),
        ("header_checksum", "<u8"),
    ]
)

CHUNK_FOLDER = "chunks"

# To find a block in a chunk with very many, a running total of sizes is kept for every so many blocks.
_STRIDE = 1024

# A fingerprint is a polynomial in the blocks' hashes, so that two can be joined without reading a block.
MODULUS = (1 << 127) - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


@dataclass(frozen=True, eq=False)
class Contents:
    """Everything that an index says about its samples."""

    chunks: NDArray[Any] = field(default_factory=lambda: np.zeros(0, CHUNK))
    blocks: NDArray[Any] = field(default_factory=lambda: np.zeros(0, BLOCK))
    columns: Mapping[Key, ColumnStats] = field(default_factory=dict)
    #: For each column that has runs of numbers: [blocks], the elements of those runs.
    elements: Mapping[Key, NDArray[np.uint32]] = field(default_factory=dict)
    #: How many samples are a "dict", a "tuple" or another "value".
    forms: Mapping[str, int] = field(default_factory=dict)
    #: The size of each dictionary, by name.
    dictionaries: Mapping[str, int] = field(default_factory=dict)
    fingerprint: int = 0

    @property
    def samples(self) -> int:
        """The number of samples."""
        return sum(self.forms.values())

    @cached_property
    def raw_bytes(self) -> int:
        """The values' bytes before compression."""
        return sum(column.raw_bytes for column in self.columns.values())

    @cached_property
    def stored_bytes(self) -> int:
        """The chunks' bytes."""
        return int(self.blocks["size"].sum(dtype=np.int64))

    @cached_property
    def chunk_starts(self) -> NDArray[np.int64]:
        """[chunks + 1]: the number of each chunk's first block."""
        return np.concatenate([[0], np.cumsum(self.chunks["blocks"], dtype=np.int64)])

    def chunk_name(self, chunk: int) -> str:
        """Return the hash that names a chunk."""
        return str(self.chunks["name"][chunk].tobytes().hex())

    def chunk_of(self, block: int) -> int:
        """Return the number of a block's chunk."""
        return bisect.bisect(self.chunk_starts.data, block) - 1

    def place_of(self, block: int) -> tuple[int, int]:
        """Return the number of a block's chunk, and the block's first byte in it."""
        chunk = self.chunk_of(block)
        first = self.chunk_starts.item(chunk)
        if block - first > _STRIDE:  # a chunk of a computed column may have 100,000 tiny blocks
            return chunk, self._bytes_before(block) - self._bytes_before(first)
        return chunk, int(np.add.reduce(self.blocks["size"][first:block], dtype=np.int64))

    def _bytes_before(self, block: int) -> int:
        stride, rest = divmod(block, _STRIDE)
        return int(
            self._stride_starts[stride] + self.blocks["size"][block - rest : block].sum(dtype=np.int64)
        )

    @cached_property
    def _stride_starts(self) -> NDArray[np.int64]:
        sizes = self.blocks["size"][: len(self.blocks) // _STRIDE * _STRIDE].reshape(-1, _STRIDE)
        return np.concatenate([[0], sizes.sum(axis=1, dtype=np.int64).cumsum()])

    def files(self) -> list[str]:
        """Return the chunks and dictionaries, as paths within the dataset, each once."""
        chunks = dict.fromkeys(chunk_path(self.chunk_name(chunk)) for chunk in range(len(self.chunks)))
        return [*chunks, *map(dictionary_path, self.dictionaries)]

    def in_chunk(self, name: str) -> Contents:
        """Return these blocks as the one chunk of that name."""
        return replace(self, chunks=np.array([(bytes.fromhex(name), len(self.blocks))], CHUNK))


def join(parts: Sequence[Contents]) -> Contents:
    """Return the description of the parts' samples, one part after another."""
    parts = [Contents(), *parts]
    columns = join_columns(part.columns for part in parts)
    if len(columns) > MAX_COLUMNS:
        raise UnsupportedValueError(
            f"The dataset would have {len(columns)} columns, past the limit of {MAX_COLUMNS}. "
            "Put keys that vary in a dict under one key."
        )
    fingerprint = 0
    forms: Counter[str] = Counter()
    for part in parts:
        fingerprint = (fingerprint * pow(_BASE, len(part.blocks), MODULUS) + part.fingerprint) % MODULUS
        forms.update(part.forms)
    elements = {
        key: np.concatenate([part.elements.get(key, np.zeros(len(part.blocks), "<u4")) for part in parts])
        for key, column in columns.items()
        if column.has_vectors
    }
    return Contents(
        np.concatenate([part.chunks for part in parts]),
        np.concatenate([part.blocks for part in parts]),
        columns,
        elements,
        dict(forms),
        {name: size for part in parts for name, size in part.dictionaries.items()},
        fingerprint,
    )


def chunk_path(name: str) -> str:
    """Return where a chunk lies within its dataset."""
    return f"{CHUNK_FOLDER}/{name}"


def dictionary_path(name: str) -> str:
    """Return where a dictionary lies within its dataset."""
    return f"dictionaries/{name}"
