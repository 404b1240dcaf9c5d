"""How many bytes each way of reading downloads."""

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.reading import remote
from testbed import transfer
from testbed.remote import Remote, caught_warnings


@pytest.fixture(scope="module")
def sources(s3_server):
    return [Remote.write(s3_server.place(), 500, 4000, 50, first) for first in (0, 500, 1000)]


def picks(count):
    return np.random.default_rng(0).integers(0, count, 60).tolist()


def test_random_access_to_data_that_fits_downloads_each_block_once(sources, proxy):
    dataset = sources[0].open(proxy)
    proxy.reset()
    assert sources[0].checked(dataset[index] for index in picks(500)) == picks(500)
    assert proxy.requests == 10


@pytest.mark.parametrize("limit", [0, 1_000_000])
def test_random_access_to_data_larger_than_the_cache_uses_byte_ranges(sources, proxy, limit):
    dataset = sources[0].open(proxy, max_cache_size=limit)
    proxy.reset()
    with caught_warnings() as warned:
        assert sources[0].checked(dataset[index] for index in picks(500)[:30]) == picks(500)[:30]
        assert sources[0].checked(dataset.__getitems__(picks(500)[30:])) == picks(500)[30:]
    assert proxy.bytes_served < 1.2 * 60 * 4000
    assert warned == []


def test_datasets_that_fit_the_cache_only_one_at_a_time_use_byte_ranges(sources, proxy):
    datasets = [source.open(proxy, max_cache_size=2_500_000) for source in sources]
    for dataset in datasets:
        dataset[0]
    proxy.reset()
    assert sources[0].checked(datasets[index // 500][index % 500] for index in picks(1500)) == picks(1500)
    assert proxy.bytes_served < 1.2 * 60 * 4000


def test_random_access_uses_byte_ranges_once_the_cache_proves_unwritable(
    sources, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(remote, "MEMORY_BYTES", 500_000)
    (tmp_path / "file").touch()
    dataset = sources[0].open(proxy, cache_dir=tmp_path / "file")
    with caught_warnings() as warned:
        dataset[0]
        proxy.reset()
        assert sources[0].checked(dataset[index] for index in picks(500)) == picks(500)
    assert proxy.bytes_served < 1.2 * 60 * 4000
    assert len(warned) == 1


def test_a_scan_by_index_takes_whole_blocks(sources, proxy):
    dataset = sources[0].open(proxy, max_cache_size=1_000_000)
    proxy.reset()
    assert sources[0].checked(dataset[index] for index in range(500)) == list(range(500))
    assert proxy.requests <= 60
    assert proxy.bytes_served < 1.1 * sources[0].size


def test_iterating_over_a_scattered_view_of_data_larger_than_the_cache_uses_byte_ranges(sources, proxy):
    order = np.random.default_rng(0).permutation(500)[:150].tolist()
    assert sources[0].checked(sources[0].open(proxy, max_cache_size=500_000).select(order)) == order
    assert proxy.bytes_served < 1.2 * 150 * 4000


def test_a_narrow_column_is_downloaded_without_the_wide_one(sources, proxy):
    loader = sf.StreamingDataLoader(sources[0].open(proxy, columns=["id"]), 50, shuffle=True)
    assert sorted(number for batch in loader for number in batch["id"].tolist()) == list(range(500))
    assert proxy.bytes_served < 0.02 * sources[0].size


@pytest.fixture(scope="module")
def blocks(s3_server):
    return transfer.write_blocks(s3_server, 120)


@pytest.mark.filterwarnings("ignore:Each of . nodes")
@pytest.mark.parametrize("nodes", [2, 3])
def test_nodes_download_their_own_shares_and_next_to_nothing_in_the_second_epoch(blocks, proxy, nodes):
    first, second = transfer.served(proxy, blocks, nodes, 2, shuffle=True, shuffle_blocks=24)
    assert 1 <= first <= 1.1
    assert second < 0.05


def test_unshuffled_nodes_download_only_their_own_samples(blocks, proxy):
    [first] = transfer.served(proxy, blocks, 3, 1)
    assert 1 <= first <= 1.1


@pytest.mark.filterwarnings("ignore:Each of . nodes")
def test_nodes_share_out_a_mixture(s3_server, proxy):
    [first] = transfer.served(
        proxy, transfer.write_blocks(s3_server, 200, 3), 2, 1, shuffle=True, shuffle_blocks=16
    )
    assert 1 <= first <= 1.3


def test_a_cache_of_half_the_data_spares_much_of_the_second_epoch(blocks, proxy):
    first, second = transfer.served(proxy, blocks, 1, 2, blocks.size // 2, shuffle=True, shuffle_blocks=24)
    assert first < 1.1
    assert second <= 0.7
