"""Reading takes bounded memory, however the sizes of the samples are spread."""

import contextlib
import threading
import tracemalloc

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.format import frames, values
from tests.support.folders import run
from tests.support.loading import numbers

MB = 1_000_000


@pytest.fixture(autouse=True)
def after_a_first_read(tmp_path_factory):
    """A process's first read allocates a large, untouched buffer, which tracemalloc would count."""
    list(numbers(tmp_path_factory.mktemp("first"), 1))


@contextlib.contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", params=["compressible", "random"])
def skewed(request, tmp_path_factory):
    """Many short rows, and then some large ones, so that the mean says nothing of either."""
    folder = tmp_path_factory.mktemp("skewed")
    large = bytes(2 * MB) if request.param == "compressible" else np.random.default_rng(0).bytes(2 * MB)
    with sf.Writer(folder) as writer:
        writer.write_batch({"data": [b"short"] * 20_000})
        writer.write_batch({"data": [large] * 120})
    return folder


READS = {
    "loader": lambda ds: sum(len(batch["data"]) for batch in sf.StreamingDataLoader(ds, 4)),
    "iteration": lambda ds: sum(1 for _ in ds),
    "filter": lambda ds: len(ds.filter(lambda sample: sample["data"])),
}


@pytest.mark.parametrize("way", READS)
def test_large_rows_after_many_short_ones_take_little_memory(skewed, way):
    with at_most(120 * MB):
        assert READS[way](sf.StreamingDataset(skewed)) == 20_120


def test_so_does_their_export_to_parquet(skewed, tmp_path):
    import pyarrow.parquet

    with at_most(130 * MB):
        run("export", skewed, tmp_path / "out.parquet")
    groups = (metadata := pyarrow.parquet.read_metadata(tmp_path / "out.parquet")).num_row_groups
    assert metadata.num_rows == 20_120
    assert groups >= 4


@pytest.mark.parametrize("compressible", [False, True])
def test_a_transform_that_shrinks_large_samples_sees_them_a_few_at_a_time(place, compressible):
    data = bytes(25 * MB) if compressible else np.random.default_rng(0).bytes(25 * MB)
    with sf.Writer(place.url, storage_options=place.options) as writer:
        writer.write_batch({"data": [data] * 8})
    dataset = sf.StreamingDataset(place.url, storage_options=place.options).map(
        lambda sample: len(sample["data"])
    )
    # From a store, one more is on its way into the cache.
    with at_most((3.5 if place.options else 2.5) * 25 * MB):
        assert [batch.tolist() for batch in sf.StreamingDataLoader(dataset, 8, shuffle=True)] == [
            [25 * MB] * 8
        ]


def test_a_sparse_view_does_not_keep_the_blocks_of_its_waiting_rows(tmp_path):
    data = np.random.default_rng(0).bytes(4000)
    with sf.Writer(tmp_path, block_bytes=100_000, compression=None) as writer:
        writer.write_batch({"data": [data] * 10_000})
    with at_most(10 * MB):
        assert all(sample["data"] == data for sample in sf.StreamingDataset(tmp_path)[::25])


def peak_so_far(samples):
    return tracemalloc.get_traced_memory()[1]


def test_the_workers_of_a_node_hold_one_decoded_copy_of_a_table_between_them(tmp_path, monkeypatch):
    rows = np.zeros((400_000, 15), np.int64)  # 48 MB, in 23 blocks
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"row": rows})
    # The budgets are scaled down with the table, which has a tenth of the bytes that a shuffle keeps open.
    monkeypatch.setattr("streamfmt.reading.narrow.DECODED_BYTES", 38 * MB)
    monkeypatch.setattr("streamfmt.datasets.pipeline.prefetch.BUDGET_BYTES", 6 * MB)
    monkeypatch.setattr("streamfmt.datasets.pipeline.job._SPAN_ROWS", 6500)
    options = {"num_workers": 4, "collate_fn": peak_so_far, "worker_init_fn": lambda _: tracemalloc.start()}
    loader = sf.StreamingDataLoader(
        sf.StreamingDataset(tmp_path), 256, True, multiprocessing_context="fork", **options
    )
    peaks = [peak for peak, _ in zip(loader, range(40))]
    assert 4 * max(peaks) < rows.nbytes


def test_a_thousand_columns_are_decompressed_in_one_call(tmp_path, monkeypatch):
    table = {f"c{number}": np.arange(100) % 7 + number for number in range(1000)}
    with sf.Writer(tmp_path) as writer:
        writer.write_batch(table)
    dataset, calls = sf.StreamingDataset(tmp_path), []
    for name in ("decompress_within", "decompress_one"):
        method = getattr(frames.Decompressor, name)
        monkeypatch.setattr(
            frames.Decompressor, name, lambda *given, method=method: calls.append(1) or method(*given)
        )
    assert dataset[50] == {key: column[50] for key, column in table.items()}
    assert len(calls) == 2  # one is for the header


@pytest.mark.parametrize(
    "value", [{"role": "user", "content": "hello " * 40}, ["some", "words"] * 20], ids=["dict", "list"]
)
def test_nested_values_are_decoded_many_steps_at_a_time_and_not_on_the_callers_thread(
    tmp_path, monkeypatch, value
):
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"value": [value] * 2000})
    threads, decode_all = [], values.decode_all
    monkeypatch.setattr(
        values,
        "decode_all",
        lambda *given, **how: threads.append(threading.current_thread()) or decode_all(*given, **how),
    )
    assert [batch["value"] for batch in sf.StreamingDataLoader(sf.StreamingDataset(tmp_path), 10)] == [
        [value] * 10
    ] * 200
    assert 0 < len(threads) < 10
    assert threading.current_thread() not in threads
