"""What a saved state holds, where it loads, and how it is refused."""

import io
import itertools
import json

import pytest
import torch

import streamfmt as sf
from streamfmt.errors import StateError
from tests.support.loading import flat, lists, numbers, ranks, store


def saved_after(loader, steps):
    list(itertools.islice(loader, steps))
    return loader.state_dict()


@pytest.mark.parametrize("mixed", [False, True])
def test_another_cluster_goes_on_with_the_same_steps(tmp_path, mixed):
    dataset = numbers(tmp_path, 960)
    if mixed:
        dataset = sf.CombinedStreamingDataset([dataset[:900], dataset[900:]], [0.7, 0.3])
    unbroken = [sorted(flat(step)) for step in zip(*ranks(dataset, 4, 6, shuffle=True))]
    states = [saved_after(loader, 10) for loader in ranks(dataset, 4, 6, shuffle=True, num_workers=2)]
    assert states == states[:1] * 4
    resumed = ranks(dataset, 3, 8, shuffle=True, num_workers=5)
    for loader in resumed:
        loader.load_state_dict(states[0])
    assert [sorted(flat(step)) for step in zip(*resumed, strict=True)] == unbroken[10:]
    assert list(map(len, unbroken[10:])) == [24] * 30


def test_a_resume_reads_nothing_of_what_it_skips(s3, proxy):
    store(s3.url, ({"id": n, "data": bytes(20_000)} for n in range(100)), s3.options, compression=None)
    dataset = sf.StreamingDataset(s3.url, storage_options=proxy.options)
    loader = sf.StreamingDataLoader(dataset, 5)
    loader.load_state_dict({**loader.state_dict(), "position": 100})
    requests = proxy.requests
    assert (list(loader), proxy.requests) == ([], requests)
    transformed = []
    loader = sf.StreamingDataLoader(dataset.map(lambda sample: transformed.append(sample["id"]) or 0), 5)
    loader.load_state_dict({**loader.state_dict(), "position": 90})
    assert (len(list(loader)), transformed) == (2, list(range(90, 100)))


def test_the_state_is_small_plain_data_without_url_or_keys(s3, tmp_path):
    remote, local = store(s3.url, range(50), s3.options), store(tmp_path, range(50))
    for wrap in (lambda dataset: dataset, lambda dataset: sf.CombinedStreamingDataset([dataset] * 2, [1, 3])):
        state, other = (saved_after(sf.StreamingDataLoader(wrap(d), 4, True), 3) for d in (remote, local))
        text = json.dumps(state)
        assert json.loads(text) == state == other
        assert len(text) < 1000
        assert not any(secret in text for secret in (s3.url, *s3.options.values()))
        torch.save(state, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


@pytest.mark.parametrize("changed", [{"seed": 8}, {"shuffle": False}, {"shuffle_blocks": 32}])
def test_other_shuffle_settings_are_refused_showing_both(tmp_path, changed):
    dataset, settings = numbers(tmp_path, 20), {"shuffle": True, "seed": 7, "shuffle_blocks": 64}
    state = saved_after(sf.StreamingDataLoader(dataset, 4, **settings), 2)
    loader = sf.StreamingDataLoader(dataset, 4, num_workers=2, **settings | changed)
    before = loader.state_dict()
    [(name, value)] = changed.items()
    with pytest.raises(StateError, match=f"{name}={settings[name]}, but this loader has {name}={value}"):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


def test_another_dataset_or_view_is_refused_showing_both(tmp_path):
    dataset = numbers(tmp_path, 20)
    state = saved_after(sf.StreamingDataLoader(dataset, 4), 2)
    for other in (numbers(tmp_path, 20, 1), numbers(tmp_path, 20, chunk_size=3), dataset[::-1]):
        with pytest.raises(StateError, match=f"{dataset.fingerprint}.*{other.fingerprint}"):
            sf.StreamingDataLoader(other, 4).load_state_dict(state)


def test_other_sources_or_weights_are_refused(tmp_path):
    a, b = numbers(tmp_path, 20), numbers(tmp_path, 20, 100)
    state = saved_after(sf.StreamingDataLoader(sf.CombinedStreamingDataset([a, b], [1, 1]), 4), 2)
    for other, message in [
        (a, "2 sources, but this loader has 1"),
        (sf.CombinedStreamingDataset({"b": b, "a": a}, [1, 1]), "source 'b'"),
        (sf.CombinedStreamingDataset([a, b], [1, 3]), r"weights=\[1, 1\].*weights=\[1, 3\]"),
    ]:
        with pytest.raises(StateError, match=message):
            sf.StreamingDataLoader(other, 4).load_state_dict(state)


def test_after_an_append_the_refusal_names_the_version_that_resumes(tmp_path):
    loader = sf.StreamingDataLoader(store(tmp_path, range(20)), 4, shuffle=True)
    batches = iter(loader)
    state = next(loader.state_dict() for _ in itertools.islice(batches, 1, None))
    grown = store(tmp_path, range(20, 30), mode="append")
    with pytest.raises(StateError, match=r"20 samples.*30 samples.*version=1"):
        sf.StreamingDataLoader(grown, 4, shuffle=True).load_state_dict(state)
    resumed = sf.StreamingDataLoader(sf.StreamingDataset(tmp_path, version=1), 4, shuffle=True)
    resumed.load_state_dict(state)
    assert lists(resumed) == lists(batches) != []


def test_a_state_of_a_later_release_asks_for_an_upgrade(tmp_path):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 5))
    with pytest.raises(StateError, match=r"order_version=99.*Upgrade"):
        loader.load_state_dict({**loader.state_dict(), "order_version": 99})


@pytest.mark.parametrize("mixed", [False, True])
def test_a_malformed_state_is_refused_and_changes_nothing(tmp_path, mixed):
    dataset = numbers(tmp_path, 20)
    loader = sf.StreamingDataLoader(sf.CombinedStreamingDataset([dataset] * 2) if mixed else dataset, 4, True)
    state = saved_after(loader, 2)
    source, *others = state["sources"]
    bad = [None, [], "state", {}, {"loader": state}, {**state, "position": 41}]
    for wrong in (-1, "1", 1.5, [None]):
        bad += [{**state, key: wrong} for key in state]
        bad += [{**state, "sources": [{**source, key: wrong}, *others]} for key in ("fingerprint", "lanes")]
    for broken in bad:
        with pytest.raises(StateError):
            loader.load_state_dict(broken)
    assert loader.state_dict() == state
