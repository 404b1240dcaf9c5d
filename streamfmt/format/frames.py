"""Frames: independently compressed, checksummed runs of bytes."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError

Data = memoryview | bytes

# Every zstd frame starts so. It is not stored, which saves 2% on short texts.
_MAGIC = b"\x28\xb5\x2f\xfd"

# Before more than this is allocated, the frames themselves must agree with the header.
_TRUSTED_BYTES = 64 << 20
_FRAME_HEADER_BYTES = 14

#: The columns of a table of frames. START counts from the segment's first byte.
START, STORED, RAW, CHECKSUM = range(4)


def content_name(*parts: Data | bytearray) -> str:
    """Return the name under which a file of these bytes is stored."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def checksum(data: Any) -> int:
    """Return the 64-bit checksum of some bytes."""
    return xxhash.xxh3_64_intdigest(data)


def checksums(frames: Sequence[Data]) -> NDArray[np.uint32]:
    """Return the low 32 bits of each frame's checksum."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, frames), np.uint64, len(frames)).astype(np.uint32)


def slices(buffers: Iterable[Any], starts: NDArray[Any], sizes: NDArray[Any]) -> list[Data]:
    """Return one slice of each buffer.

    Many small slices are best taken of bytes or an mmap: the garbage collector tracks every memoryview.
    """
    return [data[a:b] for data, a, b in zip(buffers, starts.tolist(), (starts + sizes).tolist())]


class Encoder:
    """Compresses frames at one level, with one dictionary or none. Any thread may use it."""

    def __init__(self, level: int, dictionary: bytes | None = None) -> None:
        self._level = level
        self._dictionary = zstandard.ZstdCompressionDict(dictionary) if dictionary else None
        if self._dictionary is not None:
            self._dictionary.precompute_compress(level=level)

    def compress(self, frames: Sequence[Data]) -> list[Data]:
        """Return each frame compressed. An empty one stays empty."""
        context = zstandard.ZstdCompressor(self._level, dict_data=self._dictionary, write_dict_id=False)
        filled: Any = [frame for frame in frames if len(frame)]
        packed: Any
        if filled and "multi_compress_to_buffer" in zstandard.backend_features:
            # One call frees the GIL once. A call for each frame would queue behind the writing thread.
            packed = (frame.tobytes() for frame in context.multi_compress_to_buffer(filled))  # type: ignore[attr-defined]
        else:
            packed = map(context.compress, filled)
        return [next(packed)[len(_MAGIC) :] if len(frame) else b"" for frame in frames]


class Decoder:
    """Decompresses frames that share one dictionary, or none. Any thread may use it."""

    def __init__(self, dictionary: bytes | None = None) -> None:
        self._dictionary = dictionary
        self._local = threading.local()

    def decompress(self, frames: Sequence[Data], out: NDArray[np.uint8]) -> None:
        """Fill `out` with the frames' content, which must be exactly that long. No frame is empty."""
        try:
            reader = self._context().stream_reader(_MAGIC.join([b"", *frames]), read_across_frames=True)
            whole = reader.readinto(out) == len(out) and not reader.read(1)
        except zstandard.ZstdError as error:
            # A context that failed in mid-frame would spoil the next call.
            self._local.context = None
            raise CorruptDataError(f"a frame does not decompress ({error})") from error
        if not whole:
            self._local.context = None
            raise CorruptDataError("a frame's content is not as long as recorded")

    def _context(self) -> Any:
        if getattr(self._local, "context", None) is None:
            dictionary = zstandard.ZstdCompressionDict(self._dictionary) if self._dictionary else None
            self._local.context = zstandard.ZstdDecompressor(dict_data=dictionary)
        return self._local.context


#: Decodes the frames that use no dictionary.
PLAIN = Decoder()


def join_into(frames: Sequence[Data], decoder: Decoder | None, size: int) -> NDArray[np.uint8]:
    """Return the `size` bytes of the frames' content, writable. Without a decoder they are raw."""
    if decoder is None:
        return np.frombuffer(bytearray().join(frames), np.uint8)
    if size > _TRUSTED_BYTES and _declared_size(frames) != size:
        raise CorruptDataError("a frame's content is not as long as recorded")
    out = np.empty(size, np.uint8)
    if size:
        decoder.decompress(frames, out)
    return out


def _declared_size(frames: Sequence[Data]) -> int:
    try:
        return sum(zstandard.frame_content_size(_MAGIC + frame[:_FRAME_HEADER_BYTES]) for frame in frames)
    except zstandard.ZstdError as error:
        raise CorruptDataError(f"a frame does not decompress ({error})") from error
