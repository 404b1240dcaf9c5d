"""The base of the decoders that `decode=` takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import InputError
from streamfmt.format.images import Image


class Decoder(ABC):
    """Turns one stored value into an array. Several threads call it at once, and workers get a copy."""

    #: The shape of every result, if it is fixed. A batch of the column is then a tensor, and else a list.
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    #: Whether `decode` also takes a read-only, seekable file. Large values are then not read ahead.
    takes_file: bool = False

    @abstractmethod
    def decode(self, value: Any, random: Random, out: NDArray[Any] | None = None) -> Any:
        """Return what a value decodes to. An array reaches the user as a tensor, and anything else as it is.

        Args:
            value: What `unwrap` returns, or with `takes_file` perhaps an open file.
            random: The only source of random choices. It is seeded for the sample's place in the order.
            out: A contiguous row of the batch, of `shape` and `dtype`. Returning it, filled, saves a copy.
        """


def unwrap(value: Any) -> Any:
    """Return the bytes of the file that a value holds. Any other value, such as a PIL image, stays itself."""
    if isinstance(value, dict) and value.keys() >= {"bytes", "path"}:
        if value["bytes"] is None:
            raise InputError(
                f"it holds only the path {value['path']!r:.200}, which a decoder does not open. "
                "Store the file's bytes."
            )
        value = value["bytes"]
    if isinstance(value, Image):
        return value.data
    return bytes(value) if isinstance(value, bytearray) else value
