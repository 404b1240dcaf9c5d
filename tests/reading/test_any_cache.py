"""No result depends on the cache: any view on any cluster reads from a store as it does from a disk."""

import random

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.cache import cache
from streamfmt.reading import remote as remote_source


def sample(number):
    generator = np.random.default_rng(number)
    values = {
        "id": number,
        "name": f"sample {number}",
        "tokens": generator.integers(0, 50, generator.integers(0, 200), np.uint16),
        "blob": generator.bytes(generator.integers(0, 1500)),
    }
    return values if number % 90 > 30 else {**values, "rare": "x" * (number % 400)}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """For each of two datasets, a folder and a store that hold it."""
    folder = tmp_path_factory.mktemp("datasets")
    pairs = [(str(folder / name), f"memory://{folder.name}/{name}") for name in ("packed", "raw")]
    for pair, compression in zip(pairs, ("zstd", None)):
        for url in pair:
            with sf.Writer(url, compression=compression, block_bytes=20_000, chunk_bytes=70_000) as writer:
                for number in range(400):
                    writer.write(sample(number))
    return pairs


def read(urls, seed, **options):
    chance = random.Random(seed)
    columns = chance.choice([None, None, ["id"], ["tokens", "name"], ["blob", "rare"]])
    one, other = (sf.StreamingDataset(url, columns, **options) for url in chance.sample(urls, 2))
    views = [one, one[::-3], one.select(chance.choices(range(400), k=150)), one.split([0.7, 0.3])[1]]
    views += [
        sf.CombinedStreamingDataset(sources, [1, 3], 300) for sources in ([one, other], [one[:99], one])
    ]
    if "tokens" in one.columns:
        views += [one[7:390].pack(chance.choice([100, 3000]))] * 3
    dataset, world_size = chance.choice(views), chance.choice([1, 1, 3])
    options = {"shuffle_blocks": chance.choice([1, 4, 256]), "rank": world_size - 1, "world_size": world_size}
    loader = sf.StreamingDataLoader(
        dataset, chance.choice([3, 50]), chance.random() < 0.7, collate_fn=list, **options
    )
    samples = [one for _ in range(2) for batch in loader for one in batch]
    return [*samples, *dataset, *dataset.__getitems__(chance.choices(range(len(dataset)), k=9))]


@pytest.mark.filterwarnings("ignore::streamfmt.StreamfmtWarning")
@pytest.mark.parametrize("seed", range(24))
def test_a_store_gives_what_a_disk_gives_through_any_cache(places, monkeypatch, seed):
    chance = random.Random(-1 - seed)
    monkeypatch.setattr(remote_source, "MEMORY_BYTES", chance.choice([0, 50_000, 1 << 30]))
    monkeypatch.setattr(cache, "ROOM_TIMEOUT", 0.01)
    local, remote = zip(*places)
    limit = chance.choice([0, 30_000, 100_000, 160_000, 300_000, 1 << 30])
    np.testing.assert_equal(read(remote, seed, max_cache_size=limit), read(local, seed))
