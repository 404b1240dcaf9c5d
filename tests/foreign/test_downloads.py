"""What reading in place downloads, keeps and asks for."""

import json
import shutil
import warnings

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfmt as sf
from streamfmt.cache import Cache
from streamfmt.errors import CorruptDataError
from tests.support import foreign
from tests.support.foreign import first_tokens, shard_files, upload
from tests.support.loading import store


def firsts(batches):
    return [int(tokens[0]) for batch in batches for tokens in batch["tokens"]]


@pytest.fixture(scope="module")
def long_documents():
    return [foreign.document(number, 2000) for number in range(2000)]


@pytest.mark.parametrize("kind", ["parquet", "mds-zstd", "litdata"])
def test_four_nodes_download_the_data_about_once_and_three_resume(kind, long_documents, tmp_path):
    folder = foreign.write(kind, tmp_path / "in", long_documents, 20)
    url = f"memory:/{folder}"  # which is read as a remote store is, but with no server's cost
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)

    def loaders(nodes):
        datasets = [sf.StreamingDataset(url, cache_dir=f"cache-{nodes}-{rank}") for rank in range(nodes)]
        options = {"shuffle": True, "world_size": nodes, "ranks_per_node": 1}
        return datasets, [
            sf.StreamingDataLoader(own, 20, rank=rank, **options) for rank, own in enumerate(datasets)
        ]

    datasets, four = loaders(4)
    epoch = [firsts(loader) for loader in four]
    assert sorted(number for own in epoch for number in own) == list(range(2000))
    downloaded = sum(dataset._view.table.counts()["bytes_downloaded"] for dataset in datasets)
    assert 0.99 < downloaded / sum(file.stat().st_size for file in folder.iterdir()) <= 1.3
    seen = [number for own in epoch for number in own[: 22 * 20]]
    for loader in loaders(3)[1]:
        loader.load_state_dict({**four[0].state_dict(), "epoch": 0, "position": 22 * 80})
        seen += firsts(loader)
    assert sorted(seen) == list(range(2000))
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_each_format_is_read_from_s3_once_and_a_replaced_file_is_noticed(folder, s3_server, proxy):
    place = upload(folder, s3_server)
    dataset = sf.StreamingDataset(place.url, storage_options=proxy.options)
    assert dataset.fingerprint == sf.StreamingDataset(folder).fingerprint
    stale = sf.StreamingDataset(place.url, storage_options=proxy.options, cache_dir="other")
    assert sorted(firsts(sf.StreamingDataLoader(dataset, 8, shuffle=True))) == list(range(60))
    proxy.reset()
    assert first_tokens(dataset) == list(range(60))
    assert proxy.requests == 0
    file = shard_files(folder)[2]
    bucket, prefix = place.url.removeprefix("s3://").split("/")
    s3_server.client().put_object(Bucket=bucket, Key=f"{prefix}/{file.name}", Body=file.read_bytes()[::-1])
    with pytest.raises(CorruptDataError, match=f"{file.name} has been replaced"):
        list(stale)


def test_parquet_downloads_its_footers_once_and_only_the_chosen_columns(tmp_path, s3_server, proxy):
    random = np.random.default_rng(0)
    (tmp_path / "in").mkdir()
    for number in range(6):
        table = pa.table({"label": [number] * 20, "blob": [random.bytes(20_000) for _ in range(20)]})
        pq.write_table(table, f"in/{number}.parquet", row_group_size=10, write_statistics=["label"])
    url = upload(tmp_path / "in", s3_server).url
    labels = sf.StreamingDataset(f"{url}/*.parquet", ["label"], storage_options=proxy.options)
    assert [sample["label"] for sample in labels] == np.arange(6).repeat(20).tolist()
    assert proxy.bytes_served < 40_000
    proxy.reset()
    assert len(sf.StreamingDataset(url, storage_options=proxy.options)) == 120
    assert not [request for request in proxy.log if ".parquet" in request.path]


def test_the_workers_of_a_machine_share_each_download(long_documents, tmp_path, s3_server, proxy):
    folder = foreign.write("parquet", tmp_path / "in", long_documents[:400], 50)
    dataset = sf.StreamingDataset(upload(folder, s3_server).url, storage_options=proxy.options)
    proxy.reset()
    loader = sf.StreamingDataLoader(dataset, 10, shuffle=True, num_workers=2, multiprocessing_context="fork")
    assert sorted(firsts(loader)) == list(range(400))
    assert sum(request.method == "GET" for request in proxy.log) == 8


def test_our_own_data_is_opened_with_no_other_request(s3, proxy):
    store(s3.url, [1], s3.options)
    sf.StreamingDataset(s3.url, storage_options=proxy.options, format="streamfmt")
    asked = sorted(request.path for request in proxy.log)
    proxy.reset()
    sf.StreamingDataset(s3.url, storage_options=proxy.options)
    assert sorted(request.path for request in proxy.log) == asked


def test_one_sample_of_a_format_with_offsets_is_read_by_range(long_documents, tmp_path, s3_server, proxy):
    url = upload(foreign.write("megatron", tmp_path / "in", long_documents[:400], 400), s3_server).url
    dataset = sf.StreamingDataset(f"{url}/part-00000", storage_options=proxy.options)
    proxy.reset()
    assert np.array_equal(dataset[123]["tokens"], long_documents[123])
    assert proxy.bytes_served < 20_000


@pytest.mark.parametrize("kind", ["mds", "litdata", "parquet"])
def test_a_web_server_needs_no_listing(kind, documents, http_server):
    foreign.write(kind, http_server.root / "in", documents, 30)
    url = f"{http_server.url}/in" + "/part-0000{0..1}.parquet" * (kind == "parquet")
    assert first_tokens(sf.StreamingDataset(url)) == list(range(60))


def test_a_dataset_on_the_hub_stays_at_its_commit(documents, hub_server):
    foreign.write("parquet", hub_server.root / "data", documents, 12)
    dataset = sf.StreamingDataset(f"{hub_server.url}/data/*.parquet", storage_options=hub_server.options)
    assert f"@{hub_server.head}/" in repr(dataset)
    hub_server.commit()
    shutil.rmtree(hub_server.root / "data")
    foreign.write("parquet", hub_server.root / "data", documents[:5], 12)
    assert first_tokens(dataset) == list(range(60))
    assert len(sf.StreamingDataset(hub_server.url, storage_options=hub_server.options)) == 5


@pytest.mark.parametrize("limit", [0, 200_000])
def test_a_small_cache_keeps_its_limit_and_says_so(limit, long_documents, tmp_path):
    folder = foreign.write("parquet", tmp_path / "in", long_documents[:300], 30)
    dataset, seen = sf.StreamingDataset(folder, cache_dir="cache", max_cache_size=limit), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for batch in sf.StreamingDataLoader(dataset, 30, shuffle=True):
            seen += firsts([batch])
            assert Cache("cache").info().bytes <= limit
    assert sorted(seen) == list(range(300))
    assert ["max_cache_size" in str(warning.message) for warning in caught] == [True] * bool(limit)


def test_a_large_row_group_is_decoded_in_parts_and_opens_fewer_lanes(fresh_cache):
    values = pa.array([bytes([n]) * 100_000 for n in range(4)]).take(np.arange(480) % 4)
    pq.write_table(pa.table({"id": range(480), "blob": values}), "a.parquet", use_dictionary=False)
    dataset = sf.StreamingDataset("a.parquet")
    assert dataset[0]["id"] == 0 and Cache().info().bytes < 24 << 20
    loader = sf.StreamingDataLoader(dataset, 16, shuffle=True)
    with warnings.catch_warnings(action="error", category=sf.StreamfmtWarning):
        pairs = [(n, blob[-1]) for batch in loader for n, blob in zip(batch["id"].tolist(), batch["blob"])]
    assert sorted(pairs) == [(n, n % 4) for n in range(480)]
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["sources"][0]["lanes"] == 64
    sf.StreamingDataLoader(sf.StreamingDataset("a.parquet", ["id"]), 16, shuffle=True).load_state_dict(state)
    twice = sf.StreamingDataset(["a.parquet", shutil.copy("a.parquet", "b.parquet")])
    with pytest.warns(sf.StreamfmtWarning, match="only 1 of them.*weak shuffle.*streamfmt convert"):
        next(iter(sf.StreamingDataLoader(twice, 16, shuffle=True, shuffle_blocks=1)))
