"""Rows that wait for a chunk are cut into the same blocks as rows that are written at once."""

import random

import pytest

from streamfmt.format.compress import Compressor
from streamfmt.format.cutter import BlockCutter
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import encode_sample
from streamfmt.writing.optimize.parts import count_rows, pack_rows, unpack_rows
from streamfmt.writing.optimize.spool import SpoolBuffer

SAMPLES = {
    "alike": lambda rng: {"id": rng.randrange(9), "text": "x" * rng.randrange(300)},
    "wide": lambda rng: bytes(rng.randrange(20_000)),
    "mixed types": lambda rng: (rng.choice([None, 1, "a"]), 2.5),
    "mixed keys": lambda rng: dict.fromkeys(rng.sample("abc", rng.randrange(4)), 1),
    "empty": lambda rng: {},
}


def stored(blocks):
    return [b"".join(Compressor(None, 1000).compress(block).parts) for block in blocks if block]


@pytest.mark.parametrize("period", [None, 1, 7])
@pytest.mark.parametrize("make", SAMPLES.values(), ids=SAMPLES)
def test_any_slice_of_packed_rows_gives_the_blocks_of_the_rows_themselves(make, period):
    rng = random.Random(0)
    for block_bytes in (1, 200, 50_000):
        rows, payload = [encode_sample(make(rng)) for _ in range(120)], SpoolBuffer()
        for run in (rows[:1], rows[1:70], rows[70:]):
            pack_rows(run, payload)
        start, stop = sorted(rng.sample(range(121), 2))
        direct, packed = BlockCutter(block_bytes, period), BlockCutter(block_bytes, period)
        expected = [*map(direct.add, rows[start:stop]), direct.flush()]
        found = []
        for run in unpack_rows(payload, start, stop):
            found += packed.add_columns(run) if isinstance(run, RawBlock) else map(packed.add, run)
        assert stored([*found, packed.flush()]) == stored(expected)
        assert count_rows(payload) == len(rows)
