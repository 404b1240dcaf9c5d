"""Decodes a block's narrow columns, whose values share their frames, and keeps them while it is open."""

from __future__ import annotations

import functools
import math
from typing import Any

from streamfmt.cache import Use, make_once
from streamfmt.format import frames
from streamfmt.format.blocks import Segment
from streamfmt.format.frames import RAW
from streamfmt.reading.blocks import FrameRun, MemoryBudget
from streamfmt.reading.forecast import Forecast
from streamfmt.reading.source import BlockSource, OpenedBlock

#: A machine's only reader keeps this many decoded bytes in its memory, which is what a default shuffle can
#: have open. Several readers keep an eighth of it between them, and share the rest through the cache.
DECODED_BYTES = 576 << 20

# Decoding fewer bytes again for each fetch costs less than a file in the cache.
_SMALLEST_SHARED = 128 << 10

_private, _shared = MemoryBudget(), MemoryBudget()


def decoded(
    source: BlockSource, opened: OpenedBlock, name: int | Segment, run: FrameRun, forecast: Forecast | None
) -> Any:
    """Return all that some frames hold. The block keeps it under `name`, if there is room."""
    block, size = opened.block, sum(run.table[:, RAW].tolist())
    decode = functools.partial(_decode, source, opened, run)
    readers = 1 if forecast is None else forecast.readers
    if _private.take(block, size, DECODED_BYTES if readers == 1 else DECODED_BYTES / 8 / readers):
        block.decoded[name] = decode()
        return block.decoded[name]
    if forecast is None or size < _SMALLEST_SHARED or not _shared.has_room(size, _room(source, forecast)):
        return decode()
    chunk, start = source.contents.place_of(block.number)
    label = f"narrow {source.contents.chunk_name(chunk)} {start} {frames.content_name(run.table.tobytes())}"
    # With no next use, it is evicted before any download that has one.
    content = make_once(source.cache, label, decode, Use(forecast.job, forecast.now, math.inf))
    if not isinstance(content, bytes) and _shared.take(block, size, _room(source, forecast)):
        block.decoded[name] = content
    return content


def _room(source: BlockSource, forecast: Forecast) -> float:
    """Return how much of the cache decoded columns may pin, without crowding out the blocks themselves."""
    limit, stored = source.cache.limit, 0 if source.is_local else source.contents.stored_bytes
    if not forecast.roomy:
        return 0
    return limit / 4 if stored > limit else min(limit / 2, limit - stored)


def _decode(source: BlockSource, opened: OpenedBlock, run: FrameRun) -> bytes:
    parts, sizes = opened.data.checked_frames(run.table), run.table[:, RAW].tolist()
    for coding in set(run.codings):
        if decoder := source.decoder(coding):
            places = [place for place, used in enumerate(run.codings) if used == coding]
            contents = decoder.decompress_all([parts[at] for at in places], [sizes[at] for at in places])
            for place, part in zip(places, contents):
                parts[place] = part
    return b"".join(parts)
