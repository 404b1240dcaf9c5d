"""Which tokens of which documents each sequence holds. A plan needs only the documents' lengths."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np
from numpy.typing import NDArray

from streamfmt.cache import make_once
from streamfmt.datasets.columnar import columns
from streamfmt.datasets.packing.fitting import fit, group_starts
from streamfmt.datasets.view import View
from streamfmt.errors import OptionError
from streamfmt.format.rows import Key
from streamfmt.lazy import cached_property
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading import StoredTable, ranges

OVERFLOW_RULES = ("split", "truncate", "drop", "raise")

# A smaller plan is copied out of the cache, so that it pins no file and holds no descriptor.
_SMALLEST_MAP = 16 << 20

Arrays = list[NDArray[Any]]


class DocumentSpans(NamedTuple):
    """The tokens of some sequences, in order."""

    #: [sequences]: how many spans each has.
    counts: Ints
    # One entry a span, which is never empty: an index in the packed view, and that document's tokens.
    documents: Ints
    starts: Ints
    stops: Ints


class PackPlan(Protocol):
    """Sequences of a view's documents."""

    #: How the sequences lie in the view's blocks.
    layout: Layout

    def spans(self, sequences: Ints) -> DocumentSpans:
        """Return the tokens of these sequences, with a span for each document."""


class JoinedPlan:
    """Any view's documents, joined and cut. It keeps where each document starts."""

    def __init__(self, view: View, key: Key, seq_len: int, drop_last: bool) -> None:
        self._kept, self._seq_len = _KeptArrays(view, key, _token_starts), seq_len
        [starts], layout = self._kept.arrays, view.selection.layout
        count = _sequence_count(int(starts[-1]), seq_len, drop_last)
        if layout.arrangement is None:
            self.layout = _layout_of(starts[layout.starts], seq_len, count)
        else:
            heads = starts.searchsorted(np.arange(count) * seq_len, "right") - 1
            self.layout = view.selection.pick(heads).layout

    def spans(self, sequences: Ints) -> DocumentSpans:
        return _cut(self._kept.arrays[0], sequences * self._seq_len, (sequences + 1) * self._seq_len)


class IndexPlan:
    """The sequences of a `JoinedPlan`, where a view has one run of each stored block.

    The index counts each block's tokens, so only a block at the end of a slice has its header read.
    """

    def __init__(
        self, view: View, table: StoredTable, firsts: Ints, key: Key, seq_len: int, drop_last: bool
    ) -> None:
        """The view reads `table`, and its run of each block begins at the row `firsts`."""
        self._view, self._key, self._seq_len = view, key, seq_len
        sizes = view.selection.layout.sizes
        tokens = np.where(sizes > 0, table.contents.elements.get(key, 0), 0).astype(np.int64)
        for block in np.flatnonzero((tokens > 0) & (sizes < table.block_rows)).tolist():
            tokens[block] = table.lengths(key, np.array([block]))[firsts[block] :][: sizes[block]].sum()
        starts = _running_total(tokens)
        self.layout = _layout_of(starts, seq_len, _sequence_count(int(starts[-1]), seq_len, drop_last))
        self._blocks = np.flatnonzero(tokens)
        self._starts = np.append(starts[self._blocks], starts[-1])  # [blocks with tokens + 1]

    def runs(self, sequences: Ints) -> DocumentSpans:
        """Return a span for each block of a sequence. It counts on from the first document of that block."""
        runs = _cut(self._starts, sequences * self._seq_len, (sequences + 1) * self._seq_len)
        return runs._replace(documents=self._view.selection.layout.starts[self._blocks[runs.documents]])

    def spans(self, sequences: Ints) -> DocumentSpans:
        runs, layout = self.runs(sequences), self._view.selection.layout
        blocks = np.unique(layout.blocks_of(runs.documents))
        documents = ranges(layout.starts[blocks], layout.sizes[blocks].astype(np.int64))
        starts = _running_total(columns.lengths(self._view.picked(documents), self._key))
        origins = starts[documents.searchsorted(runs.documents)]
        spans = _cut(starts, origins + runs.starts, origins + runs.stops)
        return spans._replace(counts=sums(spans.counts, runs.counts), documents=documents[spans.documents])


class WholePlan:
    """Any view's documents, fitted into sequences. Those of a group of blocks lie in its first block."""

    def __init__(self, view: View, key: Key, seq_len: int, overflow: str) -> None:
        self._kept, self._seq_len = _KeptArrays(view, key, _pieces, seq_len, overflow), seq_len
        self.layout = Layout(self._kept.arrays[0].copy())

    def spans(self, sequences: Ints) -> DocumentSpans:
        _, firsts, documents, numbers, lengths = self._kept.arrays
        counts = (firsts[sequences + 1] - firsts[sequences]).astype(np.int64)
        pieces = ranges(firsts[sequences].astype(np.int64), counts)
        starts = numbers[pieces].astype(np.int64) * self._seq_len
        return DocumentSpans(counts, documents[pieces].astype(np.int64), starts, starts + lengths[pieces])


def sums(numbers: NDArray[Any], counts: Ints) -> Ints:
    """Return the sums of the first `counts[0]` numbers, of the next `counts[1]`, and so on."""
    return np.diff(_running_total(numbers)[_running_total(counts)])


class _KeptArrays:
    """Arrays that a machine makes once from a column's lengths. Large ones stay in the cache, as a map."""

    def __init__(self, view: View, key: Key, make: Callable[..., Arrays], *options: int | str) -> None:
        self._cache = view.table.derived_cache
        self._name = f"{make.__name__}{options} of {view.table.column_id(key)} in {view.fingerprint}"
        self._make = functools.partial(make, view, key, *options)

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the same file.
        left_out = ("arrays",) if isinstance(self._content, bytes) else ("arrays", "_content")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @cached_property
    def arrays(self) -> Arrays:
        """What `make` returns, read-only."""
        arrays, end = [], 0
        header_size = int.from_bytes(self._content[-8:], "little")
        for dtype, count in msgpack.unpackb(self._content[-8 - header_size : -8]):
            arrays.append(np.frombuffer(self._content, dtype, count, end))
            end += arrays[-1].nbytes
        return arrays

    @cached_property
    def _content(self) -> Any:
        content = make_once(self._cache, self._name, self._serialised)
        return content[:] if len(content) < _SMALLEST_MAP else content

    def _serialised(self) -> bytes:
        arrays = self._make()
        header = msgpack.packb([[array.dtype.str, len(array)] for array in arrays])
        return b"".join([*(array.data for array in arrays), header, len(header).to_bytes(8, "little")])


def _token_starts(view: View, key: Key) -> Arrays:
    return [_running_total(columns.lengths(view, key))]


def _pieces(view: View, key: Key, seq_len: int, overflow: str) -> Arrays:
    """Return each block's sequences, each sequence's first piece, and the last three fields of `Fitted`."""
    layout, lengths = view.selection.layout, _kept_lengths(view, key, seq_len, overflow)
    if layout.arrangement is not None:
        lengths = lengths[layout.arrangement]
    tokens = [int(lengths[start:stop].sum()) for start, stop in itertools.pairwise(layout.starts)]
    most_pieces, longest = len(view) + sum(tokens) // seq_len, int(lengths.max(initial=0))
    dtypes = list(map(np.min_scalar_type, (most_pieces, len(view), longest // seq_len, seq_len)))
    # These grow in place, where the memory of many small arrays would not be given back.
    fields = [bytearray(dtypes[0].itemsize), bytearray(), bytearray(), bytearray()]
    block_rows, pieces = np.zeros(len(tokens), np.int64), 0
    for block, stop in itertools.pairwise([*group_starts(tokens, seq_len), len(tokens)]):
        start = layout.starts[block]
        counts, places, *others = fit(lengths[start : layout.starts[stop]].astype(np.int64), seq_len)
        parts = (pieces + counts.cumsum(), layout.indices_at(start + places), *others)
        for field, part, dtype in zip(fields, parts, dtypes):
            field.extend(part.astype(dtype).data)
        block_rows[block], pieces = len(counts), pieces + len(places)
    return [block_rows, *map(np.frombuffer, fields, dtypes)]


def _kept_lengths(view: View, key: Key, seq_len: int, overflow: str) -> NDArray[Any]:
    """Return how many tokens of each document are packed."""
    lengths = columns.lengths(view, key)
    if overflow == "split" or int(lengths.max(initial=0)) <= seq_len:
        return lengths
    long = lengths > seq_len
    if overflow == "raise":
        first = int(long.argmax())
        raise OptionError(
            f"{view.name_of(first)} has {lengths[first]:,} tokens, more than seq_len={seq_len}. In all, "
            f"{np.count_nonzero(long):,} of {len(view):,} documents are too long, and the longest has "
            f'{lengths.max():,}. Raise seq_len, or give overflow="split", "truncate" or "drop".'
        )
    lengths[long] = seq_len if overflow == "truncate" else 0
    return lengths


def _running_total(numbers: NDArray[Any]) -> Ints:
    """Return [numbers + 1]: the sum of the numbers before each place."""
    totals = np.zeros(len(numbers) + 1, np.int64)
    totals[1:] = numbers
    return totals.cumsum(out=totals)


def _sequence_count(tokens: int, seq_len: int, drop_last: bool) -> int:
    return tokens // seq_len if drop_last else -(-tokens // seq_len)


def _layout_of(block_starts: Ints, seq_len: int, count: int) -> Layout:
    """Return how many sequences start in each block, given the tokens before each."""
    return Layout(np.diff(np.minimum(-(-block_starts // seq_len), count)))


def _cut(starts: Ints, low: Ints, high: Ints) -> DocumentSpans:
    """Return the spans that make up runs of tokens, given where each document starts among all tokens."""
    first = starts.searchsorted(low, "right") - 1
    counts = starts.searchsorted(np.minimum(high, starts[-1])) - first
    documents = ranges(first, counts)
    origins = starts[documents]
    begins = np.maximum(low.repeat(counts) - origins, 0)
    ends = np.minimum(high.repeat(counts), starts[documents + 1]) - origins
    filled = ends > begins
    if filled.all():
        return DocumentSpans(counts, documents, begins, ends)
    return DocumentSpans(sums(filled, counts), documents[filled], begins[filled], ends[filled])
