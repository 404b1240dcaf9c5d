"""Where a block lies in its chunk."""

import numpy as np

from streamfmt.format.contents import BLOCK, CHUNK, Contents


def test_a_block_is_found_in_a_chunk_of_thousands():
    blocks, chunks = np.zeros(5120, BLOCK), np.zeros(3, CHUNK)
    blocks["size"], chunks["blocks"] = np.random.default_rng(0).integers(1, 2**32, 5120), [5, 3000, 2115]
    expected = [
        (chunk, start)
        for chunk, sizes in enumerate(np.split(blocks["size"].astype(np.int64), [5, 3005]))
        for start in (sizes.cumsum() - sizes).tolist()
    ]
    assert list(map(Contents(chunks, blocks).place_of, range(5120))) == expected
