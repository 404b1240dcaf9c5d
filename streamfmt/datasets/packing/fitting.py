"""Fits whole documents into sequences, as spec/order.md defines it. Integers in, integers out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamfmt.order.permutation import Ints
from streamfmt.reading import ranges

#: A group of blocks has tokens for this many sequences, and is full enough if one in so many is padding.
GROUP_SEQUENCES = 128

# One in so many sequences is broken up, by turns, until the rest are full enough.
_BROKEN_UP = (16, 4, 2, 1)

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
    for block, in_block in enumerate(block_tokens):
        if in_block and tokens >= enough:
            starts.append(block)
            tokens = 0
        tokens += in_block
    return starts if tokens >= enough or len(starts) == 1 else starts[:-1]


def fit(lengths: Ints, seq_len: int) -> Fitted:
    """Return sequences that hold these documents. Long ones are cut into pieces.

    The pieces of a sequence keep their order, and sequences come in the order of their first pieces.
    """
    counts = -(-lengths // seq_len)
    documents, numbers = np.arange(len(lengths)).repeat(counts), ranges(np.zeros_like(counts), counts)
    sizes = np.minimum(lengths[documents] - numbers * seq_len, seq_len)
    short, tokens = np.flatnonzero(sizes < seq_len), int(sizes.sum())
    enough = max(-(-tokens // seq_len), tokens * GROUP_SEQUENCES // ((GROUP_SEQUENCES - 1) * seq_len))
    homes = _homes(sizes[short], seq_len, enough - (len(sizes) - len(short)))
    leaders = np.full(homes.max(initial=0) + 1, len(sizes))
    np.minimum.at(leaders, homes, short)
    leader_of = np.arange(len(sizes))  # the first piece of each one's sequence; a full piece is alone
    leader_of[short] = leaders[homes]
    order, counts = leader_of.argsort(kind="stable"), np.bincount(leader_of)
    return Fitted(counts[counts > 0], documents[order], numbers[order], sizes[order])


def _homes(sizes: Ints, seq_len: int, enough: int) -> Ints:
    """Return a number for the sequence of each size. It stops once they need no more than `enough`.

    Neighbours in a sequence share their frames, and are read as one run. So sequences are first filled in
    order, and only the emptiest are broken up to fill the gaps of the others.
    """
    edges = np.concatenate([[0], sizes.cumsum()])
    reach, heads = (edges.searchsorted(edges + seq_len, "right") - 1).tolist(), [0]
    while heads[-1] < len(sizes):
        heads.append(reach[heads[-1]])
    firsts = np.array(heads)
    rooms, counts = seq_len - np.diff(edges[firsts]), np.diff(firsts)
    homes, emptiest = np.arange(len(rooms)).repeat(counts), np.argsort(-rooms, kind="stable")
    for divisor in _BROKEN_UP:
        broken, kept = np.split(emptiest, [-(-len(rooms) // divisor)])
        loose = ranges(firsts[broken], counts[broken])
        loose = loose[np.lexsort((loose, -sizes[loose]))]
        homes[loose], opened = _best_fit(sizes[loose], seq_len, kept, rooms)
        if len(kept) + opened <= enough:
            break
    return homes


def _best_fit(sizes: Ints, seq_len: int, kept: Ints, rooms: Ints) -> tuple[Ints, int]:
    """Give each of some falling sizes to the first of the sequences with the least room that holds it.

    Of the sequences that have `rooms`, only the `kept` ones count, and new ones are numbered after all of
    them. Return each size's sequence, and how many are new.
    """
    needs = (sizes << _NUMBER_BITS).tolist()
    smallest = min(needs[-1:], default=0)
    with_room = np.sort((rooms[kept] << _NUMBER_BITS) + kept).tolist()
    first_new = (seq_len << _NUMBER_BITS) + len(rooms)
    new, chosen = itertools.count(first_new), []
    for need in needs:
        place = bisect.bisect_left(with_room, need)
        sequence = (with_room.pop(place) if place < len(with_room) else next(new)) - need
        chosen.append(sequence)
        if sequence >= smallest:
            bisect.insort(with_room, sequence)
    return np.array(chosen, np.int64) & ((1 << _NUMBER_BITS) - 1), next(new) - first_new
