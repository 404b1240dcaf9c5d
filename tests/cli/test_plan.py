"""`streamfmt plan` foretells what the loader does."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.datasets import planning
from streamfmt.format import contents
from streamfmt.format.index import NEWEST_PATH, pack_index, parse_root
from streamfmt.reading import StoredTable
from tests.datasets.stock import documents
from tests.support.folders import run, store_of, write


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("plan")
    return [write(root / name, documents(count), chunk_size=16) for name, count in (("a", 103), ("b", 500))]


def plan(*arguments):
    return json.loads(run("plan", *arguments, "--json").stdout)


def repeated(folder, samples, blocks):
    """Write the index of a dataset that has one block of these samples many times, and no chunk."""
    store = store_of(write(folder, samples))
    part = StoredTable(store).contents
    for _ in range(round(np.log10(blocks))):
        part = contents.join([part] * 10)
    shutil.rmtree(folder / "chunks")
    one_chunk = replace(part, chunks=part.chunks[:1]).in_chunk(part.chunk_name(0))
    root, table = pack_index(one_chunk, 1, {}, "2026-01-01T00:00:00Z", "0" * 32)
    store.write(parse_root(root).table_path, table)
    store.write(NEWEST_PATH, root)
    return folder


CASES = {
    "one dataset": ("", lambda a, b: a, {}),
    "in order": ("--no-shuffle --pad-last", lambda a, b: a, {"shuffle": False, "pad_last": True}),
    "cycled": ("--epoch-size 1e3", lambda a, b: sf.CombinedStreamingDataset([a], None, 1000), {}),
    "by length": (
        "B --run-length 30 --seed -4 --shuffle-blocks 64",
        lambda a, b: sf.CombinedStreamingDataset([a, b], run_length=30),
        {"seed": -4, "shuffle_blocks": 64},
    ),
    "schedule": (
        "B --weights 0.3,0.7 --weights 9e2:2/3,1/3 --epoch-size all_exhausted --drop-last",
        lambda a, b: sf.CombinedStreamingDataset([a, b], {0: [0.3, 0.7], 900: [2, 1]}, "all_exhausted"),
        {"drop_last": True},
    ),
    "packed": (
        "B --weights 1,1 --seq-len 7 --keep-end",
        lambda a, b: sf.CombinedStreamingDataset([own.pack(7, drop_last=False) for own in (a, b)], [1, 1]),
        {},
    ),
}


@pytest.mark.parametrize(("words", "make", "options"), CASES.values(), ids=CASES)
def test_the_steps_and_their_samples_are_the_loaders(folders, words, make, options):
    data = make(*map(sf.StreamingDataset, folders))
    options = {"shuffle": True, "world_size": 6, "ranks_per_node": 2, **options}
    loaders = [sf.StreamingDataLoader(data, 5, rank=rank, **options) for rank in range(6)]
    given = [folders[1] if word == "B" else word for word in words.split()]
    given += ["--batch-size", 5, "--nodes", 3, "--ranks-per-node", 2, "--epoch", 1]
    for step in (2, -1):
        planned = plan(folders[0], *given, "--step", step)
        assert (planned["steps"], planned["epoch_size"]) == (len(loaders[0]), len(data))
        for loader, batch in zip(loaders, planned["batches"], strict=True):
            mixed = isinstance(data, sf.CombinedStreamingDataset)
            listed = list(zip(batch["sources"], batch["indices"])) if mixed else batch["indices"]
            assert listed == loader.indices_at(step, epoch=1)
    assert planned["repeated"] == sum(batch["padding"] for batch in planned["batches"])
    assert planned["dropped"] == (len(data) % 30 if "drop_last" in options else 0)


def test_passes_follow_the_schedule(folders):
    given = [*folders, "--weights", "1,0", "--weights", "1030:1,1", "--epoch-size", 1030, "--epoch", 1]
    names = ("samples_in_epoch", "passes_in_epoch", "passes_by_its_end")
    assert [[s[name] for name in names] for s in plan(*given)["sources"]] == [[515, 5, 15], [515, 1.03, 1.03]]
    in_order = plan(*given, "--no-shuffle")["sources"]
    assert [[source[name] for name in names] for source in in_order] == [[1030, 10, 20], [0, 0, 0]]


def test_the_text_gives_the_steps_the_passes_and_a_ranks_batch(folders):
    given = [*folders, "--weights", "1,1", "--batch-size", 4, "--nodes", 2, "--step", -1, "--rank", 1]
    lines = [" ".join(line.split()) for line in run("plan", *given).stdout.splitlines()]
    [batch] = plan(*given)["batches"]
    pairs = " ".join(f"{source}:{index}" for source, index in zip(batch["sources"], batch["indices"]))
    assert "Steps 76 (the last has batches of 2; 1 sample repeated)" in lines
    assert any(line.startswith(f"1 {folders[1]} 500 ") and line.endswith(" 0.60 0.60") for line in lines)
    assert lines[-1] == f"Rank 1: {pairs} (repeats: the last 1)"
    assert "--shuffle-blocks 512" in run("plan", folders[0], "--nodes", 32).stdout


def test_an_empty_dataset_has_no_steps(tmp_path):
    folder = write(tmp_path / "d", [])
    assert [plan(folder, "--nodes", 2)[name] for name in ("steps", "download_bytes", "dropped")] == [0, 0, 0]
    assert "outside an epoch of 0 steps" in run("plan", folder, "--step", 0, status=1).output


@pytest.fixture(scope="module")
def remote(s3_server):
    generator = np.random.default_rng(0)
    return write(s3_server.place(), ({"x": generator.bytes(3000), "id": n} for n in range(192)), chunk_size=8)


@pytest.mark.parametrize(
    ("words", "columns", "shuffle"),
    [("", None, True), ("--no-shuffle", None, False), ("--columns id", ["id"], True)],
)
def test_the_download_is_what_the_nodes_fetch(remote, proxy, tmp_path, words, columns, shuffle):
    fetched = []
    for node in range(2):
        ds = sf.StreamingDataset(
            remote.url, columns, cache_dir=tmp_path / str(node), storage_options=proxy.options
        )
        proxy.reset()
        list(sf.StreamingDataLoader(ds, 16, shuffle, shuffle_blocks=32, rank=node, world_size=2))
        fetched.append(proxy.bytes_served)
    planned = plan(remote, "--nodes", 2, "--batch-size", 16, "--shuffle-blocks", 32, *words.split())
    assert planned["download_bytes"] == pytest.approx(sum(fetched), rel=0.05)
    assert planned["download_bytes_per_node"] == pytest.approx(max(fetched), rel=0.05)
    assert 0 < planned["cache_bytes_per_node"] <= planned["download_bytes_per_node"]


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        (1000, ""),
        (1000, "--nodes 3"),
        (1000, "--nodes 3 --no-shuffle"),
        (1000, "--nodes 2 --epoch-size 30000"),
        (100, "--nodes 4 --epoch-size 200000"),
    ],
)
def test_a_sample_of_the_steps_tells_what_all_of_them_do(tmp_path, monkeypatch, blocks, words):
    folder = repeated(tmp_path / "d", [np.random.default_rng(n).bytes(2000) for n in range(100)], blocks)
    given = [folder, "--shuffle-blocks", 32, *words.split()]
    played = plan(*given)
    monkeypatch.setattr(planning, "_MOST_ROWS", 2000)
    sampled = plan(*given)
    for name in ("download_bytes", "download_bytes_per_node", "cache_bytes_per_node"):
        assert sampled[name] == pytest.approx(played[name], rel=0.1)


def test_a_billion_samples_are_planned_from_the_index_without_torch(tmp_path):
    folder = repeated(tmp_path / "d", range(10_000), 100_000)
    script = (
        "import sys; from cli.main import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 's3fs'} & set(sys.modules)"
    )
    options = ["--nodes", "4", "--ranks-per-node", "8", "--step", "400000", "--rank", "9", "--json"]
    command = [sys.executable, "-c", script, "plan", str(folder), *options]
    planned = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    loader = sf.StreamingDataLoader(
        sf.StreamingDataset(folder), 64, True, rank=9, world_size=32, ranks_per_node=8
    )
    assert (planned["epoch_size"], planned["steps"]) == (10**9, 488_282)
    assert planned["batches"][0]["indices"] == loader.indices_at(400_000)
    assert planned["download_bytes"] == pytest.approx(planned["sources"][0]["stored_bytes"], rel=0.05)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--weights 1,x", 2, "'1,x' is not a list of numbers"),
        ("--weights 1/0", 2, "'1/0' is not a list of numbers"),
        ("--weights 1 --weights 2", 2, "two lists for sample 0"),
        ("--weights 1,2", 1, "2 numbers for 1 sources"),
        ("--weights nan", 1, "weight nan"),
        ("--epoch-size all", 1, "'all_exhausted'"),
        ("--seq-len 8 --pack-column text", 1, "no column 'text'"),
        ("--pack-column tokens", 2, "--pack-column needs --seq-len"),
        ("--rank 0", 2, "--rank needs --step"),
        ("--step 0 --rank 1", 2, "--rank 1 is outside a cluster of 1 rank"),
        ("--step 5", 1, "it is step 1 of epoch 2"),
        ("--drop-last --pad-last", 2, "exclude each other"),
        ("--nodes 0", 2, "--nodes"),
        ("absent", 1, "There is no dataset at"),
    ],
)
def test_a_mistake_gets_one_message(folders, words, status, message):
    assert message in run("plan", folders[0], *words.split(), status=status).output
