"""Whatever is wrong with another format's files is told with the file's name, and none is written to."""

import json
import os
import random
import shlex
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfmt as sf
from streamfmt.errors import CorruptDataError, InputError, NotFoundError, OptionError
from testbed.fuzz.foreign import FOREIGN_TARGETS
from tests.converting.made import make
from tests.sources.mds import make_shards
from tests.support import foreign
from tests.support.foreign import first_tokens, shard_files
from tests.support.raw_input import convert, put


def test_a_file_that_is_cut_is_refused_at_the_start(folder):
    file = shard_files(folder)[2]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CorruptDataError, match=file.name):
        sf.StreamingDataset(folder)


def test_a_file_that_the_index_lists_must_be_there(folder):
    file = shard_files(folder)[2]
    file.unlink()
    if folder.name == "parquet":  # no index lists its files
        assert len(sf.StreamingDataset(folder)) == 48
    else:
        with pytest.raises(NotFoundError, match=file.name):
            sf.StreamingDataset(folder)


@pytest.mark.parametrize("change", ["deleted", "cut", "replaced"])
def test_a_file_that_changes_under_a_reader_is_an_error(folder, change):
    dataset, file = sf.StreamingDataset(folder), shard_files(folder)[2]
    data, before = file.read_bytes(), file.stat().st_mtime_ns
    file.unlink()
    if change != "deleted":
        file.write_bytes(data[:50] if change == "cut" else data)
        os.utime(file, ns=(before + 10**9,) * 2)
    with pytest.raises(NotFoundError if change == "deleted" else CorruptDataError, match=file.name):
        list(sf.StreamingDataLoader(dataset, 8))
    assert first_tokens(dataset[:12]) == list(range(12))


def test_data_that_is_written_anew_is_read_anew(folder, documents):
    assert first_tokens(sf.StreamingDataset(folder)) == list(range(60))
    shutil.rmtree(folder)
    foreign.write(folder.name, folder, [np.append(own[:1] + 1, own[1:]) for own in documents], 12)
    assert first_tokens(sf.StreamingDataset(folder)) == list(range(1, 61))


def test_the_source_is_never_written_to(folder):
    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.iterdir())}

    before, dataset = state(), sf.StreamingDataset(folder)
    assert len(list(sf.StreamingDataLoader(dataset.pack(8), 4, shuffle=True))) > 1
    assert state() == before


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


def test_the_checksums_of_mds_and_parquet_are_used(documents, tmp_path):
    flip(shard_files(foreign.write("mds-zstd", tmp_path / "mds", documents, 12))[2], -20)
    with pytest.raises(CorruptDataError, match=r"part-00002.*sha1"):
        list(sf.StreamingDataset("mds"))
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"x": range(100)}), "a.parquet", **options)
    flip(Path("a.parquet"), 400)
    with pytest.raises(CorruptDataError, match=r"a\.parquet.*CRC"):
        list(sf.StreamingDataset("a.parquet"))


@pytest.mark.filterwarnings("error")
def test_a_damaged_cache_changes_no_sample(documents, tmp_path, fresh_cache):
    folder = foreign.write("parquet", tmp_path / "in", documents, 12)
    list(sf.StreamingDataset(folder))
    for file in fresh_cache.glob("*/*-*"):
        flip(file, -1)
    assert foreign.plain([sample["tokens"] for sample in sf.StreamingDataset(folder)]) == foreign.plain(
        documents
    )


def test_files_of_different_schemas_are_told_and_read_as_they_are():
    pq.write_table(pa.table({"x": [1], "y": [1], "z": ["a"]}), put(Path("in/a.parquet"), ""))
    pq.write_table(pa.table({"z": pa.array(["b"], pa.large_string()), "x": ["one"]}), "in/b.parquet")
    with pytest.warns(sf.StreamfmtWarning, match=r"in/b\.parquet") as caught:
        dataset = sf.StreamingDataset("in")
    assert [str(warning.message)[:14] for warning in caught] == ["The column 'x'", "The column 'y'"]
    assert list(dataset) == [{"x": 1, "y": 1, "z": "a"}, {"x": "one", "z": "b"}]
    assert list(sf.StreamingDataLoader(dataset, 2)) == [{"x": [1, "one"], "y": [1, None], "z": ["a", "b"]}]
    with warnings.catch_warnings(action="error"):
        assert len(sf.StreamingDataset("in", ["z"])) == 2


def test_a_value_that_cannot_be_read_spoils_only_its_row():
    images = [{"bytes": None, "path": "elsewhere.jpg"}, None]
    pq.write_table(pa.table({"x": [0, 1], "image": images}), "a.parquet")
    dataset = sf.StreamingDataset("a.parquet")
    with pytest.raises(CorruptDataError, match=r"Sample 0 .*a\.parquet.*'image'.*elsewhere\.jpg"):
        dataset[0]
    assert dataset[1] == {"x": 1, "image": None}


def test_a_pickled_field_is_kept_as_bytes():
    with pytest.warns(sf.StreamfmtWarning, match=r"shard\.00000\.mds.*'thing' is pickled"):
        assert b"unpickled" in sf.StreamingDataset(make_shards.FOLDER / "pickled")[0]["thing"]
    index = Path(shutil.copytree(make.FOLDER / "rich", "lit")) / "index.json"
    index.write_text(index.read_text().replace('"bytes", "no_header', '"pickle", "no_header'))
    with pytest.warns(sf.StreamfmtWarning, match=r"index\.json.*'blob'.*'pickle'"):
        assert sf.StreamingDataset("lit")[0]["blob"] == b"\0"
    assert not Path("unpickled").exists()


def test_encrypted_chunks_are_refused():
    index = Path(shutil.copytree(make.FOLDER / "rich", "lit")) / "index.json"
    fields = json.loads(index.read_text())
    fields["config"]["encryption"] = {"algorithm": "fernet", "level": "sample"}
    index.write_text(json.dumps(fields))
    with pytest.raises(InputError, match=r"lit/index\.json.*encrypted"):
        sf.StreamingDataset("lit")


@pytest.mark.parametrize("plain_footer", [False, True])
def test_encrypted_parquet_is_refused(plain_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    settings = encryption.EncryptionConfiguration(
        "k", column_keys={"k": ["x"]}, plaintext_footer=plain_footer
    )
    factory = encryption.CryptoFactory(lambda connection: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(pa.table({"x": [1], "y": [2]}), "a.parquet", encryption_properties=properties)
    with pytest.raises(InputError, match=r"a\.parquet is encrypted"):
        sf.StreamingDataset("a.parquet")


@pytest.mark.parametrize("source", ["my data", "my data/a.jsonl", "my data/*.jsonl"])
def test_a_format_with_no_index_is_given_the_command_that_converts_it(source):
    put(Path("my data/a.jsonl"), '{"x": 1}\n')
    with pytest.raises(sf.StreamfmtError, match=r"a\.jsonl has no index") as caught:
        sf.StreamingDataset(source)
    convert(*shlex.split(str(caught.value).partition("streamfmt convert")[2]))
    assert list(sf.StreamingDataset("NEW_FOLDER")) == [{"x": 1}]


def test_what_is_no_data_of_another_format_keeps_its_own_error(documents, tmp_path):
    with sf.Writer("own") as writer:
        writer.write(1)
    with pytest.raises(NotFoundError, match="no version 2"):
        sf.StreamingDataset("own", version=2)
    put(Path(f"unfinished/runs/{'0' * 32}.json"), "{}")
    with pytest.raises(NotFoundError, match="its writer has not finished"):
        sf.StreamingDataset("unfinished")
    with pytest.raises(OptionError, match="CombinedStreamingDataset"):
        sf.StreamingDataset(["own", "own"])
    with pytest.raises(NotFoundError, match=r"No files found at \*\.parquet|\*\.parquet"):
        sf.StreamingDataset("*.parquet")
    with pytest.raises(OptionError, match="no versions"):
        sf.StreamingDataset(foreign.write("mds", tmp_path / "in", documents, 60), version=2)


@pytest.mark.parametrize("name", FOREIGN_TARGETS)
def test_a_seeded_fuzz_run_finds_nothing(name, tmp_path):
    target, rng = FOREIGN_TARGETS[name](tmp_path), random.Random(0)
    assert target(target.seeds[0])
    accepted = sum(target(target.mutate(rng.choice(target.seeds), rng)) for _ in range(60))
    assert 0 < accepted < 60


def test_an_unfinished_dataset_is_not_taken_for_raw_files():
    put(Path("ours/chunks") / ("a" * 32), b"rows")
    with pytest.raises(NotFoundError, match=r"writer has not finished.*write the dataset again\.$"):
        sf.StreamingDataset("ours")
    put(Path("ours/runs") / f"{'b' * 32}.json", "{}")
    with pytest.raises(NotFoundError, match=r"writer has not finished.*resume=True"):
        sf.StreamingDataset("ours")


def test_the_folder_above_a_dataset_points_to_it():
    with sf.Writer("data/train") as writer:
        writer.write({"id": 1})
    with pytest.raises(NotFoundError, match=r"there is one at \S*data/train\. Give that"):
        sf.StreamingDataset("data")


def write_arrow_chunk(rows, compression=None):
    """Write plain dicts as litdata does: offsets that are all alike, and then an Arrow file."""
    table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table, 7)
    arrow, head = sink.getvalue().to_pybytes(), [len(rows), *[4 * (len(rows) + 2)] * (len(rows) + 1)]
    data = np.array(head, "<u4").tobytes() + arrow + len(arrow).to_bytes(4, "little") + b"LDARW01\0"
    leaf = {"type": None, "context": None, "children_spec": []}
    tree = {"type": "builtins.dict", "context": '["file", "id"]', "children_spec": [leaf] * 2}
    config = {"data_format": ["bytes", "int"], "data_spec": json.dumps([1, tree])}
    config["types"] = {"file": "bytes", "id": "int"}
    chunks = [{"chunk_bytes": len(data), "chunk_size": len(rows), "filename": "chunk-0-0.bin"}]
    put(Path("lit/index.json"), json.dumps({"chunks": chunks, "config": config}))
    return put(Path("lit/chunk-0-0.bin"), data)


@pytest.mark.parametrize(("compression", "last"), [(None, b""), (None, None), ("zstd", b"")])
def test_large_bytes_in_a_local_arrow_chunk_stay_there_if_they_can(compression, last):
    files = [*(random.Random(n).randbytes(9000 + n) for n in range(19)), last]
    rows = [{"file": file, "id": n} for n, file in enumerate(files)]
    write_arrow_chunk(rows, compression)
    dataset = sf.StreamingDataset("lit", cache_dir="cache")
    assert list(dataset) == rows
    assert [list(dataset[n].items()) for n in (8, 3)] == [list(rows[n].items()) for n in (8, 3)]
    cached = sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())
    assert (cached < 100_000) == (compression is None and last is not None)
    convert("lit", "ours", "--arrays")
    assert dataset.lengths("file").tolist() == sf.StreamingDataset("ours").lengths("file").tolist()


def test_an_arrow_chunk_that_is_cut_under_a_reader_is_named():
    file = write_arrow_chunk([{"file": bytes(9000), "id": n} for n in range(20)])
    read, unread = (sf.StreamingDataset("lit", cache_dir=name) for name in ("one", "other"))
    assert read[0]["id"] == 0
    os.truncate(file, 5000)
    for dataset in (read, unread):
        with pytest.raises(CorruptDataError, match=r"chunk-0-0\.bin has gone from"):
            dataset[19]


def test_litdata_without_its_index_or_under_another_format_is_told_so():
    write_arrow_chunk([{"file": b"", "id": 0}])
    with pytest.raises(CorruptDataError, match="if it is not parquet, leave out format="):
        sf.StreamingDataset("lit", format="parquet")
    os.remove("lit/index.json")
    with pytest.raises(NotFoundError, match=r"chunk-0-0\.bin is named as a chunk of litdata's.*index\.json"):
        sf.StreamingDataset("lit")
