"""Parquet and Arrow."""

import datetime as dt
import decimal
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import streamfmt.format.images
from streamfmt.errors import InputError
from streamfmt.storage.store import Store
from tests.support.raw_input import picture, put, read, same


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "a.feather": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=2),
    "a.arrow": write_stream,
}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    def save(columns, features=None, prefix=""):
        metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
        path = tmp_path / (prefix + request.param)
        WRITERS[request.param](pa.table(columns, metadata=metadata), str(path))
        return path

    return save


def test_nested_values_and_nulls_are_what_arrow_gives(saved):
    moment = dt.datetime(2024, 1, 31, 10, 0, 0, 5)
    columns = {
        "big": pa.array([2**64 - 1, None, 0], pa.uint64()),
        "nested": [{"a": [1, None], "b": {"c": "x"}}, None, {"a": [], "b": None}],
        "pairs": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "when": [moment, None, moment],
        "day": [moment.date(), None, None],
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("2.00")],
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "blob": [b"\0", None, b""],
        "nothing": [None] * 3,
    }
    path = saved(columns)
    assert same(read(path).clean, pa.table(columns).to_pylist())
    assert read(path.rename(path.with_name("bare")), columns=["blob"]).clean == [
        {"blob": b} for b in columns["blob"]
    ]


def test_no_nanosecond_is_lost(saved):
    counts = [5000, None, 5001]
    inner = pa.list_(pa.struct([("span", pa.duration("ns"))]))
    columns = {
        "at": pa.array(counts, pa.timestamp("ns", "Europe/Oslo")),
        "deep": pa.array([[{"span": count}] for count in counts], inner),
    }
    reading = read(saved(columns))
    first = dt.datetime(1970, 1, 1, 0, 0, 0, 5, dt.UTC)
    assert reading.column("at") == [first, None, np.datetime64(5001, "ns")]
    assert reading.samples[0]["at"].utcoffset() == dt.timedelta(hours=1)
    spans = [dt.timedelta(microseconds=5), None, np.timedelta64(5001, "ns")]
    assert same(reading.column("deep"), [[{"span": span}] for span in spans])


def test_tensors_keep_their_shape(saved):
    tensors = np.arange(18, dtype=np.int16).reshape(3, 2, 3)
    assert same(
        read(saved({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})).column("x"), list(tensors)
    )


def test_hugging_face_images_and_labels_keep_their_meaning(saved):
    files = [{"bytes": picture(number), "path": "a.png"} for number in range(2)]
    features = {
        "photo": {"_type": "Image"},
        "views": {"_type": "List", "feature": {"_type": "Image"}},
        "sound": {"_type": "Audio"},
        "label": {"_type": "ClassLabel", "names": ["dog", "cat"]},
    }
    reading = read(
        saved({"photo": [files[0], None], "views": [files, []], "sound": files, "label": [1, 0]}, features)
    )
    images = [streamfmt.format.images.Image(file["bytes"]) for file in files]
    assert reading.clean[0] == {"photo": images[0], "views": images, "sound": files[0], "label": 1}
    assert reading.samples[1]["photo"] is None and reading.classes == ["dog", "cat"]


def test_files_whose_labels_mean_different_things_are_refused(saved):
    paths = [
        saved({"label": [0]}, {"label": {"_type": "ClassLabel", "names": [name]}}, name) for name in "xy"
    ]
    with pytest.raises(InputError, match="other classes"):
        read(*paths)


def test_a_bad_value_spoils_only_its_row(saved):
    images = [
        {"bytes": data, "path": "a.png"} for data in (picture(0), b"junk", None, picture(1), picture(2))
    ]
    reading = read(saved({"image": images, "at": pa.array([0, 0, 0, 2**50, 0], pa.timestamp("ms"))}))
    assert len(reading.samples) == 2 and reading.bad_places == [2, 3, 4]


def test_a_damaged_file_is_reported(saved):
    path = saved({"text": ["abc" * 100] * 9})
    put(path, path.read_bytes()[: path.stat().st_size // 2])
    assert "damaged" in read(path).bad[0][1]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_one_large_group_of_rows_is_shared_out(tmp_path, name):
    write = pq.write_table if name == "a.parquet" else pyarrow.feather.write_feather
    write(pa.table({"n": np.arange(140_001)}), tmp_path / name)
    reading = read(tmp_path / name)
    assert reading.parts > 1 and reading.column("n") == list(range(140_001))


def test_a_compressed_arrow_file_is_read(tmp_path):
    pyarrow.feather.write_feather(pa.table({"n": [1, 2]}), tmp_path / "a")
    assert read(put(tmp_path / "a.arrow.gz", gzip.compress((tmp_path / "a").read_bytes()))).column("n") == [
        1,
        2,
    ]


def test_an_empty_batch_with_a_union_is_passed_over(tmp_path):
    def batch(codes, numbers, texts):
        parts = [pa.array(numbers, pa.int64()), pa.array(texts, pa.string())]
        return pa.record_batch({"u": pa.UnionArray.from_sparse(pa.array(codes, pa.int8()), parts)})

    with pa.ipc.new_stream(tmp_path / "a.arrow", batch([], [], []).schema) as writer:
        writer.write_batch(batch([], [], []))
        writer.write_batch(batch([0, 1], [1, 2], ["a", "b"]))
    assert read(tmp_path).column("u") == [1, "b"]


def test_sparks_timestamps_keep_both_far_years_and_nanoseconds(tmp_path):
    far = [dt.datetime(9999, 12, 31), None, dt.datetime(1, 1, 1), dt.datetime(2024, 1, 31)]
    columns = {
        "far": far,
        "fine": pa.array([1] * 4, pa.timestamp("ns")),
        "deep": [[{"at": at}] for at in far],
    }
    pq.write_table(
        pa.table(columns), tmp_path / "a.pq", use_deprecated_int96_timestamps=True, store_schema=False
    )
    expected = [{"far": at, "fine": np.datetime64(1, "ns"), "deep": [{"at": at}]} for at in far]
    assert same(read(tmp_path).clean, expected)


def test_a_page_that_fails_its_checksum_is_reported(tmp_path):
    path = tmp_path / "a.parquet"
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"text": ["sound"]}), path, **options)
    assert "CRC" in read(put(path, path.read_bytes().replace(b"sound", b"round"))).bad[0][1]


def test_arrays_have_the_stored_dtype_wherever_no_null_is_in_the_way(saved):
    columns = {
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float16(), 2)),
        "ragged": pa.array([[1], [], [2, 3]], pa.large_list(pa.uint16())),
        "gaps": pa.array([[1, None], None, [2]], pa.list_(pa.int8())),
        "deep": pa.array([{"x": [[1]]}] * 3, pa.struct([("x", pa.list_(pa.list_(pa.int32())))])),
        "words": [["a"]] * 3,
    }
    reading = read(saved(columns), arrays=True)
    assert reading.column("gaps")[:2] == [[1, None], None] and reading.notes == []
    assert same(
        reading.clean[2],
        {
            "fixed": np.array([5, 6], np.float16),
            "ragged": np.array([2, 3], np.uint16),
            "gaps": np.array([2], np.int8),
            "deep": {"x": [np.array([1], np.int32)]},
            "words": ["a"],
        },
    )


def test_partition_folders_are_columns(tmp_path):
    rows = [{"n": 1, "year": 2023, "code": "007"}, {"n": 2, "year": 2024, "code": "12"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, ["year", "code"])
    assert same(read(tmp_path).clean, rows)


@pytest.mark.parametrize(
    ("group_rows", "columns", "share"), [(10, None, 1.3), (500, None, 1.3), (500, ["n"], 0.3)]
)
def test_a_remote_file_is_downloaded_about_once(s3, proxy, group_rows, columns, share):
    random = np.random.default_rng(0)
    table = pa.table({"n": range(1000), "blob": [random.bytes(2000) for _ in range(1000)]})
    pq.write_table(table, sink := pa.BufferOutputStream(), group_rows, write_statistics=False)
    Store(s3.url, s3.options).write("a.parquet", data := sink.getvalue().to_pybytes())
    reading = read(f"{s3.url}/a.parquet", storage_options=proxy.options, columns=columns)
    assert reading.column("n") == list(range(1000))
    assert proxy.bytes_served < share * len(data) and proxy.requests < 20
