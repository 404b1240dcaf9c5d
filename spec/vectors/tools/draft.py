"""Takes a dataset of one raw block apart, and stores it again, changed, with checksums that fit."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from streamfmt.format import frames, index
from streamfmt.format.blocks import parse_header
from streamfmt.format.contents import BLOCK


def edit_root(folder: Path, change: Callable[[dict[str, Any]], object]) -> None:
    """Change the fields of a dataset's only root, and seal it again."""
    root = json.loads((folder / index.NEWEST_PATH).read_bytes())
    del root["checksum"]
    change(root)
    for name in (index.NEWEST_PATH, index.version_path(1)):
        (folder / name).write_bytes(index.seal(json.dumps(root)[1:].encode() + b"\n"))


@dataclass
class DraftSegment:
    """The fields of a segment's entry, and its stored frames."""

    key: Any
    types: Any
    tags: Any
    lengths: Any
    coding: Any
    raw_sizes: Any
    stored: list[bytes]
    extra: list[Any] = field(default_factory=list)

    def cut(self, cuts: list[int], *, compress: bool) -> None:
        """Cut the raw stream anew, at these bytes."""
        stream = b"".join(self.stored)
        edges = itertools.pairwise([0, *cuts, len(stream)])
        self.stored = [stream[start:end] for start, end in edges if stream[start:end]]
        self.raw_sizes = _sizes(self.stored)
        if compress:
            self.coding, self.stored = "", list(map(bytes, frames.Compressor(3).compress(self.stored)))

    def entry(self) -> list[Any]:
        """Return the entry in the header."""
        sizes = None if self.coding is None else _sizes(self.stored)
        checksums = frames.checksums(self.stored).astype("<u4").tobytes()
        return [
            self.key,
            self.types,
            self.tags,
            self.lengths,
            self.coding,
            self.raw_sizes,
            sizes,
            checksums,
            *self.extra,
        ]


class Draft:
    """The parts of a dataset that was written with compression=None and has one block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        [self._table], [self._chunk] = folder.glob("tables/*"), folder.glob("chunks/*")
        block, [record] = self._chunk.read_bytes(), np.frombuffer(self._table.read_bytes(), BLOCK, 1)
        header = block[: record["header_size"]]
        parsed = parse_header(header, int(record["rows"]), len(block)).values()
        self.segments = [
            DraftSegment(*entry[:6], [block[start:][:size] for start, size, _, _ in own.frames.tolist()])
            for entry, own in zip(msgpack.unpackb(header[4:]), parsed)
        ]

    def save(self, header: bytes | None = None, **record: int) -> None:
        """Store the block, perhaps with another header, or other fields in its record."""
        header = header or bytes(4) + msgpack.packb([segment.entry() for segment in self.segments])
        block = header + b"".join(frame for segment in self.segments for frame in segment.stored)
        table = bytearray(self._table.read_bytes())
        sums = {"checksum": frames.checksums([block])[0], "header_checksum": frames.checksum(header)}
        for name, number in {"size": len(block), "header_size": len(header), **sums, **record}.items():
            np.frombuffer(table, BLOCK, 1)[name] = number
        table[BLOCK.itemsize : BLOCK.itemsize + 16] = bytes.fromhex(frames.content_name(block))
        for path, data in [(self._chunk, block), (self._table, bytes(table))]:
            path.unlink()
            path.with_name(frames.content_name(data)).write_bytes(data)

        def change(root: dict[str, Any]) -> None:
            root["table"] = frames.content_name(table)
            for column, segment in zip(root["columns"], self.segments):
                column["stored_bytes"] = sum(map(len, segment.stored))

        edit_root(self._folder, change)


def _sizes(parts: list[bytes]) -> bytes:
    return np.array(list(map(len, parts)), "<u4").tobytes()
