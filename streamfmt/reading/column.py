"""The values of one column, in the form that they keep from decompression until the batch is built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.format import frames, values
from streamfmt.format.frames import Buffer
from streamfmt.format.types import ValueType
from streamfmt.reading.buffers import Bytes


class Column(NamedTuple):
    """Some rows of a column, checked and decompressed."""

    #: Each value's bytes: a buffer of its own, so that a large value is never copied, or a row of an array.
    data: Sequence[Buffer] | Bytes
    lengths: NDArray[Any]
    types: list[ValueType]
    #: Each value's place in `types`, or None if there is one type.
    tags: NDArray[Any] | None = None

    def type_of(self, row: int) -> ValueType:
        """Return one value's type."""
        return self.types[0 if self.tags is None else self.tags.item(row)]

    def value(self, row: int, *, open_images: bool = True, plain: bool = False) -> Any:
        """Return one value, or None for a missing one. The options are as for `values.decode`."""
        data = self.data[row]
        data = data if type(data) is bytes else memoryview(data)
        return values.decode(self.type_of(row), data, open_images=open_images, plain=plain)

    def part(self, start: int, stop: int) -> Column:
        """Return some of the rows."""
        tags = None if self.tags is None else self.tags[start:stop]
        if isinstance(self.data, np.ndarray):
            return Column(self.data[start:stop], self.lengths[start:stop], self.types, tags)
        data = [self.data[row] for row in range(start, stop)]
        return Column(data, self.lengths[start:stop], self.types, tags)

    def joined(self) -> Bytes:
        """Return all the bytes, in writable memory that no other read shares."""
        return frames.join(self.data)

    def objects(self, *, plain: bool = False) -> list[Any]:
        """Return the values, with None for a missing one. `plain` is as for `values.decode`."""
        if self.tags is None:
            return values.decode_all(self.types[0], self.data, plain=plain)
        objects = np.empty(len(self.tags), object)
        for tag in np.unique(self.tags).tolist():
            rows = np.flatnonzero(self.tags == tag)
            decoded = values.decode_all(
                self.types[tag], [self.data[row] for row in rows.tolist()], plain=plain
            )
            objects[rows] = np.fromiter(decoded, object, len(decoded))
        return list(objects)
