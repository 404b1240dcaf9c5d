"""A dataset as a stream of Arrow batches, for pandas, Polars and DuckDB."""

import datetime as dt
import decimal

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import UnsupportedValueError
from testbed.remote import Remote
from tests.datasets.stock import VIEWS, dataset, documents, plain

pa = pytest.importorskip("pyarrow")


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_gives_its_samples(tmp_path, name):
    view = VIEWS[name](dataset(tmp_path, documents(90), block_bytes=200))
    reader = view.to_arrow()
    assert isinstance(reader, pa.RecordBatchReader)
    assert reader.read_all().to_pylist() == plain(list(view))


def test_each_column_has_one_type_that_holds_all_its_values(tmp_path):
    samples = [
        {
            "flag": n == 1,
            "half": np.float16(n),
            "matrix": np.full((2, 3), n, "u1"),
            "narrow": torch.full((2,), n, dtype=torch.bfloat16),
            "ragged": np.arange(n, dtype="f4"),
            "text": "ä" * n,
            "number": [1, 2, 2.5][n],
            "nested": {"a": [n], "b": None if n < 2 else "late"},
            "day": dt.date(2020, 1, 1 + n),
            "price": decimal.Decimal(n) / 4,
            "maybe": n or None,
        }
        for n in range(3)
    ]
    samples[2]["rare"] = b"x"
    table = pa.table(dataset(tmp_path, samples, chunk_size=1))
    assert table.to_pylist() == [{"rare": None, **own} for own in plain(samples)]
    assert table.schema.field("matrix").type == pa.list_(pa.list_(pa.uint8(), 3), 2)
    assert table.schema.field("ragged").type == pa.list_(pa.float32())
    assert table.schema.field("number").type == pa.float64()


def test_images_stay_files_and_other_samples_get_column_names(tmp_path):
    image = sf.Image(pytest.importorskip("PIL.Image").new("L", (2, 2)), format="jpeg")
    pairs = dataset(tmp_path / "pairs", [(image, [image])])
    stored = {"bytes": image.data, "path": None}
    assert pa.table(pairs).to_pylist() == [{"0": stored, "1": [stored]}]
    named = dataset(tmp_path / "named", [{"image": image, "n": 1}]).map({"n": str})
    assert pa.table(named).to_pylist() == [{"image": stored, "n": "1"}]
    assert pa.table(pairs.map(lambda pair: pair[0].size[0])).to_pylist() == [{"value": 2}]
    assert pa.table(dataset(tmp_path / "bare", [1, 2])[:0]).schema == pa.schema([("value", pa.int64())])
    assert pa.table(dataset(tmp_path / "empty", [])).num_rows == 0


def test_text_that_is_not_unicode_names_its_column(tmp_path):
    with pytest.raises(UnsupportedValueError, match="Arrow cannot hold the column 'text'"):
        dataset(tmp_path, [{"text": "\ud800"}]).to_arrow().read_all()


def test_nothing_is_read_before_the_first_batch_is_asked_for(s3, proxy):
    ds = Remote.write(s3, 100).open(proxy)
    proxy.reset()
    reader = ds.to_arrow()
    assert (reader.schema.names, proxy.requests) == (["id", "data"], 0)
    assert 0 < reader.read_next_batch().num_rows < 100


def test_pandas_polars_and_duckdb_take_a_dataset_as_it_is(tmp_path):
    pandas, polars, duckdb = map(pytest.importorskip, ("pandas", "polars", "duckdb"))
    samples = [{"id": n, "text": f"{n % 3}"} for n in range(500)]
    ds = dataset(tmp_path, samples, block_bytes=500)
    assert (
        ds.to_arrow().read_pandas().to_dict("records") == pandas.DataFrame(ds).to_dict("records") == samples
    )
    assert polars.DataFrame(ds).to_dicts() == samples
    assert duckdb.sql("select count(*), sum(id) from ds where text = '1'").fetchall() == [(167, 41750)]
    assert duckdb.sql("select count(*) from ds a join ds b using (id)").fetchall() == [(500,)]


def test_bfloat16_tensors_of_one_shape_are_fixed_size_lists(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"latent": torch.ones(2, 3).bfloat16(), "score": torch.ones(2).bfloat16()})
    table = sf.StreamingDataset(tmp_path).to_arrow().read_all()
    assert table.schema.types == [pa.list_(pa.float32(), 3), pa.float32()]
    assert table.to_pylist() == [{"latent": [1, 1, 1], "score": 1}] * 2
