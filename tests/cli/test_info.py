"""`streamfmt info`, and what every command that reads a dataset has in common."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from streamfmt.writing.prune import prune
from testbed.servers import Place
from tests.support.folders import files, flip, numbered, run, store_of, write

SAMPLES = [
    {"label": 1, "pixels": np.zeros((2, 3), np.uint8), "tokens": [1, 2, 3], "note": "a"},
    {"label": 0, "pixels": np.ones((2, 3), np.uint8), "tokens": [4], "note": None},
    {"label": 1, "pixels": np.ones((2, 3), np.uint8), "tokens": []},
]


def info(*arguments):
    return json.loads(run("info", *arguments, "--json").stdout)


def words(*arguments):
    return [" ".join(line.split()) for line in run("info", *arguments).stdout.splitlines()]


def test_json_describes_columns_sizes_and_metadata(place):
    summary = info(write(place, SAMPLES, chunk_size=2, metadata={"classes": ["no", "yes"]}))
    assert (summary["samples"], summary["chunks"], summary["version"]) == (3, 2, 1)
    assert summary["metadata"] == {"classes": ["no", "yes"]}
    assert summary["stored_bytes"] == sum(entry.size for entry in store_of(place).list("chunks"))
    keys = ("name", "types", "shape", "missing", "elements", "raw_bytes")
    assert [[column[key] for key in keys] for column in summary["columns"]] == [
        ["label", {"int": 3}, [], 0, None, 24],
        ["pixels", {"array[uint8]": 3}, [2, 3], 0, None, 18],
        ["tokens", {"list[int]": 3}, [None], 0, 4, 16],
        ["note", {"str": 1, "none": 1}, None, 1, None, 1],
    ]


def test_the_table_says_the_same(tmp_path):
    lines = words(write(tmp_path, SAMPLES, compression=None, metadata={"classes": ["no", "yes"]}))
    assert "Samples 3" in lines
    assert "pixels array[uint8] (2, 3) 0 18 B 18 B" in lines
    assert "tokens list[int] (?), 4 in all 0 16 B 16 B" in lines
    assert "note str (1), none (1) 1 1 B 1 B" in lines
    assert 'classes ["no", "yes"]' in lines


@pytest.mark.parametrize(
    ("samples", "line"),
    [([], "Samples 0"), ([1, 2], "Samples 2 (2 values)"), ([(1, 2), {}], "Samples 2 (1 tuple, 1 dict)")],
)
def test_samples_that_are_no_dicts(tmp_path, samples, line):
    assert line in words(write(tmp_path, samples))


def test_a_name_cannot_steer_the_terminal(tmp_path):
    shown = run("info", write(tmp_path, [{"a\x1b[2J\n\ud800": 1}], metadata={"\x07": "\x9b"})).stdout
    assert r"a\x1b[2J\n\ud800" in shown
    assert shown.replace("\n", "").isprintable()


def test_it_reads_no_chunk(s3, proxy):
    write(s3, numbered(0, 20))
    assert info(Place(s3.url, proxy.options))["samples"] == 20
    assert not [request for request in proxy.log if "chunks" in request.path]


def test_versions_are_listed_on_disk_and_on_a_web_server(http_server):
    for _ in range(14):
        write(http_server.root, [0], "append")
    prune(store_of(http_server.root), 0, keep_versions=12)
    for url in (http_server.root, http_server.url):
        summary = info(url, "--version", 5)
        assert summary["samples"] == 5
        assert [(v["version"], v["samples"]) for v in summary["versions"]] == [(n, n) for n in range(3, 15)]
    assert "and 2 earlier versions, which --json lists" in words(http_server.root)


def test_an_unreadable_older_version_is_marked(tmp_path):
    flip(write(write(tmp_path, [1]), [2], "append"), "versions/00000001.json")
    assert "damaged" in info(tmp_path)["versions"][0]["error"]
    assert "1 unreadable" in words(tmp_path)


@pytest.mark.parametrize("command", ["info", "head", "verify", "export", "prune"])
def test_a_wrong_path_gets_one_message(tmp_path, command):
    (tmp_path / "file.jsonl").write_text("{}")
    (tmp_path / "index.json").write_text('{"shards": []}')
    for path, cause in [
        ("absent", "no dataset"),
        ("file.jsonl", "not a folder|no dataset"),
        ("", "not a streamfmt"),
    ]:
        (message,) = run(command, tmp_path / path, status=1).stderr.splitlines()
        assert re.match(f"Error: .*({cause})", message)
    assert sorted(files(tmp_path)) == ["file.jsonl", "index.json"]


@pytest.mark.parametrize("command", ["info", "head", "verify", "export"])
def test_an_absent_version_is_named(tmp_path, command):
    assert "has no version 7" in run(command, write(tmp_path, [1]), "--version", 7, status=1).stderr


def test_no_command_loads_torch_or_s3fs(tmp_path):
    data = str(write(tmp_path / "data", SAMPLES))
    commands = [[name, data] for name in ("info", "head", "verify", "prune")]
    commands += [["merge", data, f"{data}2"], ["export", data, f"{data}.parquet"]]
    script = f"""
import sys
from cli.main import main
for command in {commands}:
    main(command, standalone_mode=False)
assert not {{"torch", "s3fs"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
