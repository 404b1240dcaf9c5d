"""A changed byte, or a file cut short, gives an error that names the file, or the right data."""

import random

import numpy as np
import pytest

import streamfmt as sf
from spec.vectors.tools.valid import phrases
from streamfmt.errors import CorruptDataError, FormatVersionError


def replace(path, data):
    """Put a new file there. Truncating the old one would kill a reader's thread that still has it mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)


def spoil(folder, path, changes, samples):
    """Read the dataset with each of these contents in the file, and return how many went unnoticed."""
    sound, unnoticed = path.read_bytes(), 0
    for changed in changes:
        replace(path, changed)
        try:
            read = sf.StreamingDataset(folder, version=1 if "versions" in path.parts else None)
            assert read.__getitems__(range(len(read))) == samples
            unnoticed += 1
        except (CorruptDataError, FormatVersionError) as error:
            assert str(path) in str(error)
    replace(path, sound)
    return unnoticed


def changes_of(data, places, rng):
    for place in places:
        yield data[:place] + bytes([data[place] ^ rng.choice([1, 2, 16, 128, 255])]) + data[place + 1 :]
    yield from (data[:size] for size in {0, 1, len(data) - 1, *places[::8]})


@pytest.mark.parametrize("compression", ["zstd", None])
def test_no_byte_of_any_file_can_change_unnoticed(store, compression):
    samples = [{"n": n, "text": "ab" * 64 + str(n), "ids": [n] * n} for n in range(3)]
    folder, rng = store(samples, compression=compression, block_bytes=300), random.Random(0)
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    assert [path.parent.name for path in files] == ["chunks", folder.name, "tables", "versions"]
    for path in files:
        data = path.read_bytes()
        assert spoil(folder, path, changes_of(data, range(len(data)), rng), samples) == 0


def test_damage_to_a_dictionary_or_to_its_frames_is_noticed(store):
    samples, rng = phrases(), random.Random(0)
    folder = store(samples)
    [dictionary], [chunk] = folder.glob("dictionaries/*"), folder.glob("chunks/*")
    for path in (dictionary, chunk):
        data = path.read_bytes()
        assert spoil(folder, path, changes_of(data, rng.sample(range(len(data)), 60), rng), samples) == 0


@pytest.mark.parametrize("compression", ["zstd", None])
def test_damage_to_a_mapped_block_is_noticed_in_batches_and_in_packed_sequences(store, compression):
    rng = np.random.default_rng(0)
    folder = store(
        [{"tokens": row} for row in rng.integers(0, 256, (8, 20_000), "u2")], compression=compression
    )
    [chunk] = folder.glob("chunks/*")
    data = chunk.read_bytes()
    for changed in changes_of(data, rng.integers(0, len(data), 6).tolist(), random.Random(0)):
        replace(chunk, changed)
        for view in (lambda dataset: dataset, lambda dataset: dataset.pack(1000)):
            with pytest.raises(CorruptDataError, match=chunk.name):
                list(sf.StreamingDataLoader(view(sf.StreamingDataset(folder)), batch_size=40))


def test_sound_frames_in_each_other_s_places_are_noticed(store):
    folder = store([b"a" * 200, b"b" * 200], compression=None)
    [chunk] = folder.glob("chunks/*")
    replace(chunk, chunk.read_bytes()[:-400] + b"b" * 200 + b"a" * 200)
    with pytest.raises(CorruptDataError, match=f"{chunk.name}.*checksum mismatch.*streamfmt verify"):
        sf.StreamingDataset(folder)[0]
