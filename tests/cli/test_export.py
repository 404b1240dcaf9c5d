"""`streamfmt export`: destinations, and the round trip with `convert`."""

import gzip
import io
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import zstandard

from streamfmt import catalog
from streamfmt.storage.store import Store
from testbed.servers import Place
from tests.support.folders import files, flip, numbered, read, run, store_of, write
from tests.support.raw_input import picture, put

RECORDS = [
    {"id": 1, "text": "naïve\n\u2028 😀", "score": 0.1, "tags": ["a"], "meta": {"ok": True, "n": [1, 2]}},
    {"id": 2**70, "text": "", "score": 1, "tags": [], "meta": None},
    {"id": -3, "late": 1e300},
]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def start(*arguments):
    command = [sys.executable, "-m", "cli.main", "export", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=Path(__file__).parents[2]
    )


def test_converted_json_lines_come_back_byte_for_byte(tmp_path):
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
    (tmp_path / "in.jsonl").write_text(text := text.replace("\u2028", "\\u2028"))
    run("convert", tmp_path / "in.jsonl", tmp_path / "data", "--workers", 0)
    result = run("export", tmp_path / "data")
    assert (result.stdout, result.stderr) == (text, "")


def test_images_and_their_classes_go_through_parquet_and_back(tmp_path):
    for shade, name in enumerate(["cat/1.png", "cat/2.png", "dog/1.png"]):
        put(tmp_path / "photos" / name, picture(shade))
    run("convert", tmp_path / "photos", tmp_path / "first", "--workers", 0)
    assert run("export", tmp_path / "first", tmp_path / "photos.parquet").stderr == ""
    run("convert", tmp_path / "photos.parquet", tmp_path / "second", "--workers", 0)
    assert read(tmp_path / "second") == read(tmp_path / "first")
    assert catalog.open_root(Store(tmp_path / "second")).metadata == {"classes": ["cat", "dog"]}


@pytest.mark.parametrize(
    ("name", "unpack"),
    [
        ("out.JSONL", bytes),
        ("new/folder/out[1].jsonl.gz", gzip.decompress),
        ("out.ndjson.zst", lambda data: zstandard.ZstdDecompressor().decompressobj().decompress(data)),
    ],
)
def test_the_name_decides_the_compression(place, name, unpack):
    write(place, numbered(0, 50), chunk_size=20)
    assert run("export", place, f"{place.url}/{name}").stdout.startswith("Wrote 50 samples to ")
    assert lines(unpack(store_of(place).read(name))) == numbered(0, 50)
    assert not [name for name in files(place) if name.endswith(".tmp")]


def test_columns_version_and_format(tmp_path):
    write(write(tmp_path, numbered(0, 2)), numbered(2, 4), "append")
    run("export", tmp_path, tmp_path / "out", "--format", "parquet", "--columns", "id", "--version", 1)
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"id": 0}, {"id": 1}]


def test_a_web_server_can_be_exported_to_s3(http_server, s3):
    write(http_server.root, numbered(0, 5))
    run("export", http_server.url, Place(f"{s3.url}/out.parquet", s3.options))
    assert pq.read_table(io.BytesIO(store_of(s3).read("out.parquet"))).to_pylist() == numbered(0, 5)


def test_a_file_is_replaced_only_on_request(place):
    store = store_of(write(place, [1]))
    store.write("out.jsonl", b"mine")
    assert "--overwrite" in run("export", place, f"{place.url}/out.jsonl", status=1).stderr
    assert store.read("out.jsonl") == b"mine"
    run("export", place, f"{place.url}/out.jsonl", "--overwrite")
    assert store.read("out.jsonl") == b"1\n"


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.parquet"])
def test_a_failure_halfway_leaves_the_old_file_and_no_other(place, name):
    store = store_of(write(place, range(10_000), chunk_size=5000))
    store.write(name, b"mine")
    before = files(place)
    flip(place, chunk := catalog.read_contents(store, catalog.open_root(store)).files()[-1])
    assert chunk in run("export", place, f"{place.url}/{name}", "--overwrite", status=1).stderr
    assert (store.read(name), files(place)) == (b"mine", before)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["out.csv"], "give --format"),
        (["out.parquet.gz"], "compressed inside"),
        (["chunks", "--format", "jsonl", "--overwrite"], "is a folder"),
        (["index.json/out.jsonl"], "Could not write"),
        (["out.jsonl", "--columns", "nothing"], "no column 'nothing'"),
    ],
)
def test_mistakes_get_one_message_and_leave_no_file(tmp_path, arguments, words):
    before = files(write(tmp_path, numbered(0, 1)))
    (message,) = run(
        "export", tmp_path, tmp_path / arguments[0], *arguments[1:], status=1
    ).stderr.splitlines()
    assert words in message
    assert files(tmp_path) == before


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    message = run("export", write(tmp_path, [1]), tmp_path / "out.parquet", status=1).stderr
    assert 'pip install ".[arrow]"' in message


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    with start(write(tmp_path, numbered(0, 20_000))) as process:
        assert json.loads(process.stdout.readline())["id"] == 0
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_ctrl_c_leaves_no_file(tmp_path, s3, proxy):
    write(s3, numbered(0, 10))
    reached = threading.Event()
    proxy.fault = lambda request: (reached.set() or "stall") if "/chunks/" in request.path else None
    with start(
        s3.url, tmp_path / "out.jsonl", "--storage-option", f"endpoint_url={proxy.endpoint}"
    ) as process:
        assert reached.wait(120)
        assert len(files(tmp_path)) == 1
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == b"Interrupted."
    assert (process.returncode, files(tmp_path)) == (130, [])
