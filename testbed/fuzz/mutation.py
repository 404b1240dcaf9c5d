"""Changes to bytes, and to one node of a parsed message, that tend to get past a parser's first checks."""

from __future__ import annotations

import copy
import random
from typing import Any

_NUMBERS = [
    0,
    1,
    2,
    3,
    127,
    128,
    255,
    256,
    *(2**bits + step for bits in (16, 30, 31, 32, 62) for step in (-1, 0, 1)),
]
_WORDS = [
    *("", "missing", "none", "bool", "int", "ints", "float", "bigint", "complex", "str", "bytes", "list"),
    *("tuple", "dict", "array", "scalar", "tensor", "codec", "box", "image", "pixels", "date", "time"),
    *("datetime", "timedelta", "decimal", "uuid", "value", "tokens", "bfloat16", "uint16", "|b1", "|u1"),
    *(
        "<u2",
        ">i8",
        "<c16",
        "<U3",
        "|S999999999",
        "<M8[0s]",
        "<m8",
        "|O",
        "<f16",
        "1",
        "P",
        "PA",
        "I;16",
        "RGBA",
    ),
    *("../../outside", "/outside", "a" * 32, "a/" * 600, "Europe", "zone.tab", "\ud800", "\0"),
]
_ODDS = [None, True, -1, 0.5, float("nan"), b"", b"\xff" * 4, [], {}, [None], [None, 0], [0], [1 << 30, 0]]


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """Return the bytes with a bit flipped, a number put in, or a run removed or repeated."""
    place, choice = rng.randrange(len(data) + 1), rng.random()
    if choice < 0.4 and place < len(data):
        return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
    if choice < 0.7:
        width = rng.choice([1, 2, 4])
        place -= place % width
        return data[:place] + rng.choice(_NUMBERS).to_bytes(8, "little")[:width] + data[place + width :]
    if choice < 0.8 and data:  # the sum of a list of sizes stays the same
        changed, other = bytearray(data), rng.randrange(len(data))
        changed[place - 1], changed[other] = changed[other], changed[place - 1]
        return bytes(changed)
    end = place + rng.choice([1, 2, 4, 24, len(data)])
    return data[:place] + data[place:end] * rng.choice([0, 2]) + data[end:]


def mutate_tree(tree: Any, rng: random.Random) -> Any:
    """Return the lists and dicts, changed in place, with one node replaced, removed or repeated."""
    top = [tree]
    places, pending = [], [top]
    while pending:
        parent = pending.pop()
        keys = list(parent) if type(parent) is dict else range(len(parent))
        places += [(parent, key) for key in keys]
        pending += [parent[key] for key in keys if type(parent[key]) in (list, dict)]
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    choice = rng.random()
    if choice < 0.06 and parent is not top:
        del parent[key]
    elif choice < 0.12 and type(parent) is list:
        parent.append(copy.deepcopy(parent[key]))
    elif choice < 0.12:
        parent[rng.choice(_WORDS)] = parent.pop(key)
    elif choice < 0.25:
        parent[key] = copy.deepcopy(other[other_key])
    else:
        parent[key] = _vary(parent[key], rng)
    return top[0]


def _vary(node: Any, rng: random.Random) -> Any:
    if rng.random() < 0.8:
        if type(node) is int:
            return rng.choice([node - 1, node + 1, node * 2, node // 2, rng.choice(_NUMBERS)])
        if type(node) is str:
            return rng.choice(_WORDS)
        if type(node) is bytes:
            return mutate_bytes(node, rng)
    if rng.random() < 0.05:
        for _ in range(rng.choice([101, 400])):
            node = [node]
        return node
    return copy.deepcopy(rng.choice(rng.choice([_ODDS, _NUMBERS, _WORDS])))
