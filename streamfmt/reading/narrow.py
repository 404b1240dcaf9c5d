"""Decodes a block's narrow columns, whose values share their frames, and keeps them while it is open."""

from __future__ import annotations

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from streamfmt.cache import Use, make_once
from streamfmt.format import frames
from streamfmt.format.blocks import Segment
from streamfmt.format.frames import RAW
from streamfmt.reading import plan
from streamfmt.reading.blocks import FrameRun, MemoryBudget, NarrowContent, frames_of, join_runs
from streamfmt.reading.forecast import Forecast
from streamfmt.reading.source import BlockSource, OpenedBlock

#: A machine's only reader keeps this many decoded bytes in its memory, which is what a default shuffle can
#: have open. Several readers keep an eighth of it between them, and share the rest through the cache.
DECODED_BYTES = 576 << 20

# Decoding fewer bytes again for each fetch costs less than a file in the cache.
_SMALLEST_SHARED = 128 << 10

_private, _shared = MemoryBudget(), MemoryBudget()


def decode(
    source: BlockSource, opened: OpenedBlock, values: plan.Values, forecast: Forecast | None
) -> NarrowContent:
    """Return all the narrow columns that are read of a block. The block keeps them, if there is room."""
    block = opened.block
    varying = [segment for segment in block.segments.values() if plan.is_narrow(segment, values)]
    if not varying and not block.fixed_frames:
        return NarrowContent(b"", {})
    # The columns of fixed width come first, and then those whose width varies.
    run = join_runs([*block.fixed_frames.values(), *([frames_of(varying)] if varying else [])])
    sizes = [group.width * len(group.types) * block.rows for group in source.projection.fixed]
    sizes += [segment.raw_size for segment in varying]
    *starts, size = itertools.accumulate(sizes, initial=0)
    edges = _edges(varying, starts[len(block.fixed_frames) :], block.rows)
    layout = (dict(zip(block.fixed_frames, starts)), varying, edges)
    decompress = functools.partial(_decompress, source, opened, run)
    readers = 1 if forecast is None else forecast.readers
    if _private.take(block, size, DECODED_BYTES if readers == 1 else DECODED_BYTES / 8 / readers):
        block.decoded = NarrowContent(decompress(), *layout)
        return block.decoded
    if forecast is None or size < _SMALLEST_SHARED or not _shared.has_room(size, _room(source, forecast)):
        return NarrowContent(decompress(), *layout)
    chunk, start = source.contents.place_of(block.number)
    name = f"narrow {source.contents.chunk_name(chunk)} {start} {frames.content_name(run.table.tobytes())}"
    use = Use(forecast.job, forecast.now, opened.request.again, cheap=True)
    content = NarrowContent(make_once(source.cache, name, decompress, use), *layout)
    if not isinstance(content.data, bytes) and _shared.take(block, size, _room(source, forecast)):
        block.decoded = content
    return content


def _edges(segments: list[Segment], starts: list[int], rows: int) -> NDArray[np.uint32]:
    """Return `NarrowContent.edges` for segments with these starts."""
    edges = np.empty((len(segments), rows + 1), np.uint32)
    for row, segment, start in zip(edges, segments, starts):
        row[0], row[1:] = start, segment.lengths
    return np.add.accumulate(edges, axis=1, out=edges) if segments else edges


def _room(source: BlockSource, forecast: Forecast) -> float:
    """Return how much of the cache decoded columns may pin: a quarter of its spare room.

    A remote dataset that fits in the cache keeps its own room. One that does not fit is evicted anyway.
    """
    if not forecast.roomy:
        return 0
    limit = source.cache.limit
    stored = 0 if source.is_local else source.contents.stored_bytes
    return (limit - stored if stored <= limit else limit) / 4


def _decompress(source: BlockSource, opened: OpenedBlock, run: FrameRun) -> bytes:
    parts, sizes = opened.data.checked_frames(run.table), run.table[:, RAW].tolist()
    for coding in set(run.codings):
        if decoder := source.decoder(coding):
            places = [place for place, used in enumerate(run.codings) if used == coding]
            contents = decoder.decompress_all([parts[at] for at in places], [sizes[at] for at in places])
            for place, part in zip(places, contents):
                parts[place] = part
    return b"".join(parts)
