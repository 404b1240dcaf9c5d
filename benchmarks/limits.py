"""The least that any reader of a streamfmt dataset must do: decode its frames, or download its files.

Both follow spec/format.md, and use nothing of the library. Each `prepare_` function returns the work to time.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import itertools
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.config
import botocore.session
import numpy as np
import xxhash
import zstandard

from spec import reader

VERSION = f"zstandard {zstandard.__version__}"
CORES = 2
DOWNLOAD_THREADS = 8
RANGE_BYTES = 2 << 20

# Cutting out the frames takes longer than decoding them, so only every second block is used.
_BLOCK_STRIDE = 2
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def _blocks(folder: Path, root: dict[str, Any]) -> Iterator[tuple[Any, int]]:
    """Yield each block's mapped bytes, and the size of its header."""
    table = (folder / "tables" / root["table"]).read_bytes()
    blocks = struct.iter_unpack("<IIIIQ", table[: 24 * root["blocks"]])
    for name, count in struct.iter_unpack("<16sI", table[24 * root["blocks"] :][: 20 * root["chunks"]]):
        chunk, start = np.memmap(folder / "chunks" / name.hex(), mode="r"), 0
        for _, size, header_size, *_ in itertools.islice(blocks, count):
            yield chunk[start : start + size], header_size
            start += size


def _segments(block: bytes, header_size: int) -> Iterator[tuple[str | None, bytes, list[int], list[int]]]:
    """Yield each segment's coding, its stored bytes, and its frames' stored and raw sizes."""
    header, start = block[4:header_size], header_size
    for entry in reader.unpack(reader.decompress(header, None) if any(block[:4]) else header):
        lengths, coding, raw_sizes, stored_sizes, checksums = entry[3:8]
        raw = reader.numbers(lengths if raw_sizes is None else raw_sizes, len(checksums) // 4)
        stored = raw if coding is None else reader.numbers(stored_sizes, len(raw))
        yield coding, block[start : start + sum(stored)], list(filter(None, stored)), list(filter(None, raw))
        start += sum(stored)


def _with_magic(data: bytes, sizes: list[int]) -> Any:
    bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    joined = _ZSTD_MAGIC.join([b"", *(data[start:stop] for start, stop in bounds)])
    lengths = np.array(sizes, np.uint64) + len(_ZSTD_MAGIC)
    return zstandard.BufferWithSegments(joined, np.stack([lengths.cumsum() - lengths, lengths], 1).tobytes())


def prepare_decoding(folder: Path) -> tuple[Callable[[], int], float]:
    """Return a function that decompresses or copies some blocks on two cores, and their share of the data.

    The frames are in memory, ready and in stored order. The function returns the bytes that it made.
    """
    root = reader.find_root(folder)
    blocks = list(_blocks(folder, root))
    chosen = blocks[::_BLOCK_STRIDE]
    segments = [
        (coding, _with_magic(data, stored), np.array(raw, np.uint64).tobytes())
        if coding is not None
        else (None, np.frombuffer(data, np.uint8), b"")
        for block, header_size in chosen
        for coding, data, stored, raw in _segments(block.tobytes(), header_size)
        if raw
    ]
    dictionaries = {
        name: zstandard.ZstdCompressionDict(reader.read_file(folder, "dictionaries", name))
        for name in root["dictionaries"]
    }

    def decode_some(queue: Iterator[Any]) -> int:
        context = functools.cache(lambda coding: zstandard.ZstdDecompressor(dictionaries.get(coding)))
        return sum(
            data.copy().size
            if coding is None
            else context(coding).multi_decompress_to_buffer(data, sizes).size()
            for coding, data, sizes in queue
        )

    def decode() -> int:
        with ThreadPoolExecutor(CORES) as pool:
            return sum(pool.map(decode_some, [iter(segments)] * CORES))

    return decode, sum(len(block) for block, _ in chosen) / sum(len(block) for block, _ in blocks)


def prepare_download(url: str, endpoint: str, folder: Path) -> Callable[[], None]:
    """Return a function that fetches all files under `url` in ranges, hashes each range and writes a file.

    The files are listed, and their addresses signed, beforehand.
    """
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    config = botocore.config.Config(signature_version="s3v4")
    client = botocore.session.Session().create_client("s3", endpoint_url=endpoint, config=config)
    ranges = []
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/"):
        for file in page["Contents"]:
            signed = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": file["Key"]})
            bounds = itertools.pairwise([*range(0, file["Size"], RANGE_BYTES), file["Size"]])
            ranges += [(signed.removeprefix(endpoint), start, stop) for start, stop in bounds]

    def fetch_some(queue: Iterator[tuple[int, tuple[str, int, int]]]) -> None:
        buffer = memoryview(bytearray(RANGE_BYTES))
        with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as connection:
            for number, (path, start, stop) in queue:
                connection.request("GET", path, headers={"Range": f"bytes={start}-{stop - 1}"})
                answer, data = connection.getresponse(), buffer[: stop - start]
                if answer.status != http.client.PARTIAL_CONTENT or answer.readinto(data) != len(data):
                    raise OSError(f"Bytes {start} to {stop} did not arrive: status {answer.status}")
                (folder / f"{number}-{xxhash.xxh3_64_hexdigest(data)}").write_bytes(data)

    def download() -> None:
        with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            list(pool.map(fetch_some, [enumerate(ranges)] * DOWNLOAD_THREADS))

    return download
