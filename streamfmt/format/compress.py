"""Turns uncompressed blocks into stored ones: where frames are cut, and what compresses them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from streamfmt.format import frames
from streamfmt.format.blocks import Coding, pack_header, pack_segment
from streamfmt.format.columns import summarise
from streamfmt.format.contents import BLOCK, MODULUS, Contents
from streamfmt.format.frames import Data
from streamfmt.format.raw import RawBlock, RawSegment
from streamfmt.format.rows import Key

#: Values shorter than this, on average, share their frames.
NARROW_BYTES = 128

#: How many uncompressed bytes are worth holding back to train dictionaries on.
PILOT_BYTES = 8 << 20

# Runs of numbers are cut into frames of up to this size, so that a packed sequence decodes little else.
_RUN_BYTES = 4096
_SMALLEST_RUN_BYTES = 256
_RUNS_PER_BLOCK = 32

# A value past the first size is cut into frames of the second, so that a part of it can be read alone.
_LARGEST_UNCUT_BYTES = 2 << 20
_PART_BYTES = 256 << 10

_DICTIONARY_BYTES = 256 << 10
_LARGEST_DICTIONARY_FRAME = 16 << 10
# Fixed parameters spare zstd its search for them: 0.1 s for a dictionary, and no larger frames.
_TRAINING: dict[str, Any] = {"k": 512, "d": 8, "f": 18, "accel": 3, "split_point": 0.95}

# Frames that compress to more than this share stay raw: the saving is not worth decompressing them.
_MAX_COMPRESSED_SHARE = 0.96
_PROBE_STRIDE = 16

_LARGE_VALUE_BYTES = 16 << 10


class StoredBlock(NamedTuple):
    """A block's bytes, in parts, and its description, which names no chunk yet."""

    parts: list[Data]
    contents: Contents


class Compressor:
    """Stores blocks at one zstd level, or raw if that is None. It can be pickled, and shared by threads."""

    def __init__(self, level: int | None, block_bytes: int) -> None:
        self._level = level
        self._run_bytes = min(_RUN_BYTES, max(_SMALLEST_RUN_BYTES, block_bytes // _RUNS_PER_BLOCK))
        #: For each column that was tried, its dictionary's name, or "".
        self.codings: dict[Key, str] = {}
        self._encoders: dict[str, frames.Compressor] = {}
        #: The trained dictionaries, by name. Each is stored before the commit.
        self.dictionaries: dict[str, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_encoders": {}}

    def untrained(self, block: RawBlock) -> list[Key]:
        """Return the block's columns that might gain from a dictionary, and have not been tried."""
        if self._level is None:
            return []
        fresh = [key for key in block.segments if key not in self.codings]
        return [key for key in fresh if not _is_narrow(block.segments[key])]

    def train(self, pilot: Sequence[RawBlock], *, more: bool) -> None:
        """Train dictionaries on these blocks. `more` says whether further data will share their cost."""
        for key in dict.fromkeys(key for block in pilot for key in self.untrained(block)):
            segments = [block.segments[key] for block in pilot if key in block.segments]
            samples = [frame for segment in segments for frame in self._cut(segment)[1] if len(frame)]
            dictionary = self._train(samples, more)
            name = frames.content_name(dictionary) if dictionary else ""
            if dictionary:
                self.dictionaries[name] = dictionary
            self.codings[key] = name

    def compress(self, block: RawBlock) -> StoredBlock:
        """Return the block as it is stored."""
        entries, bodies, columns, used = [], [], {}, []
        for key, segment in block.segments.items():
            sizes, raw = self._cut(segment)
            coding, stored = self._store(raw, "" if _is_narrow(segment) else self.codings.get(key, ""))
            entries.append(
                pack_segment(key, segment.types, segment.tags, segment.lengths, coding, sizes, stored)
            )
            bodies.append(stored)
            columns[key] = summarise(segment, sum(map(len, stored)))
            if coding:
                used.append(coding)
        header = pack_header(entries, None if self._level is None else self._encoder(""))
        parts: list[Data] = [header]
        for stored in bodies:
            parts += _few_parts(stored)
        record = (
            block.rows,
            _size(parts),
            len(header),
            frames.checksum_parts(parts),
            frames.checksum(header),
        )
        contents = Contents(
            blocks=np.array([record], BLOCK),
            columns=columns,
            elements={key: _elements(block.segments[key]) for key in columns if columns[key].has_vectors},
            forms=block.forms,
            dictionaries={name: len(self.dictionaries[name]) for name in used},
            fingerprint=_fingerprint(block),
        )
        return StoredBlock(parts, contents)

    def _cut(self, segment: RawSegment) -> tuple[NDArray[np.int64], Sequence[Data]]:
        """Return the sizes and the bytes of a segment's frames."""
        lengths, (shortest, longest) = segment.lengths, segment.length_range
        whole = np.array([segment.size])
        if not longest:
            return np.zeros(0, np.int64), []
        if not any(kind.is_vector for kind in segment.types):
            # Arrays are only ever read whole, which takes a copy less from one frame.
            if longest > _LARGEST_UNCUT_BYTES and not any(kind.shape for kind in segment.types):
                return _cut_large(segment)
            return (whole, [segment.data]) if _is_narrow(segment) else (lengths, segment.values)
        if shortest < longest:  # documents, which are mostly read packed
            sizes = _even_parts(whole, self._run_bytes // 2)
        elif _is_narrow(segment) or lengths[0] > self._run_bytes:
            sizes = _even_parts(whole if _is_narrow(segment) else lengths, self._run_bytes)
        else:
            return lengths, segment.values
        return sizes, frames.slices(itertools.repeat(segment.data), np.cumsum(sizes) - sizes, sizes)

    def _store(self, raw: Sequence[Data], name: str) -> tuple[Coding, list[Data]]:
        """Return the coding and the stored frames. They stay raw if compressing them saves too little.

        A sample of the frames is tried first, so that little time is spent on incompressible data.
        """
        if self._level is not None:
            encoder = self._encoder(name)
            probe = list(filter(None, raw))[_PROBE_STRIDE // 2 :: _PROBE_STRIDE]
            if not probe or _saves_enough(encoder.compress(probe), probe):
                stored = encoder.compress(raw)
                if _saves_enough(stored, raw):
                    return name, stored
        return None, list(raw)

    def _encoder(self, name: str) -> frames.Compressor:
        if name not in self._encoders:
            self._encoders[name] = frames.Compressor(self._level or 0, self.dictionaries.get(name))
        return self._encoders[name]

    def _train(self, samples: list[Data], more: bool) -> bytes | None:
        """Return a dictionary trained on some frames, or None if it would not be worth its size."""
        total = _size(samples)
        if len(samples) < 4 * _PROBE_STRIDE or total > _LARGEST_DICTIONARY_FRAME * len(samples):
            return None
        held_out = samples[::_PROBE_STRIDE]
        del samples[::_PROBE_STRIDE]
        # Every machine downloads the dictionary, so a small dataset gets a small one.
        size = min(_DICTIONARY_BYTES, total // (16 if more else 100))
        training: Any = [bytes(sample) for sample in samples]
        try:
            dictionary = zstandard.train_dictionary(size, training, dict_id=1 << 15, **_TRAINING).as_bytes()
        except zstandard.ZstdError:  # too little, or too uniform, to train on
            return None
        without_dictionary = min(_size(self._encoder("").compress(held_out)), _size(held_out))
        with_dictionary = _size(frames.Compressor(self._level or 0, dictionary).compress(held_out))
        saved = (without_dictionary - with_dictionary) * _PROBE_STRIDE
        return (
            dictionary
            if with_dictionary < 0.99 * without_dictionary and (more or saved > len(dictionary))
            else None
        )


def _cut_large(segment: RawSegment) -> tuple[NDArray[np.int64], list[Data]]:
    """Return the sizes and the bytes of one frame for each value, and of several for a large one."""
    parts: list[Data] = []
    for value in filter(len, segment.values):
        step = _PART_BYTES if len(value) > _LARGEST_UNCUT_BYTES else len(value)
        parts += [memoryview(value)[start : start + step] for start in range(0, len(value), step)]
    return np.fromiter(map(len, parts), np.int64, len(parts)), parts


def _even_parts(sizes: NDArray[np.int64], most: int) -> NDArray[np.int64]:
    """Return the sizes of equal parts of each size, so that no frame is tiny. No element is cut in two."""
    counts = -(-sizes // most)
    part = np.repeat((-(-sizes // np.maximum(counts, 1)) + 7) // 8 * 8, counts)
    place = np.arange(len(part)) - np.repeat(np.cumsum(counts) - counts, counts)
    parts: NDArray[np.int64] = np.minimum(part, np.repeat(sizes, counts) - place * part)
    return parts[parts > 0]


def _is_narrow(segment: RawSegment) -> bool:
    filled = len(segment.lengths) if segment.length_range[0] else int(np.count_nonzero(segment.lengths))
    return segment.size < NARROW_BYTES * max(1, filled)


def _size(parts: Sequence[Data]) -> int:
    return sum(map(len, parts))


def _few_parts(parts: Sequence[Data]) -> Sequence[Data]:
    """Join parts, unless they are so large that the copy would cost more than a call for each."""
    return parts if _size(parts) > _LARGE_VALUE_BYTES * len(parts) else [b"".join(parts)]


def _saves_enough(stored: Sequence[Data], raw: Sequence[Data]) -> bool:
    return _size(stored) < _MAX_COMPRESSED_SHARE * _size(raw)


def _elements(segment: RawSegment) -> NDArray[np.uint32]:
    """Return, as an array of one entry, how many elements a segment's runs of numbers hold."""
    sizes = np.bincount(segment.tags, segment.lengths).tolist()
    counts = (
        int(n) // t.dtype.itemsize
        for t, n in zip(segment.types, sizes)
        if t.dtype is not None and t.is_vector
    )
    return np.array([sum(counts)], "<u4")


def _fingerprint(block: RawBlock) -> int:
    """Return the hash of a block's content, whatever its frames and the order of its keys."""
    digest = xxhash.xxh3_128(block.rows.to_bytes(4, "little"))
    heads = {
        msgpack.packb([key, s.types], unicode_errors="surrogatepass"): s for key, s in block.segments.items()
    }
    for head, segment in sorted(heads.items()):
        described: list[Data] = [head, segment.tags.astype("<u4").data, segment.lengths.astype("<u4").data]
        for data in [*described, *segment.few_parts]:
            digest.update(data)
    return digest.intdigest() % MODULUS
