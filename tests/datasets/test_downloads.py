"""Views keep their blocks' locality: what a real S3 server sends, counted by a proxy."""

from pathlib import Path

import numpy as np
import pytest

import streamfmt as sf
from tests.datasets.stock import documents, loaded
from tests.support.folders import write


def opened(place, proxy, cache_dir=None, **options):
    return sf.StreamingDataset(place.url, storage_options=proxy.options, cache_dir=cache_dir, **options)


def size_of(place, proxy):
    """Return the dataset's stored bytes, and count from here."""
    size = opened(place, proxy)._view.table.contents.stored_bytes
    proxy.reset()
    return size


@pytest.fixture(scope="module")
def photos(s3_server):
    generator = np.random.default_rng(0)
    samples = ({"image": generator.bytes(60_000), "label": n % 10} for n in range(200))
    return write(s3_server.place(), samples, block_bytes=650_000)


@pytest.mark.parametrize("mean_length", [40, 600])
def test_four_nodes_download_a_packed_dataset_about_once(s3, proxy, tmp_path, mean_length):
    generator = np.random.default_rng(0)
    lengths = generator.geometric(1 / mean_length, 1_600_000 // mean_length)
    tokens = (generator.zipf(1.1, lengths.sum()) % 50_000).astype(np.uint16)
    write(s3, ({"tokens": own} for own in np.split(tokens, np.cumsum(lengths)[:-1])), block_bytes="64KiB")
    size, total = size_of(s3, proxy), 0
    for node in range(4):
        packed = opened(s3, proxy, tmp_path / str(node)).pack(256, drop_last=False)
        loader = sf.StreamingDataLoader(packed, 64, shuffle=True, shuffle_blocks=64, rank=node, world_size=4)
        total += sum(int(batch["tokens"][: len(batch["tokens"]) - loader.padding].sum()) for batch in loader)
    assert total == tokens.sum(dtype=np.int64)
    assert size <= proxy.bytes_served <= 1.15 * size


def test_packed_sequences_outlive_damage_in_the_cache(s3, proxy, fresh_cache):
    write(s3, documents(600), block_bytes=4096, compression=None)
    expected = loaded(opened(s3, proxy).pack(50), shuffle=True)
    for path in filter(Path.is_file, fresh_cache.rglob("*-*-*")):
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    proxy.reset()
    assert loaded(opened(s3, proxy).pack(50), shuffle=True) == expected
    assert any("/chunks/" in request.path for request in proxy.log)


def test_a_label_column_beside_images_downloads_little(photos, proxy):
    size = size_of(photos, proxy)
    labels = loaded(opened(photos, proxy, columns=["label"]), 50, shuffle=True)
    assert sorted(sample["label"] for sample in labels) == sorted(n % 10 for n in range(200))
    assert proxy.bytes_served < 0.05 * size


def test_filtering_by_label_downloads_little(photos, proxy):
    size = size_of(photos, proxy)
    assert len(opened(photos, proxy).filter(lambda sample: sample["label"] == 3, ["label"])) == 20
    assert proxy.bytes_served < 0.05 * size


@pytest.mark.parametrize(
    "make",
    [lambda ds: ds.split([0.9, 0.1], by="block")[1], lambda ds: ds[40:60]],
    ids=["block split", "slice"],
)
def test_a_small_part_downloads_only_its_blocks(photos, proxy, make):
    size = size_of(photos, proxy)
    assert len(loaded(make(opened(photos, proxy)), shuffle=True)) == 20
    assert proxy.bytes_served < 0.11 * size
