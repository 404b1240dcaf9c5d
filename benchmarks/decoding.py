"""The least that any reader of a streamfmt dataset must do: slice its frames and decode them."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from streamfmt.format import blocks, frames, index
from streamfmt.format.contents import chunk_path, dictionary_path
from streamfmt.format.rows import Key

Span = tuple[memoryview, int, int]  # a frame: its chunk, and its first and last byte there


def _segments(folder: Path) -> Iterator[tuple[blocks.Segment, memoryview, int]]:
    """Yield each segment, its chunk, and its first byte in that."""
    root = index.parse_root((folder / index.NEWEST_PATH).read_bytes())
    contents = index.parse_table(root, (folder / root.table_path).read_bytes())
    names = map(contents.chunk_name, range(len(contents.chunks)))
    chunks = [memoryview((folder / chunk_path(name)).read_bytes()) for name in names]
    for number, block in enumerate(contents.blocks):
        chunk, start = contents.place_of(number)
        header = chunks[chunk][start : start + int(block["header_size"])]
        for segment in blocks.parse_header(header, int(block["rows"]), int(block["size"])).values():
            yield segment, chunks[chunk], start + segment.start


def _decoder(folder: Path, coding: blocks.Coding) -> frames.Decoder | None:
    if coding is None:
        return None
    return frames.Decoder((folder / dictionary_path(coding)).read_bytes() if coding else None)


def prepare(folder: Path, batch_size: int) -> Callable[[], None]:
    """Load a dataset, and return a function that decodes each frame once, in shuffled order."""
    streams: defaultdict[tuple[Key, blocks.Coding], list[tuple[Span, int]]] = defaultdict(list)
    for segment, chunk, offset in _segments(folder):
        table = segment.frames[:, [frames.START, frames.STORED, frames.RAW]].tolist()
        streams[segment.key, segment.coding] += [
            ((chunk, offset + start, offset + start + stored), raw) for start, stored, raw in table if raw
        ]

    batches = []
    for (_, coding), stream in streams.items():
        decoder = _decoder(folder, coding)
        random.Random(0).shuffle(stream)
        for first in range(0, len(stream), batch_size):
            some = stream[first : first + batch_size]
            # The numbers are made anew, so that they lie in memory in the order of their use.
            spans = [(chunk, start + 0, stop + 0) for (chunk, start, stop), _ in some]
            batches.append((decoder, spans, np.array([raw for _, raw in some])))

    def decode() -> None:
        for decoder, spans, sizes in batches:
            stored = [chunk[start:stop] for chunk, start, stop in spans]
            if decoder is None:
                b"".join(stored)
            else:
                decoder.decompress(stored, sizes)

    return decode
