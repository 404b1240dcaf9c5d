"""The second step of a read: gets the wanted frames of each block, and checks them."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Segment
from streamfmt.format.frames import RAW, START, STORED
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING
from streamfmt.order.permutation import Ints
from streamfmt.reading import narrow, plan
from streamfmt.reading.blocks import FixedColumns, FrameTable, block_is_intact
from streamfmt.reading.buffers import Buffer, Bytes
from streamfmt.reading.forecast import Forecast
from streamfmt.reading.gather import ColumnPiece, FetchedRows
from streamfmt.reading.plan import BlockRequest, Values
from streamfmt.reading.source import BlockSource, OpenedBlock
from streamfmt.storage.executors import raise_if_cancelled

# The cache may have a damaged copy of a block, and another of a range in it.
_TRIES = 3

# Checking a frame by itself costs as much as this many more bytes.
_FRAME_COST_BYTES = 2048

_NO_BYTES = Buffer.of(b"")


def fetch(
    source: BlockSource, requests: list[BlockRequest], count: int, forecast: Forecast | None
) -> FetchedRows:
    """Return the `count` items that some requests want, still compressed.

    A block whose copy in the cache is damaged is fetched again.
    """
    results = []
    for tries_left in reversed(range(_TRIES)):
        damaged = []
        with contextlib.closing(source.open(requests, forecast)) as blocks:
            for opened in blocks:
                raise_if_cancelled()
                try:
                    results.append(_BlockFetch(source, opened, forecast).run())
                except CorruptDataError as error:
                    if not source.discard(opened, forecast) or not tries_left:
                        raise source.damaged(opened.block.number, error) from error
                    damaged.append(opened.request)
                del opened
        if not damaged:
            break
        requests = damaged
    return FetchedRows(source, count, *zip(*results))


class _BlockFetch:
    """Takes what one request wants out of its block.

    Damage raises CorruptDataError, to which the caller adds the block's name.
    """

    def __init__(self, source: BlockSource, opened: OpenedBlock, forecast: Forecast | None) -> None:
        self._source, self._forecast = source, forecast
        request, self._block, self._data = opened
        self._values = plan.values_of(source.contents, self._block, request, source.projection.keys)
        self._narrow = self._block.decoded or narrow.decode(source, opened, self._values, forecast)

    def run(self) -> tuple[int, Values, list[Bytes], list[ColumnPiece]]:
        """Return the block's number, the wanted values, the fixed columns' arrays, and the other columns."""
        projection, block, values = self._source.projection, self._block, self._values
        fixed = [self._fixed(group, values.rows) for group in projection.fixed]
        small = self._narrow_pieces(values.rows) if self._narrow.segments and values.first is None else {}
        pieces = [
            small.get(key) or self._piece(block.segments.get(key), values) for key in projection.variable
        ]
        return block.number, values, fixed, pieces

    def _fixed(self, group: FixedColumns, rows: Ints) -> Bytes:
        """Return the bytes of a group's values in some rows, as an array of [columns, rows, width]."""
        shape, start = (len(group.types), self._block.rows, group.width), self._narrow.starts[group.width]
        return np.ndarray(shape, np.uint8, self._narrow.data, start).take(rows, 1)

    def _narrow_pieces(self, rows: Ints) -> dict[Key, ColumnPiece]:
        """Return where some rows lie in each narrow column of varying width. One table serves them all."""
        content, _, segments, edges = self._narrow
        starts = edges.take(rows, 1)
        lengths = edges.take(rows + 1, 1) - starts
        if self._narrow is not self._block.decoded:
            content = b"".join(frames.slices(itertools.repeat(content), starts.ravel(), lengths.ravel()))
            starts = lengths.cumsum().reshape(lengths.shape) - lengths
        buffer = Buffer.of(content)
        return {
            segment.key: ColumnPiece(segment.types, _tags(segment, rows), buffer, 0, table)
            for segment, table in zip(segments, _as_frames(starts, lengths))
        }

    def _piece(self, segment: Segment | None, values: Values) -> ColumnPiece:
        """Return where the wanted values of one column lie, and how they are to be decompressed."""
        if segment is None:
            return ColumnPiece([MISSING], None, _NO_BYTES, 0, np.zeros((len(values.rows), 4), np.uint32))
        types, tags, decoder = (
            segment.types,
            _tags(segment, values.rows),
            self._source.decoder(segment.coding),
        )
        if segment.frame_per_value and values.first is None:
            table = segment.frames.take(values.rows, 0)
            if self._is_checked_later(segment, table):
                return ColumnPiece(types, tags, *self._data.first, table, decoder, unchecked=True)
            return ColumnPiece(types, tags, *self._checked(table), decoder)
        starts, lengths = plan.value_bytes(segment, values)
        if decoder is None and self._data.verified and self._may_stay_in_block(lengths):
            return ColumnPiece(types, tags, *self._data.first, _as_frames(starts + segment.start, lengths))
        numbers, within = plan.covering_frames(segment, starts, lengths)
        table = segment.frames.take(numbers, 0)
        if self._data.in_file:
            return ColumnPiece(
                types, tags, *self._data.first, table, decoder, (within, lengths), unchecked=True
            )
        buffer, origin, table = self._checked(table)
        if decoder is not None:
            return ColumnPiece(types, tags, buffer, origin, table, decoder, byte_runs=(within, lengths))
        starts = starts + segment.start if buffer is self._data.first[0] else within
        return ColumnPiece(types, tags, buffer, origin, _as_frames(starts, lengths))

    def _is_checked_later(self, segment: Segment, table: FrameTable) -> bool:
        """Tell whether frames are checked as they are gathered, which spares large ones a second read.

        That is for local data alone, since a damaged copy in the cache must be fetched again.
        """
        if self._data.in_file:
            return True
        large = segment.size >= _FRAME_COST_BYTES / 2 * len(segment.raw_sizes)
        return self._source.is_local and large and self._may_stay_in_block(table[:, STORED])

    def _checked(self, table: FrameTable) -> tuple[Buffer, int, FrameTable]:
        """Check some frames. Return a buffer that has them, its place in the block, and their table."""
        data = self._data
        if data.whole and not data.verified:
            # Once an eighth of a block is wanted, one check of all of it costs less than one for each frame.
            data.bytes_until_block_check -= int(table[:, STORED].sum()) + _FRAME_COST_BYTES * len(table)
            if data.bytes_until_block_check <= 0:
                # If that fails, the frames are still checked, since the damage may lie in other columns.
                data.verified = block_is_intact(
                    self._source.contents, self._block.number, data.view(0, self._block.size)
                )
                data.bytes_until_block_check = float("inf")
        if self._may_stay_in_block(table[:, STORED]):
            if not data.verified:
                data.checked_frames(table)
            return *data.first, table
        copied = b"".join(data.checked_frames(table))
        table[:, START] = table[:, STORED].cumsum() - table[:, STORED]
        return Buffer.of(copied), 0, table

    def _may_stay_in_block(self, sizes: NDArray[Any]) -> bool:
        """Tell whether frames of these sizes may wait in their block, and need not be copied out of it."""
        block, forecast = self._block, self._forecast
        if not self._data.whole or self._data is not block.data:
            return False
        if forecast is None:
            return True
        # A block that its reader has finished with is not kept open for the sake of a few rows.
        return forecast.roomy and (block.until > forecast.end or 8 * int(sizes.sum()) >= block.size)


def _tags(segment: Segment, rows: Ints) -> NDArray[Any] | None:
    return segment.tags[rows] if len(segment.types) > 1 else None


def _as_frames(starts: NDArray[Any], lengths: NDArray[Any]) -> FrameTable:
    """Return runs of bytes as a table of frames that are not compressed, or rows of runs as such tables."""
    table = np.zeros((*starts.shape, 4), np.uint32)
    table[..., START], table[..., STORED], table[..., RAW] = starts, lengths, lengths
    return table
