"""What a table asks of another format: its shards, its columns, and a way to decode them."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from streamfmt.foreign.access import SourceAccess
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.sources.files import SourceFile

#: A shard is a row group, an MDS shard, a chunk of litdata's or a run of Megatron's sequences. It has its
#: file's number, its place in that file, its rows, and its bytes as stored and, about, as decoded.
SHARD = np.dtype([(name, "<i8") for name in ("file", "place", "rows", "stored", "raw")])

#: A decoder yields about this many bytes at a time, or so many rows.
BATCH_BYTES, BATCH_ROWS = 4 << 20, 1 << 14


class ColumnFacts(NamedTuple):
    """What a format's index says of a column."""

    #: The types that its values may have, or none if only the values can tell.
    types: Sequence[ValueType] = ()
    #: The one type and full shape of all its values, if they are numbers or arrays.
    stacked: ValueType | None = None
    #: Whether they may have one type and shape, for all that the index shows. Some of them then decide.
    may_stack: bool = False
    #: Its part of the stored bytes, and of the decoded ones.
    stored_share: float = 1
    raw_share: float = 1


class Shards(abc.ABC):
    """One dataset of another format, as its index describes it. It can be pickled, and shared by threads."""

    #: The format's name as `format=` takes it, and what it calls a shard.
    format: ClassVar[str]
    noun: ClassVar[str]
    #: Whether a column can be downloaded apart from the others.
    by_column: ClassVar[bool] = False

    #: [shards] of SHARD, in order.
    records: np.ndarray
    columns: Mapping[Key, ColumnFacts]
    #: Follows from the index and the files' sizes, and not from where they lie.
    fingerprint: str
    form: str = "dict"
    #: Whether single rows can be read by byte range, with `offsets` and `decode_rows`.
    has_offsets: bool = False
    #: What is checked of the stored bytes, in words.
    checksums: str = "none"
    #: Whatever a shard's values depend on, beside its own file.
    decoding_rules: object = None

    def __init__(self, access: SourceAccess, files: Sequence[SourceFile]) -> None:
        self.access, self.files = access, list(files)
        #: What a user should know, each after the column that it is about.
        self.notes: list[tuple[Key, str]] = []

    def file_of(self, number: int) -> SourceFile:
        """Return the file that holds a shard."""
        file: SourceFile = self.files[self.records["file"][number]]
        return file

    def metadata(self, keys: Sequence[Key]) -> dict[str, Any]:
        """Return what `convert` would record of these columns, such as the names of classes."""
        return {}

    def note_difference(self, key: Key, one: SourceFile, other: SourceFile) -> None:
        """Note that a column is not alike in two files."""
        self.notes.append(
            (
                key,
                f"The column {key!r} is not the same in {other} as in {one}: it is missing in one, or has "
                "another type. Each sample is as its own file has it, and a batch holds that column as a "
                "list. To leave it out, give columns=.",
            )
        )

    @abc.abstractmethod
    def decode(self, number: int, keys: Sequence[Key]) -> Iterator[RawBlock]:
        """Yield these columns of all of a shard's rows, in order. Damage raises InputError."""

    def offsets(self, number: int) -> Ints | None:
        """Return [rows + 1]: where each row starts in the shard's file, or None if it does not tell."""
        return None

    def decode_rows(self, numbers: Ints, rows: Sequence[bytes], keys: Sequence[Key]) -> RawBlock:
        """Return these columns of rows that were read by their offsets, from the shards `numbers`."""
        raise NotImplementedError

    def lengths(self, number: int, key: Key) -> Ints | None:
        """Return the length of each of a shard's values, if the format stores that apart from them."""
        return None


def digest(parts: Iterable[object]) -> str:
    """Return a hash of some numbers, strings and bytes, or of tuples and lists of them."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(ascii(part).encode() + b"\n")
    return hasher.hexdigest()


def identity(files: Iterable[SourceFile]) -> str:
    """Return a hash that changes when one of the files does, or when they lie elsewhere."""
    every = (own for file in files for own in (file, *(other for _, other in file.attached)))
    return digest((file.path, file.size, file.stamp) for file in every)


def any_length(kind: ValueType) -> ValueType:
    """Return a type as it is stored: an array's first dimension follows from its bytes."""
    return kind._replace(shape=(None, *kind.shape[1:])) if kind.shape else kind
