"""Small datasets, and the ways of reading one, that the tests of views share."""

import numpy as np

import streamfmt as sf
from tests.support.folders import write


def dataset(folder, samples, **options):
    """Write the samples, and open them."""
    return sf.StreamingDataset(write(folder, samples, **options))


def numbers(folder, count, start=0, **options):
    """Return a dataset of plain integers."""
    return dataset(folder, range(start, start + count), **options)


def in_blocks(folder, blocks):
    """Return a dataset with exactly these blocks of samples."""
    for block in blocks:
        write(folder, block, "append")
    return sf.StreamingDataset(folder)


def plain(value):
    """Return a sample or a batch with lists in place of arrays and tensors."""
    if isinstance(value, dict):
        return {key: plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def rows(batch):
    """Return a batch's samples."""
    batch = plain(batch)
    return [dict(zip(batch, row)) for row in zip(*batch.values())] if isinstance(batch, dict) else batch


def loaded(data, batch_size=7, **options):
    """Return the samples of one pass of a new loader."""
    return [row for batch in sf.StreamingDataLoader(data, batch_size, **options) for row in rows(batch)]


def assert_reads_as(view, expected, seed=0):
    """Hold every way of reading a view equal to a list."""
    generator = np.random.default_rng(seed)
    assert len(view) == len(expected)
    assert plain(list(view)) == expected
    some = generator.integers(-len(expected), len(expected), 9).tolist() if expected else []
    assert plain(view.__getitems__(some)) == [expected[index] for index in some]
    assert plain([view[index] for index in some[:2]]) == [expected[index] for index in some[:2]]
    batch_size = int(generator.integers(1, 20)) + len(expected) // 10
    assert loaded(view, batch_size) == expected
    shuffled = loaded(view, batch_size, shuffle=True, seed=seed, shuffle_blocks=int(generator.integers(1, 9)))
    assert sorted(shuffled, key=repr) == sorted(expected, key=repr)


def relabel(sample):
    """A transform that a spawned worker can import."""
    return {"id": -sample["id"]}


class Doubled(sf.StreamingDataset):
    """A subclass that a spawned worker can import."""

    def __getitem__(self, index):
        return {"id": 2 * super().__getitem__(index)["id"]}


def documents(count):
    """Return samples whose `tokens` show which document they come from."""
    return [{"id": n, "tokens": np.full(1 + n * 7 % 11, n, np.uint16)} for n in range(count)]


#: One view of each kind, from a dataset of `documents`.
VIEWS = {
    "whole": lambda ds: ds,
    "slice": lambda ds: ds[13:-9],
    "reversed": lambda ds: ds[::-2],
    "select": lambda ds: ds.select([n * 37 % 90 for n in range(100)]),
    "split": lambda ds: ds.split([0.3, 0.7], 5)[1],
    "block split": lambda ds: ds.split([0.3, 0.7], 5, by="block")[1],
    "filter": lambda ds: ds.filter(lambda sample: sample["id"] % 3, ["id"]),
    "map": lambda ds: ds[1:].map(relabel),
    "pack": lambda ds: ds[5:].pack(8, drop_last=False),
    "split of pack": lambda ds: ds.pack(5).split([0.5, 0.5])[0],
}
