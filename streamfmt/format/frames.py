"""Frames: independently compressed, checksummed runs of bytes."""

from __future__ import annotations

import bisect
import itertools
import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError

Data = memoryview | bytes
#: Anything with a length that `memoryview` takes.
Buffer = Any

# Every zstd frame starts with these bytes. They are not stored, which saves 2% on short texts.
_MAGIC = b"\x28\xb5\x2f\xfd"
MAGIC_BYTES = len(_MAGIC)

# Before more than this is allocated, the frames themselves must agree with the header.
_TRUSTED_BYTES = 64 << 20
_FRAME_HEADER_BYTES = 14

# More frames than this are decompressed in one call, which does not notice bytes after a frame's end.
_FEW_FRAMES = 8

# Below this, joining contents one by one costs less than finding the buffers that they lie in.
_LARGE_JOIN_BYTES = 1 << 20

#: The columns of a table of frames. START counts from the block's first byte.
START, STORED, RAW, CHECKSUM = range(4)

#: Takes a file's bytes through `update`. Its `hexdigest` is the name under which the file is stored.
ContentHash = xxhash.xxh3_128


def content_name(data: Data | bytearray) -> str:
    """Return the name under which a file of these bytes is stored."""
    return ContentHash(data).hexdigest()


def checksum(data: Any) -> int:
    """Return the 64-bit checksum of some bytes."""
    return xxhash.xxh3_64_intdigest(data)


def checksums(frames: Iterable[Buffer]) -> NDArray[np.uint32]:
    """Return the low 32 bits of each frame's checksum."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, frames), np.uint64).astype(np.uint32)


def checksum_parts(parts: Iterable[Data]) -> int:
    """Return the low 32 bits of the checksum of the parts, joined."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest() & 0xFFFFFFFF


def slices(buffers: Iterable[Any], starts: NDArray[Any], sizes: NDArray[Any]) -> list[Data]:
    """Return one slice of each buffer.

    Many small slices are best taken of bytes or an mmap: the garbage collector tracks every memoryview.
    """
    return [data[a:b] for data, a, b in zip(buffers, starts.tolist(), (starts + sizes).tolist())]


class Compressor:
    """Compresses frames at one level, with one dictionary or none. Any thread may use it."""

    def __init__(self, level: int, dictionary: bytes | None = None) -> None:
        self._level = level
        self._dictionary = zstandard.ZstdCompressionDict(dictionary) if dictionary else None
        if self._dictionary is not None:
            self._dictionary.precompute_compress(level=level)

    def compress(self, frames: Sequence[Data]) -> list[Data]:
        """Return each frame compressed. An empty one stays empty."""
        context = zstandard.ZstdCompressor(self._level, dict_data=self._dictionary, write_dict_id=False)
        filled: Any = list(filter(None, frames))
        packed: Iterator[bytes]
        if filled and "multi_compress_to_buffer" in zstandard.backend_features:
            # One call frees the GIL once. A call for each frame would queue behind the writing thread.
            packed = map(bytes, cast(Sequence[Buffer], context.multi_compress_to_buffer(filled)))
        else:
            packed = map(context.compress, filled)
        bare = map(operator.itemgetter(slice(len(_MAGIC), None)), packed)
        return list(bare) if len(filled) == len(frames) else [next(bare) if f else b"" for f in frames]


class Decompressor:
    """Decompresses frames that share one dictionary, or none. Any thread may use it."""

    def __init__(self, dictionary: bytes | None = None) -> None:
        self._dictionary = dictionary
        self._local = threading.local()

    def decompress(self, frames: Sequence[Data], sizes: NDArray[Any]) -> Sequence[Buffer]:
        """Return each frame's content, which must have that size. No frame is empty."""
        if len(frames) < 2:
            return list(map(self.decompress_one, frames, sizes.tolist()))
        lengths = np.fromiter(map(len, frames), np.int64, len(frames))
        joined = np.frombuffer(bytearray(_MAGIC).join([b"", *frames]), np.uint8)
        return self.decompress_within(joined, sizes, (lengths + MAGIC_BYTES).cumsum() - lengths, lengths)

    def decompress_within(
        self, data: NDArray[np.uint8], sizes: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]
    ) -> Sequence[Buffer]:
        """Return the content of frames in `data`. The `MAGIC_BYTES` before each are overwritten."""
        if "multi_decompress_to_buffer" not in zstandard.backend_features:
            return list(
                map(self.decompress_one, slices(itertools.repeat(data.data), starts, lengths), sizes.tolist())
            )
        words = np.ndarray(len(data) - MAGIC_BYTES + 1, "<u4", data, strides=(1,))
        words[starts - MAGIC_BYTES] = int.from_bytes(_MAGIC, "little")
        places = np.stack([starts - MAGIC_BYTES, lengths + MAGIC_BYTES], axis=1)
        try:
            if sizes.sum(dtype=np.int64) > _TRUSTED_BYTES:
                _check_declared(slices(itertools.repeat(data.data), starts, lengths), sizes.tolist())
            # One call frees the GIL once. Frame by frame, two threads would mostly wait for each other.
            listed = zstandard.BufferWithSegments(data.data, places.tobytes())
            contents = self._context().multi_decompress_to_buffer(listed, sizes.astype(np.uint64).tobytes())
            return cast(Sequence[Buffer], contents)
        except zstandard.ZstdError as error:
            raise CorruptDataError(f"a frame does not decompress ({error})") from error

    def decompress_all(self, frames: Sequence[Data], sizes: list[int]) -> Sequence[Buffer]:
        """Return the content of each frame of some segments, even of an empty one."""
        if len(frames) > _FEW_FRAMES and all(sizes):
            return self.decompress(frames, np.array(sizes))
        return list(map(self.decompress_one, frames, sizes))

    def stream(self, frames: Sequence[Data], sizes: NDArray[Any]) -> bytes:
        """Return the content of all of a segment's frames, some of which may be empty."""
        # One by one, since only that notices bytes after a frame's end.
        return b"".join(map(self.decompress_one, frames, sizes.tolist()))

    def decompress_one(self, frame: Data, size: int) -> bytes:
        """Return a frame's content, which must have that size. No content is stored as an empty frame."""
        if not size:
            if len(frame):
                raise CorruptDataError("a frame's content is not as long as recorded")
            return b""
        # A context that failed in mid-frame would spoil the next call, so it is kept only after a success.
        context, self._local.context = self._context(), None
        try:
            if size > _TRUSTED_BYTES:
                _check_declared([frame], [size])
            content: bytes = context.stream_reader(_MAGIC + frame, read_across_frames=True).read(size + 1)
        except zstandard.ZstdError as error:
            raise CorruptDataError(f"a frame does not decompress ({error})") from error
        if len(content) != size:
            raise CorruptDataError("a frame's content is not as long as recorded")
        self._local.context = context
        return content

    def _context(self) -> Any:
        if getattr(self._local, "context", None) is None:
            dictionary = zstandard.ZstdCompressionDict(self._dictionary) if self._dictionary else None
            self._local.context = zstandard.ZstdDecompressor(dict_data=dictionary)
        return self._local.context


#: Decodes the frames that use no dictionary.
PLAIN = Decompressor()


def join(parts: Iterable[Buffer]) -> NDArray[np.uint8]:
    """Return the parts' bytes, writable. The rows of an array are not copied."""
    if isinstance(parts, np.ndarray):
        return parts.reshape(-1)
    if isinstance(parts, zstandard.BufferWithSegmentsCollection) and parts.size() >= _LARGE_JOIN_BYTES:
        return np.concatenate(_buffers_of(parts))  # a few large copies, which free the GIL
    return np.frombuffer(bytearray().join(parts), np.uint8)


def _buffers_of(contents: Any) -> list[NDArray[np.uint8]]:
    """Return the few buffers in which zstandard has laid the contents of many frames end to end."""

    def buffer_address(number: int) -> int:
        return int(np.frombuffer(contents[number], np.uint8).ctypes.data - contents[number].offset)

    buffers, first = [], 0
    while first < len(contents):
        address = buffer_address(first)
        stop = bisect.bisect(range(len(contents)), False, first, key=lambda n: buffer_address(n) != address)
        size = contents[stop - 1].offset + len(contents[stop - 1]) - contents[first].offset
        buffers.append(
            np.lib.stride_tricks.as_strided(np.frombuffer(contents[first], np.uint8), (size,), (1,))
        )
        first = stop
    return buffers


def _check_declared(frames: Sequence[Data], sizes: list[int]) -> None:
    if [zstandard.frame_content_size(_MAGIC + frame[:_FRAME_HEADER_BYTES]) for frame in frames] != sizes:
        raise CorruptDataError("a frame's content is not as long as recorded")
