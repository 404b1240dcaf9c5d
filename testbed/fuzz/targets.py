"""What the fuzzer attacks: the index, a block and a value, each with its checksums made to fit.

A target takes any bytes. It returns whether they were read without an error, and raises only on a finding.
"""

from __future__ import annotations

import contextlib
import datetime as dt
import decimal
import json
import random
import re
import uuid
import zoneinfo
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fsspec
import msgpack
import numpy as np
import PIL.Image
import torch

import streamfmt as sf
from streamfmt.cache import Cache
from streamfmt.errors import SampleError, UnsupportedValueError
from streamfmt.format import frames, index, messages, values
from streamfmt.format.blocks import pack_header
from streamfmt.format.types import parse_type
from streamfmt.reading import Samples, StoredTable, verify
from streamfmt.storage.store import Store
from testbed.fuzz.foreign import FOREIGN_TARGETS
from testbed.fuzz.mutation import mutate_bytes, mutate_tree

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_LARGEST_BODY = 1 << 17

_COMPRESS = 0x80  # in an input's first byte


@dataclass
class Box:
    """A class with a codec that cannot fail."""

    inner: Any


def seed_values() -> list[Any]:
    """Return a value of each kind."""
    sf.register_codec("box", Box, lambda box: box.inner, Box)
    flat = [
        *(None, True, 7, -(2**70), 0.5, 1j, "é\udc80", b"ab", bytearray(b"c"), [1, 2], uuid.UUID(int=5)),
        *(np.ones((2, 3), ">f4"), np.zeros((2, 0)), np.array(["ab"]), np.array([3], "M8[25ms]"), np.int8(3)),
        *(torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), decimal.Decimal("1.5"), dt.timedelta(1)),
        *(
            dt.date(2020, 1, 2),
            dt.time(1, tzinfo=dt.UTC),
            dt.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC")),
        ),
        *(PIL.Image.new("RGB", (2, 1)), PIL.Image.new("P", (1, 2), (1, 2, 3)), Box([1.5])),
    ]
    return [*flat, flat, (1, ("a", [None])), {"a": {(1, 2): [2**65]}, 3: b""}]


def _write_seeds(folder: Path, **options: Any) -> list[Path]:
    """Write a small dataset for each way in which a segment can be stored."""
    rng = random.Random(0)
    phrases = [rng.randbytes(20).hex() for _ in range(6)]
    tokens = [np.arange(length, dtype="u2") % 7 for length in (700, 0, 90, 1500, 300)]
    raw = {"compression": None}
    datasets: list[tuple[list[Any], dict[str, Any]]] = [
        ([{"n": n % 3, "x": np.full(3, n, "f4"), "tokens": [n] * (n % 4)} for n in range(40)], {}),
        ([{"n": n, "x": torch.ones(2, 20), "s": "ab" * 40 * n} for n in range(4)], {}),
        ([{"n": n, "x": np.ones(130, "u1"), "s": None if n else "a"} for n in range(3)], raw),
        ([{"tokens": own} for own in tokens], {"block_bytes": 8192}),
        ([{"tokens": own[:200], "x": own[:150]} for own in tokens], {"block_bytes": 8192, **raw}),
        ([{"tokens": tokens[2]}, {"tokens": None}, {"tokens": [1] * 50, "late": 1.5}], {}),
        ([{"s": "".join(rng.choices(phrases, k=8))} for _ in range(400)], {}),
        ([(1, "a", None), (2, "b", None, 0.5)], raw),
        ([*seed_values(), {}], raw),
    ]
    for number, (samples, own) in enumerate(datasets):
        with sf.Writer(folder / str(number), metadata={"a": [1]}, **own, **options) as writer:
            for sample in samples:
                writer.write(sample)
    return [folder / str(number) for number in range(len(datasets))]


class _DatasetTarget:
    """Lays an input out as a dataset, and reads that in the way that its first byte picks."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self._folder = folder / "dataset"
        self._url = f"memory://fuzz-{uuid.uuid4().hex}"
        self._sources = _write_seeds(folder / "seeds", **options)
        for source in self._sources:
            for path in source.glob("[cd]*/*"):
                for remote in (False, True):
                    self._put(path.relative_to(source).as_posix(), path.read_bytes(), remote)

    def _put(self, name: str, data: bytes | None, remote: bool) -> None:
        """Write a file, or without data delete it."""
        if remote:
            memory, url = fsspec.filesystem("memory"), f"{self._url}/{name}"
            memory.rm_file(url) if data is None else memory.pipe(url, data)
        else:
            (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if data is None else path.write_bytes(data)

    def _read(self, files: dict[str, bytes], flags: int) -> bool:
        remote, way = _WAYS.get(flags % 32, (False, _read_rows))
        for name, data in files.items():
            self._put(name, data, remote)
        try:
            way(self._url if remote else str(self._folder))
        except sf.StreamfmtError as error:
            # A SampleError wraps any exception at all. Only Pillow has a right to one.
            if isinstance(error, SampleError) and not isinstance(error, PIL.UnidentifiedImageError):
                raise
            return False
        finally:
            for name in files:
                self._put(name, None, remote)
        return True


def _read_rows(url: str) -> None:
    """Decode rows as samples, and as the columns of a batch."""
    table = StoredTable(Store(url, None, 0), None, Cache(None, 0))
    schema, indices = table.schema, np.arange(min(table.root.samples, 48))[::-1]
    if len(indices):
        window = Samples(schema, table.fetch(indices).gather(0, len(indices)), open_images=False)
        for row in range(len(indices)):
            window.sample(row)
        for key, kind in schema.columns.items():
            if kind is not None:
                window.array(key, kind)


def _read_batches(url: str) -> None:
    dataset = sf.StreamingDataset(url, max_cache_size=0, retry_seconds=0)
    if len(dataset):
        sf.StreamingDataLoader(dataset, batch_size=16, shuffle=True).batch_at(0)


def _read_packed(url: str) -> None:
    dataset = sf.StreamingDataset(url, max_cache_size=0, retry_seconds=0)
    if "tokens" in dataset.columns:
        dataset = dataset[1:].pack(200, drop_last=False)
    dataset.__getitems__(range(len(dataset))[:16])


def _verify(url: str) -> None:
    verify(Store(url, None, 0))


#: By an input's first byte: whether the dataset is remote, and how it is read. The slow ways are rare.
_WAYS = {
    1: (True, _read_rows),
    2: (True, _read_packed),
    3: (False, _verify),
    **dict.fromkeys(range(4, 7), (False, _read_batches)),
    **dict.fromkeys(range(7, 12), (False, _read_packed)),
}


class IndexTarget(_DatasetTarget):
    """An input is a byte of flags, a root without its first line, a zero byte and a table."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, chunk_size=25)
        self.seeds = []
        for source in self._sources:
            root = (source / index.NEWEST_PATH).read_bytes().partition(b"\n")[2]
            self.seeds.append(b"\0" + root + b"\0" + next(source.glob("tables/*")).read_bytes())

    def __call__(self, data: bytes) -> bool:
        rest, _, table = data[1:].partition(b"\0")
        name = frames.content_name(table)
        root = index.seal(re.sub(rb'"table": "\w{32}"', f'"table": "{name}"'.encode(), rest))
        return self._read({index.NEWEST_PATH: root, f"tables/{name}": table}, _flags(data))

    def mutate(self, data: bytes, rng: random.Random) -> bytes:
        """Return an input that differs in a field of the root, or in the table."""
        rest, _, table = data[1:].partition(b"\0")
        if rng.random() < 0.3:
            table = mutate_bytes(table, rng)
        else:
            with contextlib.suppress(*_MALFORMED):
                rest = json.dumps(mutate_tree(json.loads(b"{" + rest), rng), default=repr).encode()[1:]
        return rng.randbytes(1) + rest + b"\0" + table


class BlockTarget(_DatasetTarget):
    """An input is a byte of flags, a byte that picks an index, and a header and a body behind a length."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._contents = [StoredTable(Store(source)).contents for source in self._sources]
        self.seeds = []
        for number, (source, contents) in enumerate(zip(self._sources, self._contents)):
            block, size = next(source.glob("chunks/*")).read_bytes(), int(contents.blocks["header_size"][0])
            header = block[4:size]
            if raw_size := int.from_bytes(block[:4], "little"):
                header = frames.PLAIN.decompress_one(header, raw_size)
            self.seeds.append(bytes([0, number]) + _join(header, block[size:]))

    def __call__(self, data: bytes) -> bool:
        contents = self._contents[sum(data[1:2]) % len(self._contents)]
        header, body = _split(data[2:])
        record = contents.blocks.copy()
        # What cannot be made to fit goes in as the stored header, with its own size and zstd frame.
        with contextlib.suppress(*_MALFORMED):
            entries = messages.unpack(header)
            body = _fit(entries, body, int(record["rows"][0]))
            header = pack_header(entries, frames.Compressor(1) if _flags(data) & _COMPRESS else None)
        block = header + body
        sums = frames.checksums([block])[0], frames.checksum(header)
        record[0] = (record["rows"][0], len(block), len(header), *sums)
        name = frames.content_name(block)
        root, table = index.pack_index(replace(contents, blocks=record).in_chunk(name), 1, {}, "", "")
        files = {
            index.NEWEST_PATH: root,
            f"tables/{frames.content_name(table)}": table,
            f"chunks/{name}": block,
        }
        return self._read(files, _flags(data))

    def mutate(self, data: bytes, rng: random.Random) -> bytes:
        """Return an input that differs in a field of the header, in the body, or in its index."""
        header, body = _split(data[2:])
        if (choice := rng.random()) < 0.25:
            body = mutate_bytes(body, rng)
        elif choice < 0.95:
            header = _mutate_message(header, rng)
        return rng.randbytes(1) + (data[1:2] if choice < 0.95 else rng.randbytes(1)) + _join(header, body)


def _fit(entries: Any, body: bytes, rows: int) -> bytes:
    """Give each frame its true checksum, and return a body of the size that the entries claim."""
    start = 0
    for entry in entries:
        count = rows if entry[5] is None else len(entry[7]) // 4
        sizes = entry[6] if entry[4] is not None else entry[3] if entry[5] is None else entry[5]
        if type(sizes) is bytes:
            sizes = np.frombuffer(sizes, f"<u{len(sizes) // max(count, 1)}").tolist()
        found = []
        for size in [sizes] * count if type(sizes) is int else sizes:
            if not 0 <= start + size <= _LARGEST_BODY:
                return body
            body = body.ljust(start + size, b"\0")
            found.append(body[start : start + size])
            start += size
        entry[7] = frames.checksums(found).astype("<u4").tobytes()
    return body[:start]


class ValueTarget:
    """An input is a type behind its length, and a value's bytes."""

    def __init__(self, folder: Path) -> None:
        self.seeds = [_join(msgpack.packb(kind), data) for kind, data in map(values.encode, seed_values())]

    def __call__(self, data: bytes) -> bool:
        described, stored = _split(data)
        try:
            kind = messages.unpack(described)
        except (ValueError, TypeError):
            return False
        try:
            value = values.decode(parse_type(kind), memoryview(stored), open_images=False)
        except sf.StreamfmtError:
            return False
        # A value that NumPy, torch or Pillow built unsoundly would fail when it is used.
        with contextlib.suppress(UnsupportedValueError):
            values.encode(value)
        return True

    def mutate(self, data: bytes, rng: random.Random) -> bytes:
        """Return an input that differs in its type, in a nested value, or in its bytes."""
        described, stored = _split(data)
        if (choice := rng.random()) < 0.3:
            return _join(_mutate_message(described, rng), stored)
        if choice < 0.4:
            return _join(msgpack.packb(["tuple", "", []]), msgpack.packb([msgpack.ExtType(0, data)]))
        return _join(described, _mutate_message(stored, rng) if choice < 0.8 else mutate_bytes(stored, rng))


def _mutate_message(data: bytes, rng: random.Random) -> bytes:
    try:
        return bytes(msgpack.packb(mutate_tree(messages.unpack(data), rng), unicode_errors="surrogatepass"))
    except _MALFORMED:
        return mutate_bytes(data, rng)


def _flags(data: bytes) -> int:
    return sum(data[:1])


def _join(head: bytes, rest: bytes) -> bytes:
    return (len(head) % (1 << 16)).to_bytes(2, "little") + head + rest


def _split(data: bytes) -> tuple[bytes, bytes]:
    end = 2 + int.from_bytes(data[:2], "little")
    return data[2:end], data[end:]


TARGETS = {"index": IndexTarget, "block": BlockTarget, "value": ValueTarget, **FOREIGN_TARGETS}
