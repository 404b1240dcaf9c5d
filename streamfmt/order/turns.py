"""The order in which lanes take their turns within a round."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from streamfmt.order.permutation import Words, subkeys


def take_turns(keys: Words, lanes: int) -> NDArray[np.uint16]:
    """Return, for each round's key, all lanes in the order of their turns: shape (rounds, lanes).

    The order is bit reversal under a nested (Owen) scramble. Any run of turns is spread evenly over the
    lanes, and a lane has other neighbours in each round.
    """
    width = 1 << (lanes - 1).bit_length()
    words = subkeys(keys[:, None], np.arange(-(-width // 64))).astype("<u8", copy=False)
    # One coin for each node of a binary tree, numbered from 1: shape (width, rounds), so that each level's
    # coins are contiguous.
    coins = np.unpackbits(words.view(np.uint8), axis=1, count=width, bitorder="little").T.copy()
    turns = np.zeros((width, len(keys)), np.uint16)
    done = 1
    while done < width:
        early, late = turns[:done], turns[done : 2 * done]
        early += early
        early += coins[done : 2 * done]
        np.bitwise_xor(early, 1, out=late)
        done *= 2
    table = turns.T.copy()
    return table if lanes == width else table[table < lanes].reshape(len(keys), lanes)
