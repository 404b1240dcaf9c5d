import numpy as np
import pytest
import zstandard

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames

CONTENTS = [b"ab" * 50, b"c" * 3, bytes(range(200))]


@pytest.fixture(params=["together", "one by one"])
def stored(request, monkeypatch):
    if request.param == "one by one":  # as zstandard's CFFI build must
        monkeypatch.setattr(zstandard, "backend_features", set())
    return frames.Compressor(2).compress(CONTENTS)


def test_each_frame_gives_its_content(stored):
    assert list(map(bytes, frames.Decompressor().decompress(stored, np.array([100, 3, 200])))) == CONTENTS


@pytest.mark.parametrize("sizes", [[101, 2, 200], [99, 4, 200], [100, 3, 1 << 30]])
def test_a_frame_of_another_size_is_refused_and_spoils_nothing(stored, sizes):
    decoder = frames.Decompressor()
    with pytest.raises(CorruptDataError):
        decoder.decompress(stored, np.array(sizes))
    assert decoder.stream(stored, np.array([100, 3, 200])) == b"".join(CONTENTS)


@pytest.mark.parametrize("keep", [0, 1, 9, -1])
def test_a_frame_that_is_cut_short_is_refused(stored, keep):
    with pytest.raises(CorruptDataError):
        frames.Decompressor().decompress([*stored[:2], stored[2][:keep]], np.array([100, 3, 200]))


def test_only_an_empty_frame_has_no_content(stored):
    assert frames.Decompressor().stream([b"", stored[1], b""], np.array([0, 3, 0])) == CONTENTS[1]
    with pytest.raises(CorruptDataError):
        frames.Decompressor().stream(stored, np.array([100, 0, 200]))


@pytest.mark.parametrize("tail", [b"junk after the frame", zstandard.compress(b"more")])
def test_bytes_after_a_frame_are_refused_in_a_segment(stored, tail):
    with pytest.raises(CorruptDataError):
        frames.Decompressor().stream([stored[0] + tail, *stored[1:]], np.array([100, 3, 200]))


@pytest.mark.parametrize("count", [2, 50, 3000])
def test_contents_join_in_order_however_far_they_expand(count):
    random = np.random.default_rng(count)
    contents = [bytes([n % 251]) * int(size) for n, size in enumerate(random.integers(1, 5000, count))]
    found = frames.Decompressor().decompress(
        frames.Compressor(2).compress(contents), np.array(list(map(len, contents)))
    )
    joined = frames.join(found)
    assert joined.tobytes() == b"".join(contents)
    assert joined.flags.writeable
