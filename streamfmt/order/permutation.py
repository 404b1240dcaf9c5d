"""Keys, and keyed permutations that are evaluated at any index without being stored."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_ROUND_OFFSETS = [np.uint64(number * _GOLDEN % 2**64) for number in range(8)]
_HALF = np.uint64(32)
# A Feistel network on so few values is visibly uneven, and one key has the bits for an exact shuffle.
_TINY = 16
# Work on this many elements at a time, so that the temporaries stay in the processor's cache.
STRIDE = 12288


def derive(*parts: int | str) -> int:
    """Return a 64-bit key that depends on every part, on its type and on its place."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        if isinstance(part, str):
            text = part.encode("utf-8", "surrogatepass")
            digest.update(b"s%x:%b" % (len(text), text))
        else:
            digest.update(b"i%x;" % part)
    return int.from_bytes(digest.digest(), "little")


def subkeys(key: int | Words, numbers: ArrayLike) -> Words:
    """Return an independent key for each number: those outputs of SplitMix64, seeded with `key`."""
    words = (_words(numbers) + np.uint64(1)) * np.uint64(_GOLDEN) + _words(key)
    words ^= words >> np.uint64(30)
    words *= _FIRST
    words ^= words >> np.uint64(27)
    words *= _SECOND
    words ^= words >> np.uint64(31)
    return words


def permute(indices: ArrayLike, sizes: ArrayLike, keys: int | Words) -> Ints:
    """Return where a keyed bijection of [0, size) sends each index.

    `sizes` and `keys` are scalars or have one entry an index. Keys come from `derive` or `subkeys`.

    >>> sorted(permute(np.arange(5), 5, derive("example")).tolist())
    [0, 1, 2, 3, 4]
    """
    values, limits, words = _words(indices).ravel(), _words(sizes).ravel(), _words(keys).ravel()
    if (values >= limits).any():  # cycle walking would never end
        raise IndexError("An index lies outside the range that is permuted.")
    result = np.empty(len(values), np.uint64)
    for start in range(0, len(values), STRIDE):
        part = slice(start, start + STRIDE)
        result[part] = _permute(values[part], _pick(limits, part), _pick(words, part))
    return result.view(np.int64).reshape(np.shape(indices))


def _words(numbers: ArrayLike) -> Words:
    # At least one dimension, because NumPy warns when a scalar wraps around.
    if isinstance(numbers, np.ndarray) and numbers.ndim and numbers.dtype == np.int64:
        return numbers.view(np.uint64)
    return np.atleast_1d(np.asarray(numbers, np.uint64))


def _pick(values: Words, where: slice | NDArray[Any]) -> Words:
    """Return the entries at `where`, or the one value that serves every index."""
    return values if len(values) == 1 else values[where]


def _permute(values: Words, sizes: Words, keys: Words) -> Words:
    tiny = sizes <= _TINY
    if tiny.all():
        return _fisher_yates(values, sizes, keys)
    if not tiny.any():
        return _cycle_walk(values, sizes, keys)
    result = np.empty_like(values)
    for where in (np.flatnonzero(tiny), np.flatnonzero(~tiny)):
        result[where] = _permute(values[where], sizes[where], _pick(keys, where))
    return result


def _fisher_yates(values: Words, sizes: Words, keys: Words) -> Words:
    """Follow each value through a Fisher-Yates shuffle whose choices are the key's digits."""
    places, limits = values.astype(np.uint8), sizes.astype(np.uint8)
    for last in range(1, int(limits.max())):
        radix = np.uint64(last + 1)
        rest = keys // radix
        other = (keys - rest * radix).astype(np.uint8)
        swapped = ((places == last) | (places == other)) & (last < limits)
        places ^= (other ^ np.uint8(last)) * swapped
        keys = rest
    return places.astype(np.uint64)


def _cycle_walk(values: Words, sizes: Words, keys: Words) -> Words:
    """Apply the Feistel network, and again to each value that it sends past the end."""
    values = _feistel(values, sizes, keys)
    outside = np.flatnonzero(values >= sizes)
    while len(outside):
        limits = _pick(sizes, outside)
        values[outside] = again = _feistel(values[outside], limits, _pick(keys, outside))
        outside = outside[again >= limits]
    return values


def _feistel(values: Words, sizes: Words, keys: Words) -> Words:
    """Permute a grid of `rows` by 2**`bits` cells that just covers each size."""
    last = sizes - np.uint64(1)
    # A float's exponent is the bit length, once the low bits that could round it up are cleared.
    exponents = (last & ~(last >> np.uint64(1))).view(np.int64).astype(np.float64).view(np.uint64)
    bits = ((exponents >> np.uint64(52)) - np.uint64(1022)) >> np.uint64(1)
    rows, spare = (last >> bits) + np.uint64(1), np.uint64(64) - bits
    row = values >> bits
    column: Words = values - (row << bits)
    for number, offset in enumerate(_ROUND_OFFSETS):
        noise = (row if number % 2 else column) + (keys + offset)
        noise *= _FIRST
        noise ^= noise >> _HALF
        noise *= _SECOND
        if number % 2:
            noise >>= spare
            column ^= noise
        else:
            noise >>= _HALF
            noise *= rows
            noise >>= _HALF
            row += noise
            np.minimum(row, row - rows, out=row)  # modulo: a difference below 0 wraps to a huge value
    column |= row << bits
    return column


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Return the runs of integers [start, start + count), joined."""
    ends = counts.cumsum()
    joined: Ints = (starts - ends + counts).repeat(counts) + np.arange(ends[-1] if len(ends) else 0)
    return joined
