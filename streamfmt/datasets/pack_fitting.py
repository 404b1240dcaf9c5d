"""Fits whole documents into sequences, as spec/order.md defines it. Integers in, integers out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamfmt.order.permutation import Ints
from streamfmt.reading import ranges

#: A group of blocks has tokens for this many sequences, so its one unfinished sequence wastes little.
GROUP_SEQUENCES = 128

# A sequence with room is one int: its room, and in these low bits its number.
_NUMBER_BITS = 32


class Fitted(NamedTuple):
    """The pieces of some documents, sequence by sequence."""

    #: [sequences]: how many pieces each holds.
    counts: Ints
    # One entry a piece: its document, its number in that document, and its tokens.
    documents: Ints
    numbers: Ints
    lengths: Ints


def group_starts(block_tokens: Sequence[int], seq_len: int) -> list[int]:
    """Return the first block of each group. Blocks at the end that make no group join the last one."""
    enough = GROUP_SEQUENCES * seq_len
    starts, tokens = [], enough
    for block, own in enumerate(block_tokens):
        if own and tokens >= enough:
            starts.append(block)
            tokens = 0
        tokens += own
    return starts if tokens >= enough or len(starts) == 1 else starts[:-1]


def fit(lengths: Ints, seq_len: int) -> Fitted:
    """Return sequences that hold these documents, by best fit decreasing. Long ones are cut into pieces.

    The pieces of a sequence keep their order, and sequences come in the order of their first pieces.
    """
    counts = -(-lengths // seq_len)
    documents, numbers = np.arange(len(lengths)).repeat(counts), ranges(np.zeros_like(counts), counts)
    sizes = np.minimum(lengths[documents] - numbers * seq_len, seq_len)
    longest_first = np.flatnonzero(sizes < seq_len)
    longest_first = longest_first[np.argsort(-sizes[longest_first], kind="stable")]
    homes = _best_fit(sizes[longest_first], seq_len)
    leaders = np.full(len(homes), len(sizes))
    np.minimum.at(leaders, homes, longest_first)
    leader_of = np.arange(len(sizes))  # the first piece of each one's sequence; a full piece is alone
    leader_of[longest_first] = leaders[homes]
    order, counts = leader_of.argsort(kind="stable"), np.bincount(leader_of)
    return Fitted(counts[counts > 0], documents[order], numbers[order], sizes[order])


def _best_fit(sizes: Ints, seq_len: int) -> Ints:
    """Return the sequence that each size goes to: the earliest of those with the least room that holds it."""
    needs = (sizes << _NUMBER_BITS).tolist()
    smallest = min(needs[-1:], default=0)
    empty = itertools.count(seq_len << _NUMBER_BITS)
    with_room: list[int] = []
    chosen = []
    for need in needs:
        place = bisect.bisect_left(with_room, need)
        sequence = (with_room.pop(place) if place < len(with_room) else next(empty)) - need
        chosen.append(sequence)
        if sequence >= smallest:
            bisect.insort(with_room, sequence)
    return np.array(chosen, np.int64) & ((1 << _NUMBER_BITS) - 1)
