"""`streamfmt plan` counts tokens, and starts from a saved state."""

import json

import pytest

import streamfmt as sf
from tests.datasets.stock import documents
from tests.support.folders import run, write


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("plan")
    return [write(root / str(count), documents(count), chunk_size=16) for count in (100, 200, 50)]


def plan(*arguments):
    return json.loads(run("plan", *arguments, "--json").stdout)


def loader_of(folders, weights):
    sources = {folder.name: sf.StreamingDataset(folder).pack(8) for folder in folders}
    return sf.StreamingDataLoader(sf.CombinedStreamingDataset(sources, weights), 5, True, seed=3)


def save(loader, steps, folder):
    loader.skip(steps)
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    return ["--state", folder / "state.json", "--seq-len", 8, "--batch-size", 5]


def test_each_sources_tokens_are_shown(folders, tmp_path):
    total = sum(len(sample["tokens"]) for sample in documents(100))
    given = [
        folders[0],
        write(tmp_path / "other", [{"tokens": "text"}]),
        "--weights",
        "1,0",
        "--epoch-size",
        250,
    ]
    counted = [[own["tokens"], own["tokens_in_epoch"]] for own in plan(*given)["sources"]]
    assert counted == [[total, total * 5 // 2], [None, None]]
    heading, row = run("plan", folders[0], "--seq-len", 64, "--epoch-size", 1000).stdout.splitlines()[4:6]
    assert "Tokens  Tokens in this epoch" in heading
    assert row.split()[-4:-2] == [str(total // 64 * 64), "64,000"]


@pytest.mark.filterwarnings("ignore:The mixture changes")
@pytest.mark.parametrize(
    ("chosen", "weights", "words"),
    [([0, 1], [1, 3], []), ([2, 0], [2, 1], ["--weights", "2,1"]), ([1, 2], None, [])],
    ids=["as saved", "weights", "no weights"],
)
def test_from_a_state_the_steps_are_those_of_the_resumed_loader(folders, tmp_path, chosen, weights, words):
    first, now = loader_of(folders[:2], [1, 3]), [folders[number] for number in chosen]
    given = [*now, *words, *save(first, len(first) + 7, tmp_path)]
    loader = loader_of(now, weights)
    loader.load_state_dict(first.state_dict(), strict=False)
    planned, start = plan(*given, "--step", 1), loader.state_dict()["position"]
    assert (planned["epoch"], planned["position"], planned["steps"]) == (1, start, loader.remaining)
    for arguments, place in [([], {"position": start + 5}), (["--epoch", 3], {"step": 1, "epoch": 3})]:
        [batch] = plan(*given, "--step", 1, *arguments)["batches"]
        listed = [(now[source].name, index) for source, index in zip(batch["sources"], batch["indices"])]
        assert listed == loader.indices_at(**place)
    list(loader)
    delivered = loader.stats()["samples_per_source"]
    assert [own["samples_in_epoch"] for own in planned["sources"]] == [delivered[own.name] for own in now]


def test_a_change_is_told_and_a_mistake_refused(folders, tmp_path):
    first = loader_of(folders[:2], None)
    given = [*folders[1:], *save(first, len(first) + 7, tmp_path)]
    assert "Kept: 0. Added: 1. Dropped: '100'" in run("plan", *given).stderr
    assert "saved with seed=3" in run("plan", *given, "--seed", 4, status=2).output
    assert "before the mixture was changed" in run("plan", *given, "--epoch", 0, status=1).output
    assert "steps that the epoch has left" in run("plan", *given, "--step", 999, status=1).output
    (tmp_path / "state.json").write_bytes(b"PK\x03\x04\xff")
    assert "is not JSON" in run("plan", *given, status=2).output


def test_two_tokenizers_are_warned_of(tmp_path):
    both = [write(tmp_path / name, documents(5), metadata={"tokenizer": name}) for name in ("gpt", "llama")]
    assert "different tokenizers: source 0 has 'gpt', but source 1 has 'llama'" in run("plan", *both).stderr


def test_whole_packing_is_planned(folders):
    packed = sf.StreamingDataset(folders[1]).pack(8, whole=True, overflow="drop")
    planned = plan(folders[1], "--seq-len", 8, "--whole", "--overflow", "drop", "--step", 1)
    assert planned["epoch_size"] == len(packed)
    assert planned["batches"][0]["indices"] == sf.StreamingDataLoader(packed, shuffle=True).indices_at(1)
    assert "--whole needs --seq-len" in run("plan", folders[1], "--whole", status=2).output


@pytest.mark.filterwarnings("ignore:With drop_last=True")
@pytest.mark.parametrize("last", [{}, {"drop_last": True}, {"pad_last": True}], ids=str)
@pytest.mark.parametrize(
    "groups", [{"group_by": "id", "batch_size": 2}, {"length": "tokens", "max_batch_length": 30}], ids=str
)
def test_grouped_steps_are_those_of_the_loader_also_from_a_state(folders, tmp_path, groups, last):
    mixture = sf.CombinedStreamingDataset([sf.StreamingDataset(own) for own in folders[::2]], [1, 2], 600)
    given = [*folders[::2], "--weights", "1,2", "--epoch-size", 600, "--ranks-per-node", 2]
    words = [
        f"--{key}={value}".removesuffix("=True").replace("_", "-") for key, value in (groups | last).items()
    ]
    loaders = [
        sf.StreamingDataLoader(
            mixture, shuffle=True, rank=rank, world_size=2, ranks_per_node=2, **groups, **last
        )
        for rank in range(2)
    ]
    assert f"{len(loaders[0])} (in " in run("plan", *given, *words).stdout
    for loader in loaders:
        loader.skip(9)
    state = loaders[0].state_dict()
    (tmp_path / "state.json").write_text(json.dumps(state))
    given += ["--state", tmp_path / "state.json"]
    assert f"Give {words[0].replace('=', ' ')}" in run("plan", *given, status=2).output
    planned = plan(*given, *words, "--step", 3)
    assert planned["steps"] == loaders[0].remaining
    for batch, loader in zip(planned["batches"], loaders, strict=True):
        assert list(zip(batch["sources"], batch["indices"])) == loader.indices_at(12)
    rows, repeats = map(sum, zip(*((len(batch["id"]), own.padding) for own in loaders for batch in own)))
    left = 600 - state["position"]
    assert (planned["repeated"], planned["dropped"]) == (repeats, left - rows + repeats)
    assert sum(source["samples_in_epoch"] for source in planned["sources"]) == left
