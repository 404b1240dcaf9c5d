"""Passes over one stored column, a run of blocks at a time. What each yields is kept for the machine."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray

from streamfmt.cache import find_made, make_once
from streamfmt.datasets.view import View
from streamfmt.format.rows import Key
from streamfmt.order.permutation import Ints
from streamfmt.reading import Table, ranges

# A part has about this many rows, and a block counts as at least this many. So a part takes seconds to make,
# and other processes can wait for it.
_PART_ROWS, _BLOCK_ROWS = 1 << 20, 1 << 10


class ColumnPart(NamedTuple):
    """A number for each of some rows. If those are codes, `extra` says what they stand for."""

    numbers: NDArray[Any]
    extra: Any = None


#: Makes the part of some blocks of a table's column.
Reader = Callable[[Table, Key, Ints], ColumnPart]


def parts(view: View, key: Key, read: Reader) -> Iterator[ColumnPart]:
    """Yield what `read` makes of the view's samples, in block order."""
    table, layout = view.table, view.selection.layout
    sizes = np.asarray(table.block_rows, np.int64)
    starts = sizes.cumsum() - sizes
    numbers = np.maximum(sizes, _BLOCK_ROWS).cumsum() // _PART_ROWS
    edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(sizes)]
    for first, stop in itertools.pairwise(edges):
        blocks, needed = (first + np.flatnonzero(counts[first:stop]) for counts in (sizes, layout.sizes))
        if not len(needed):
            continue
        content = find_made(table.derived_cache, _name(table, key, read, starts[blocks], sizes[blocks]))
        if content is None:
            # All of a part serves every later view, but a small view should not pay for it.
            blocks = needed if 4 * len(needed) < len(blocks) else blocks
            name = _name(table, key, read, starts[blocks], sizes[blocks])
            make = functools.partial(_packed, read, table, key, blocks)
            content = make_once(table.derived_cache, name, make)
        dtype, data, extra = msgpack.unpackb(content)
        del content  # it pins a file of the cache
        rows = view.selection.take(layout.indices_at(np.arange(layout.starts[first], layout.starts[stop])))
        shifts = (starts[blocks] - (sizes[blocks].cumsum() - sizes[blocks])).repeat(layout.sizes[blocks])
        yield ColumnPart(np.frombuffer(data, dtype)[rows - shifts], extra)


def in_view_order(view: View, arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the numbers of all the parts, with one for each of the view's samples in turn."""
    joined, arrangement = np.concatenate(arrays or [np.zeros(0, np.uint8)]), view.selection.layout.arrangement
    if arrangement is None:
        return joined
    arranged = np.empty_like(joined)
    arranged[arrangement] = joined
    return arranged


def view_of_blocks(table: Table, blocks: Ints) -> View:
    """Return all the rows of some blocks."""
    view = View.of(table)
    layout = view.selection.layout
    return view.picked(ranges(layout.starts[blocks], layout.sizes[blocks].astype(np.int64)))


def narrowest(numbers: NDArray[Any]) -> NDArray[Any]:
    """Return whole numbers in the narrowest dtype that holds them, and any others as they are."""
    if numbers.dtype.kind not in "iu" or not len(numbers):
        return numbers
    low, high = int(numbers.min()), int(numbers.max())
    for dtype in ("u1", "i1", "u2", "i2", "u4", "i4"):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return numbers.astype(dtype, copy=False)
    return numbers


def _name(table: Table, key: Key, read: Reader, starts: Ints, sizes: Ints) -> str:
    rows = xxhash.xxh3_128_hexdigest(starts.tobytes() + sizes.tobytes())
    return f"{read.__name__} of {table.column_id(key)}, rows {rows}"


def _packed(read: Reader, table: Table, key: Key, blocks: Ints) -> bytes:
    numbers, extra = read(table, key, blocks)
    numbers = narrowest(numbers)
    packed: bytes = msgpack.packb([numbers.dtype.str, numbers.tobytes(), extra])
    return packed
