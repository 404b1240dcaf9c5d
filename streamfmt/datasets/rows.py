"""What a dataset reads its samples from, and the plainest case of it: stored rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from numpy.typing import NDArray

from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading.reader import Reader
from streamfmt.reading.samples import Samples, Schema
from streamfmt.reading.source import Outlook, Pending


class Window(Protocol):
    """Some consecutive rows of a read, checked and decompressed."""

    def sample(self, row: int) -> Any:
        """Return one row as a sample."""

    def objects(self, key: Key) -> list[Any]:
        """Return a column as a list."""

    def array(self, key: Key, kind: ValueType) -> NDArray[Any]:
        """Return a column that the schema says is a tensor. It is taken at most once."""


#: Decodes the rows from a start to a stop of a read whose bytes are at hand. It runs none of the user's code.
Decode = Callable[[int, int], Window]


class Rows(Protocol):
    """A sequence of samples that lie in the blocks of one stored dataset."""

    reader: Reader
    schema: Schema
    count: int
    #: The mean bytes of a decoded sample.
    row_bytes: float
    #: What messages call a sample.
    noun: str

    def locate(self, indices: Ints, outlook: Outlook | None) -> Pending[Decode]:
        """Begin to find these samples."""


class StoredRows:
    """The samples as they were written, or some columns of them."""

    noun = "Sample"

    def __init__(self, reader: Reader, columns: Iterable[Key] | None) -> None:
        self.reader = reader
        self.schema = Schema.of(reader.root, columns, reader.store.url)
        self.count, self.row_bytes = reader.root.samples, reader.row_bytes(self.schema.keys)

    def locate(self, indices: Ints, outlook: Outlook | None) -> Pending[Decode]:
        pending = self.reader.locate(indices, self.schema.keys, outlook)

        def finish() -> Decode:
            located = pending()
            return lambda start, stop: Samples(self.schema, located.decode(start, stop))

        return finish


class OverriddenRows:
    """The samples that a subclass's own `__getitem__` returns. Their blocks are still read ahead."""

    def __init__(self, rows: Rows, get: Callable[[int], Any]) -> None:
        self.reader, self.count, self.row_bytes, self.noun = (
            rows.reader,
            rows.count,
            rows.row_bytes,
            rows.noun,
        )
        self.schema = Schema("any", {}, plain=False)
        self._rows, self._get = rows, get

    def locate(self, indices: Ints, outlook: Outlook | None) -> Pending[Decode]:
        pending = self._rows.locate(indices, outlook) if outlook else lambda: None

        def finish() -> Decode:
            held = pending()
            return lambda start, stop: _Fetched(self._get, indices[start:stop], held)  # type: ignore[return-value]

        return finish


class _Fetched:
    def __init__(self, get: Callable[[int], Any], indices: Ints, held: object) -> None:
        self._get, self._indices, self._held = get, indices, held

    def sample(self, row: int) -> Any:
        return self._get(int(self._indices[row]))
