"""The pages through which workers hand rows to each other."""

import errno
import os
import random

import pytest

from streamfmt.writing.optimize.spool import PAGE_BYTES, Spool, SpoolBuffer, SpoolLocation


@pytest.fixture
def spool():
    spool = Spool()
    yield spool
    spool.close()


@pytest.mark.parametrize("pages", [[], [1], [1, 2, 3, 4, 5, 6, 7, 8], [9, 3, 4, 1, 7, 8, 2]])
def test_a_sheet_holds_what_a_bytearray_would(spool, pages):
    rng = random.Random(0)
    sheet, expected = SpoolBuffer(spool.descriptor, pages), bytearray()
    for _ in range(40):
        parts = [rng.randbytes(rng.choice([0, 1, 5000, 300_000])) for _ in range(rng.randrange(5))]
        sheet.extend(parts)
        expected += b"".join(parts)
        if rng.random() < 0.3:
            del expected[rng.randint(len(expected) // 2, len(expected)) :]
            sheet.truncate(len(expected))
        start, stop = sorted(rng.randint(0, len(expected)) for _ in range(2))
        assert (len(sheet), bytes(sheet[start:stop])) == (len(expected), expected[start:stop])
    handle = sheet.hand_over()
    assert isinstance(handle, SpoolLocation) == (len(pages) > 1)
    assert bytes(SpoolBuffer(spool.descriptor, *handle)[:] if len(pages) > 1 else handle) == expected


def test_a_sheet_moves_to_memory_when_the_spool_is_full(spool, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sheet = SpoolBuffer(spool.descriptor, [1])
    sheet.extend([b"12", b"3"])
    monkeypatch.setattr(os, "pwritev", full)
    sheet.extend([b"45"])
    assert sheet.hand_over() == b"12345"


def test_no_page_is_lent_twice_and_few_are_ever_written(spool):
    rng = random.Random(0)
    held, written = [], set()
    for _ in range(300):
        running = [spool.reserve(4 * PAGE_BYTES, 20 * PAGE_BYTES) for _ in range(2)]
        lent = [page for pages in held + running for page in pages]
        assert len(set(lent)) == len(lent)
        assert 0 not in lent
        for pages in running:
            assert len(pages) == 20
            used = rng.randint(1, 4)
            held.append(pages[:used])
            written.update(pages[:used])
            spool.release(pages[used:])
        while len(held) > 4:
            spool.release(held.pop(0))
    assert len(written) <= 2 * 6 * 4
