"""Megatron's pairs of .idx and .bin files, cut into runs of sequences."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from streamfmt.cache import Cache
from streamfmt.errors import CorruptDataError, InputError
from streamfmt.foreign.access import SourceAccess, damaged
from streamfmt.foreign.indexing import describe_files
from streamfmt.foreign.items import Field, ItemLayout, ItemShards
from streamfmt.foreign.shards import SHARD, digest
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats.megatron import Sequences

#: The blocks of the order follow from this, so it never changes.
RUN_BYTES = 2 << 20


class MegatronShards(ItemShards):
    """A shard is a run of sequences, and its place is its first one."""

    format, noun = "megatron", "run of sequences"
    has_offsets = True

    def __init__(self, access: SourceAccess, files: Sequence[SourceFile], cache: Cache) -> None:
        super().__init__(access, files)
        pairs = describe_files(cache, files, functools.partial(_describe, access), "Megatron indexes")
        self._sequences = [
            Sequences(file.attached[0][1], file, *pair["header"]) for file, pair in zip(files, pairs)
        ]
        self.records = np.array(
            [(number, *run, run[-1]) for number, pair in enumerate(pairs) for run in pair["runs"]], SHARD
        )
        self.fingerprint = digest([self.format, *pairs, *(file.size for file in files)])
        self.describe([own.dtype for own in self._sequences], None)
        lengths = {length for pair in pairs for length in pair["lengths"]}
        if len(lengths) == len(self.descriptions) == 1 and 0 not in lengths:
            facts = self.columns["tokens"]
            self.columns = {"tokens": facts._replace(stacked=facts.types[0]._replace(shape=(*lengths,)))}
        for own in self._sequences:
            if 0 < own.documents < own.count:
                note = f"its {own.documents:,} documents are stored as {own.count:,} sequences"
                self.notes.append(("tokens", f"{own.data}: {note}, and each sequence is a sample."))
                break

    @staticmethod
    def layout(description: str) -> ItemLayout:
        kind = ValueType("array", np.dtype(description).str, (None,))
        decode = functools.partial(np.frombuffer, dtype=description)
        return ItemLayout(None, {"tokens": Field(range(1), decode, kind)})

    def offsets(self, number: int) -> Ints:
        sequences, rows = self._run(number)
        try:
            return sequences.offsets(self.access, rows)
        finally:
            self.access.check_unchanged(sequences.index)

    def lengths(self, number: int, key: Key) -> Ints:
        sequences, rows = self._run(number)
        try:
            return sequences.lengths(self.access, rows)
        finally:
            self.access.check_unchanged(sequences.index)

    def _run(self, number: int) -> tuple[Sequences, range]:
        file, first, rows, _, _ = self.records.item(number)
        return self._sequences[file], range(first, first + rows)


def _describe(access: SourceAccess, file: SourceFile) -> dict[str, Any]:
    """Return a pair's header, its runs, a hash of its lengths, and the least and the greatest of them."""
    if not file.attached:
        raise InputError(f"{file} is no .bin file with Megatron's .idx beside it. Give such a pair.")
    index, runs, hasher, extremes = file.attached[0][1], [], xxhash.xxh3_128(), []
    try:
        sequences = Sequences.open(access, index, file)
    except InputError as error:
        raise CorruptDataError(f"{error} Restore the file.") from error
    for rows, lengths in sequences.runs(access, RUN_BYTES):
        runs.append([rows.start, len(rows), int(lengths.sum()) * np.dtype(sequences.dtype).itemsize])
        extremes += [int(lengths.min()), int(lengths.max())]
        hasher.update(lengths.astype("<i4").tobytes())
    if min(extremes, default=0) < 0:
        raise damaged(index, "it gives a sequence a negative length")
    if (size := sum(run[-1] for run in runs)) != file.size:
        raise damaged(file, f"it has {file.size:,} bytes, and {index} says {size:,}")
    return {
        "header": [sequences.dtype, sequences.count, sequences.documents],
        "runs": runs,
        "hash": hasher.hexdigest(),
        "lengths": [min(extremes), max(extremes)] if extremes else [],
    }
