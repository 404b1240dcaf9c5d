"""Bytes that take long to make, such as a column's lengths. The processes of a machine make them once."""

from __future__ import annotations

import struct
from collections.abc import Callable

import xxhash

from streamfmt.cache.cache import Cache
from streamfmt.cache.entries import Content, Entry, Use
from streamfmt.lazy import cached_property

# The cache reserves an entry by its size, so a small entry of its own holds that size, and a checksum.
_RECORD = struct.Struct("<QQ")


def make_once(cache: Cache, name: str, make: Callable[[], bytes], use: Use | None = None) -> Content:
    """Return what `make` returns: from the cache, from another process that is making it, or by calling it.

    `name` is any text that tells these bytes from all others. The result has been checked, and if it is a
    map, it pins its file until it is collected. If the cache cannot keep it, every call makes it anew.
    """
    key, maker = _key(name), _Maker(make)

    def keep() -> bytes:
        """Keep the bytes before their record, which is what other processes wait for."""
        record = maker.record()
        if maker.data:
            cache.fetch(_entry(key, record), lambda: maker.data, use, optional=True)
        return record

    record = cache.fetch(Entry(key, _RECORD.size), keep, use, optional=True)
    if record is None or not (size := _RECORD.unpack(record)[0]):
        return maker.data
    entry = _entry(key, record)
    # If the record is damaged, the bytes are cut or filled to its size, and then fail the check.
    content = cache.fetch(entry, lambda: maker.data[:size].ljust(size), use, optional=True)
    if content is not None and _record_of(content) == record[:]:
        return content
    if content is not None or maker.record() != record[:]:
        cache.discard(key)
        cache.discard(entry.key)
    return maker.data


def find_made(cache: Cache, name: str, use: Use | None = None) -> Content | None:
    """Return what `make_once` has kept under a name, or None if it is gone or damaged."""
    key = _key(name)
    if (record := cache.get(Entry(key, _RECORD.size), use)) is None:
        return None
    content = cache.get(_entry(key, record), use)
    return content if content is not None and _record_of(content) == record[:] else None


class _Maker:
    """Calls a function when its bytes are first needed."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._make = make

    @cached_property
    def data(self) -> bytes:
        return self._make()

    def record(self) -> bytes:
        return _record_of(self.data)


def _key(name: str) -> str:
    return xxhash.xxh3_128_hexdigest(name.encode("utf-8", "surrogatepass"))


def _record_of(content: Content) -> bytes:
    return _RECORD.pack(len(content), xxhash.xxh3_64_intdigest(content))


def _entry(key: str, record: Content) -> Entry:
    size, checksum = _RECORD.unpack(record)
    return Entry(f"{key}-{checksum:x}", size)
