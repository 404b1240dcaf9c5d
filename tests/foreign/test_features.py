"""What works on our own data works on data that is read in place."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from streamfmt_cli.main import main

import streamfmt as sf
from streamfmt.errors import ColumnError, StateError
from tests.support import foreign
from tests.support.foreign import first_tokens, plain
from tests.support.loading import store
from tests.support.raw_input import picture


def firsts(batches):
    return [int(tokens[0]) for batch in batches for tokens in batch["tokens"]]


def test_views_and_columns(folder, documents):
    dataset = sf.StreamingDataset(folder)
    assert first_tokens(dataset[10:40:7]) == [10, 17, 24, 31, 38]
    assert first_tokens(dataset.select([59, 0, 59, 13])) == [59, 0, 59, 13]
    assert sorted(n for part in dataset.split([0.5, 0.5]) for n in first_tokens(part)) == list(range(60))
    long = dataset.filter(lambda sample: len(sample["tokens"]) > 30, ["tokens"])
    assert first_tokens(long) == [number for number, own in enumerate(documents) if len(own) > 30]
    assert dataset.lengths("tokens").tolist() == list(map(len, documents))
    assert first_tokens(pickle.loads(pickle.dumps(dataset))) == list(range(60))
    with pytest.raises(ColumnError, match="Did you mean 'tokens'"):
        sf.StreamingDataset(folder, ["token"])


@pytest.mark.parametrize("whole", [False, True])
def test_packing(folder, documents, whole):
    packed = sf.StreamingDataset(folder).pack(50, drop_last=False, whole=whole)
    real = "segment_ids" if whole else "attention_mask"
    tokens = np.concatenate([sequence["tokens"][sequence[real] > 0] for sequence in packed])
    arrange = np.sort if whole else np.asarray
    assert np.array_equal(arrange(tokens), arrange(np.concatenate(documents)))
    assert sum(len(batch["tokens"]) for batch in sf.StreamingDataLoader(packed, 4, shuffle=True)) == len(
        packed
    )


def test_batches_by_length_and_a_zip_with_our_own_data(folder, tmp_path):
    dataset = sf.StreamingDataset(folder).zip(store(tmp_path / "own", [{"odd": n % 2} for n in range(60)]))
    by_length = list(sf.StreamingDataLoader(dataset, length="tokens", max_batch_length=80, shuffle=True))
    assert sorted(firsts(by_length)) == list(range(60))
    assert all(len(batch["tokens"]) * max(map(len, batch["tokens"])) <= 80 for batch in by_length)
    for batch in sf.StreamingDataLoader(dataset, 4, group_by="odd", shuffle=True):
        assert {number % 2 for number in firsts([batch])} == set(batch["odd"].tolist())
        assert len(set(batch["odd"].tolist())) == 1


def test_a_mixture_of_all_formats_resumes_with_workers(tmp_path, documents):
    parts = [documents[12 * place :][:12] for place in range(len(foreign.FORMATS))]
    folders = [foreign.write(kind, tmp_path / kind, part, 5) for kind, part in zip(foreign.FORMATS, parts)]
    mixture = sf.CombinedStreamingDataset([sf.StreamingDataset(folder, ["tokens"]) for folder in folders])
    loader = sf.StreamingDataLoader(mixture, 6, shuffle=True)
    seen = firsts(batch for _, batch in zip(range(3), loader))
    resumed = sf.StreamingDataLoader(mixture, 6, shuffle=True, num_workers=2, multiprocessing_context="fork")
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + firsts(resumed)) == list(range(60))


def test_a_state_loads_where_the_data_has_moved_to_and_not_on_other_data(folder, documents, tmp_path):
    loader = sf.StreamingDataLoader(sf.StreamingDataset(folder), 6, shuffle=True)
    order, state = firsts(loader), {**loader.state_dict(), "epoch": 0, "position": 18}
    moved = sf.StreamingDataset(shutil.copytree(folder, tmp_path / "moved"), ["tokens"])
    resumed = sf.StreamingDataLoader(moved, 6, shuffle=True)
    resumed.load_state_dict(state)
    assert firsts(resumed) == order[18:]
    other = sf.StreamingDataset(foreign.write(folder.name, tmp_path / "other", documents[::-1], 12))
    with pytest.raises(StateError):
        sf.StreamingDataLoader(other, 6, shuffle=True).load_state_dict(state)


def test_datasets_whose_indexes_are_equal_do_not_share_what_is_cached(tmp_path):
    one, other = (
        sf.StreamingDataset(foreign.write("litdata", tmp_path / str(n), [np.full(2, n, np.int32)] * 4, 2))
        for n in (1, 2)
    )
    assert one.fingerprint == other.fingerprint
    assert (one.column("id").tolist(), other.column("id").tolist()) == ([1] * 4, [2] * 4)


def test_decoders_and_a_broken_image_that_is_skipped(caplog):
    files = [picture(50, "JPEG"), b"\xff\xd8 broken", picture(50), picture(50)]
    pq.write_table(pa.table({"image": [{"bytes": data, "path": "a"} for data in files]}), "a.parquet")
    dataset = sf.StreamingDataset("a.parquet", decode={"image": sf.DecodeImage(4)})
    (batch,) = sf.StreamingDataLoader(dataset, 4, on_error="skip")
    assert "Skipped: Sample 1" in caplog.text
    assert batch["image"].shape == (4, 3, 4, 4) and set(batch["image"].flatten().tolist()) == {50}
    assert sf.StreamingDataset("a.parquet", decode=False)[1]["image"] == sf.Image(files[1])
    assert sf.StreamingDataset("a.parquet", decode={"image": sf.Seekable()})[2]["image"].read() == files[2]


def test_a_view_is_saved_as_our_own(folder):
    view = sf.StreamingDataset(folder)[5:30]
    assert plain(list(view.save("out"))) == plain(list(view))


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_commands(folder, documents, tmp_path):
    summary = json.loads(run("info", folder, "--json"))
    assert (summary["format"], summary["samples"], summary["blocks"]) == (
        folder.name.removesuffix("-zstd"),
        60,
        5,
    )
    assert "read in place" in run("info", folder)
    lines = run("head", folder, "-n", 2, "--columns", "tokens").splitlines()
    assert [json.loads(line) for line in lines] == [{"tokens": own.tolist()} for own in documents[:2]]
    assert json.loads(run("plan", folder, "--batch-size", 4, "--nodes", 2, "--json"))["steps"] == 8
    run("export", folder, "out.parquet")
    assert pq.read_table("out.parquet")["tokens"].to_pylist() == [own.tolist() for own in documents]
    run("show", folder, "--output", "page.html")
    assert "tokens" in (tmp_path / "page.html").read_text()


def test_a_plan_counts_the_decoded_bytes_that_the_cache_holds(tmp_path):
    table = pa.table({"text": [f"{n} " + "word " * 200 for n in range(1000)]})
    pq.write_table(table, "a.parquet", row_group_size=100, compression="zstd")
    planned = json.loads(
        CliRunner().invoke(main, ["plan", "a.parquet", "--batch-size", "4", "--json"]).stdout
    )
    assert planned["download_bytes"] < table.nbytes / 10
    for name in ("cache_bytes_per_node", "full_cache_bytes_per_node"):
        assert planned[name] == pytest.approx(table.nbytes, rel=0.1)
