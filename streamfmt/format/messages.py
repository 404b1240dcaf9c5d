"""MessagePack, read so that a false length costs no memory."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import msgpack

# msgpack sizes a list by its stated length, if the message is that long, at each of up to 1,024 levels.
_LARGEST_UNCHECKED = 8192


def unpack(
    data: memoryview | bytes, extension: Callable[[int, bytes], Any] = msgpack.ExtType, *, lists: bool = True
) -> Any:
    """Return the one object that `data` holds. Malformed bytes raise a ValueError or a TypeError.

    Without `lists`, its arrays are tuples.
    """
    if len(data) > _LARGEST_UNCHECKED:
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        try:
            walker.skip()
        except msgpack.OutOfData:
            raise ValueError("a length is larger than what follows it") from None
    return msgpack.unpackb(
        data, use_list=lists, strict_map_key=False, unicode_errors="surrogatepass", ext_hook=extension
    )


def unpack_all(parts: Collection[Any], extension: Callable[[int, bytes], Any]) -> list[Any]:
    """Return the object that each part holds. A lone surrogate raises a ValueError too."""
    return [
        unpack(part, extension)
        if len(part) > _LARGEST_UNCHECKED
        else msgpack.unpackb(part, strict_map_key=False, ext_hook=extension)
        for part in parts
    ]


def fault(error: Exception) -> str:
    """Return an error's message, cut short. Its repr would hold all the bytes that were being read."""
    return f"{error!s:.200}" or type(error).__name__
