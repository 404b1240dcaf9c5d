"""Writing by column stores the very bytes that writing row by row does."""

import datetime as dt
import random

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamfmt as sf
from streamfmt import catalog
from streamfmt.errors import StreamfmtWarning, UnsupportedValueError
from streamfmt.format.raw import RawBlock
from streamfmt.sources.formats.arrow_columns import encode_record_batch
from tests.support import raw_input
from tests.support.folders import files, store_of, write


def listed(make):
    return lambda rng, rows: [make(rng) for _ in range(rows)]


def numbers(dtype, *shape):
    return lambda rng, rows: np.array(rng.choices(range(200), k=rows * int(np.prod(shape))), dtype).reshape(
        rows, *shape
    )


COLUMNS = [
    *(numbers(dtype) for dtype in ("i8", ">i4", "f2", "c8", "?", "M8[s]", "U3", "S3", object)),
    numbers("u2", 300),
    numbers(">f4", 2, 3),
    numbers("u1", 0),
    numbers("U2", 2),
    lambda rng, rows: numbers("i4", 6)(rng, rows).T.copy().T[::-1, ::2],
    lambda rng, rows: torch.from_numpy(numbers("i8")(rng, rows)),
    lambda rng, rows: torch.from_numpy(numbers("f4", 3)(rng, rows)).bfloat16().requires_grad_(),
    lambda rng, rows: range(rows),
    listed(lambda rng: rng.choice([1, -5, 1, 2**63])),
    listed(lambda rng: rng.random()),
    listed(lambda rng: rng.random() < 0.5),
    listed(lambda rng: rng.choice(["", "é", "word " * 60, "\ud800"])),
    listed(lambda rng: rng.randbytes(rng.choice([0, 9000]))),
    listed(lambda rng: list(range(rng.randrange(99)))),
    listed(lambda rng: rng.choice([None, None, 1, True, 2.5, "a", {"b": [1]}, np.zeros(2)])),
]


def stored(place):
    """Return the files, which are named for their content, and what the root says of the samples."""
    root = catalog.find_newest(store_of(place))
    return files(place), root.fingerprint, list(root.columns.items()), root.forms


@pytest.mark.parametrize("seed", range(60))
def test_any_batches_among_single_rows_give_the_files_of_the_rows_alone(tmp_path, seed):
    rng = random.Random(seed)
    options = {
        "block_bytes": rng.choice([300, 5000, "2MiB"]),
        "chunk_size": rng.choice([None, None, 23]),
        "compression": rng.choice([None, "zstd"]),
    }
    samples = []
    with sf.Writer(tmp_path / "batches", **options) as writer:
        for _ in range(5):
            rows = rng.choice([0, 1, 9, 40])
            batch = {key: rng.choice(COLUMNS)(rng, rows) for key in rng.sample("abcd", rng.randint(1, 4))}
            samples += (own := [dict(zip(batch, values)) for values in zip(*batch.values())])
            if rng.random() < 0.75:
                writer.write_batch(batch)
            else:
                for sample in own:
                    writer.write(sample)
    write(tmp_path / "rows", samples, **options)
    assert stored(tmp_path / "batches") == stored(tmp_path / "rows")


def test_blocks_of_narrow_rows_end_at_the_format_s_limit_either_way(tmp_path):
    with sf.Writer(tmp_path / "batches") as writer:
        writer.write_batch({"n": range(70_000)})
    write(tmp_path / "rows", ({"n": n} for n in range(70_000)))
    assert stored(tmp_path / "batches") == stored(tmp_path / "rows")


def test_a_batch_may_be_changed_once_it_is_written(tmp_path):
    array, tensor = np.zeros((3, 2)), torch.zeros(3)
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"array": array, "tensor": tensor})
        array += 1
        tensor += 1
    assert not any(sample["array"].any() or sample["tensor"] for sample in sf.StreamingDataset(tmp_path))


@pytest.mark.parametrize("times", [1, 20])
def test_the_first_refused_row_is_named_whatever_its_column(tmp_path, times):
    with sf.Writer(tmp_path) as writer, pytest.raises(UnsupportedValueError, match="sample 1: key 'late'"):
        writer.write_batch({"early": [0, 1, object()] * times, "late": [0, object(), 2] * times})
    assert not len(sf.StreamingDataset(tmp_path))


def arrow_table(rng, rows=90):
    def column(kind, *choices, nulls):
        return pa.array([rng.choice([*choices, *[None] * nulls]) for _ in range(rows)], kind)

    kinds = [
        (pa.int8(), -3, 7),
        (pa.uint64(), 1, 2**63 - 1),
        (pa.uint64(), 1, 2**63),
        (pa.float32(), 0.1, float("nan")),
        (pa.float16(), np.float16(0.5)),
        (pa.bool_(), True, False),
        (pa.string(), "", "é" * 200),
        (pa.large_string(), ""),
        (pa.large_binary(), b"", bytes(9000)),
        (pa.binary(2), b"ab"),
        (pa.date32(), dt.date(2020, 1, 2)),
        (pa.timestamp("ns"), 1, 1000),
        (pa.list_(pa.int64()), [], [1, -(2**31)]),
        (pa.list_(pa.int64()), [], [2**31]),
        (pa.large_list(pa.uint16()), [1, 2], [None]),
        (pa.list_(pa.float32()), [], [0.1, 2]),
        (pa.list_(pa.float64(), 2), [0.1, 2]),
        (pa.list_(pa.list_(pa.int8())), [[1], []]),
        (pa.map_(pa.string(), pa.int8()), [("a", 1)]),
        (pa.struct({"a": pa.list_(pa.int8())}), {"a": [1]}),
        (pa.dictionary(pa.int8(), pa.string()), "x", "y"),
    ]
    columns = {f"{n}-{nulls}": column(*kind, nulls=nulls) for n, kind in enumerate(kinds) for nulls in (0, 1)}
    return pa.table({**columns, "null": pa.nulls(rows), "all null": pa.nulls(rows, pa.int8())})


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_convert_stores_tables_as_it_would_their_rows(tmp_path, suffix, arrays):
    table, source = arrow_table(random.Random(arrays)), tmp_path / f"in.{suffix}"
    if suffix == "parquet":  # which cannot read a fixed-size list that is null
        pq.write_table(table.drop_columns("16-1"), source, row_group_size=40)
    else:
        with pa.ipc.new_file(source, table.schema) as file:
            file.write_table(table, 40)
    raw_input.convert(source, tmp_path / "columns", "--block-bytes=100kB", *["--arrays"] * arrays)
    write(tmp_path / "rows", raw_input.read(source, arrays=arrays).clean, block_bytes="100kB")
    assert stored(tmp_path / "columns") == stored(tmp_path / "rows")


def test_a_slice_of_a_record_batch_is_encoded_as_its_own_rows():
    (batch,) = arrow_table(random.Random(0)).to_batches()
    sliced, whole = encode_record_batch(batch.slice(13, 50), {}, True), encode_record_batch(batch, {}, True)
    assert cells(sliced) == cells(whole.part(13, 63))


def cells(block: RawBlock):
    return {
        key: [(segment.types[tag], bytes(value)) for tag, value in zip(segment.tags, segment.values)]
        for key, segment in block.segments.items()
    }


@pytest.mark.parametrize("dtype", [">f4", [("id", "<i8"), ("name", "U3"), ("pair", "<f4", (2,))]])
def test_convert_stores_an_array_as_it_would_its_rows(tmp_path, dtype):
    np.save(source := tmp_path / "in.npy", np.arange(100).astype(dtype))
    raw_input.convert(source, tmp_path / "columns")
    write(tmp_path / "rows", raw_input.read(source).clean)
    assert stored(tmp_path / "columns") == stored(tmp_path / "rows")


def test_a_bad_value_in_a_table_costs_only_its_own_row(tmp_path):
    texts = pa.array([b"good", b"\xff", b"fine"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), source := tmp_path / "in.parquet")
    assert "row 2" in raw_input.refusal(source, tmp_path / "out")
    raw_input.convert(source, tmp_path / "out", "--on-error=skip")
    assert raw_input.samples(tmp_path / "out") == [{"text": "good"}, {"text": "fine"}]


@pytest.fixture
def photos(tmp_path):
    photo = sf.Image(PIL.Image.new("RGB", (8, 8)), format="jpeg")
    write(tmp_path / "photos", [{"images": [photo], "label": n} for n in range(3)])
    return tmp_path / "photos"


@pytest.mark.parametrize("way", ["write", "write_batch", "optimize"])
def test_rewriting_decoded_files_warns_once_and_the_advice_keeps_their_bytes(tmp_path, photos, way, recwarn):
    def rewrite(dataset):
        if way == "optimize":
            sf.optimize(dataset.__getitem__, range(3), tmp_path / "out", 0, mode="overwrite", progress=False)
        elif way == "write":
            write(tmp_path / "out", dataset, "overwrite", block_bytes=1)
        else:
            with sf.Writer(tmp_path / "out", "overwrite") as writer:
                writer.write_batch({key: [sample[key] for sample in dataset] for key in dataset[0]})
        return [str(warning.message) for warning in recwarn if warning.category is StreamfmtWarning]

    assert rewrite(sf.StreamingDataset(photos, decode=False)) == []
    assert sf.StreamingDataset(tmp_path / "out")[2]["images"][0].format == "JPEG"
    (message,) = rewrite(sf.StreamingDataset(photos))
    assert "decode=False" in message
