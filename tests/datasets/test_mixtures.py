"""CombinedStreamingDataset, as a training script sees it."""

import itertools
import math
import threading
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt import CombinedStreamingDataset as Mix
from streamfmt.errors import ColumnError, OptionError, OutOfRangeError, StateError
from streamfmt.format import codecs
from tests.datasets.stock import assert_reads_as, dataset, loaded, numbers, rows


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Three sources of 100, 300 and 0 integers. A sample's thousands are its source's number."""
    folder = tmp_path_factory.mktemp("sources")
    return [numbers(folder / str(n), count, 1000 * n, chunk_size=25) for n, count in enumerate([100, 300, 0])]


def counts(samples):
    return [sum(sample // 1000 == source for sample in samples) for source in range(2)]


def test_without_weights_an_epoch_holds_every_sample_once(sources):
    mix = Mix(sources)
    assert sorted(mix) == [*sources[0], *sources[1]]
    assert_reads_as(mix, list(mix))
    assert_reads_as(Mix(sources[2:]), [])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 10])
def test_both_ranks_see_both_of_two_equal_sources(sources, shuffle, batch_size):
    mix = Mix([sources[0], sources[1][:100]], [0.5, 0.5])
    for rank in range(2):
        assert min(counts(loaded(mix, batch_size, shuffle=shuffle, rank=rank, world_size=2))) >= 30


def test_a_source_without_weight_gives_nothing_and_may_be_empty(sources):
    assert sorted(loaded(Mix(sources, [0, 1, 0]), shuffle=True)) == list(sources[1])


@pytest.mark.parametrize(
    ("epoch_size", "expected"),
    [
        (None, [200, 200]),
        (50, [25, 25]),
        (1e3, [500, 500]),
        ("first_exhausted", [100, 100]),
        ("all_exhausted", [300, 300]),
    ],
)
def test_epoch_size_rules(sources, epoch_size, expected):
    mix = Mix(sources[:2], [1, 1], epoch_size)
    samples = loaded(mix, 50, shuffle=True)
    assert (len(mix), counts(samples)) == (sum(expected), expected)
    assert counts(set(samples)) == list(map(min, expected, [100, 300]))


def test_a_down_sampled_source_carries_on_across_epochs_only_when_shuffled(sources):
    mix = Mix(sources[:2], [1, 1], "first_exhausted")
    shuffled, in_order = (sf.StreamingDataLoader(mix, 50, shuffle) for shuffle in (True, False))
    seen = Counter(sample for _ in range(3) for batch in shuffled for sample in rows(batch))
    assert seen == {**dict.fromkeys(sources[0], 3), **dict.fromkeys(sources[1], 1)}
    assert list(map(rows, in_order)) == list(map(rows, in_order))


def test_a_schedule_counts_samples_since_the_start_of_training(sources):
    schedule = {0: {"b": 0, "a": 1}, 50: None, 250: [1, 1]}
    loader = sf.StreamingDataLoader(Mix({"a": sources[0], "b": sources[1]}, schedule, 150), 50, shuffle=True)
    samples = [sample for _ in range(2) for batch in loader for sample in rows(batch)]
    assert [counts(samples[a:b]) for a, b in ((0, 50), (50, 250), (250, 300))] == [
        [50, 0],
        [50, 150],
        [25, 25],
    ]


def test_weights_change_at_a_resume_with_no_sample_missed_or_repeated(sources):
    pair = [sources[0], sources[1][:100]]
    before = sf.StreamingDataLoader(Mix(pair, [0.5, 0.5]), 10, shuffle=True, shuffle_blocks=32)
    samples = [sample for batch in itertools.islice(before, 6) for sample in rows(batch)]
    state = before.state_dict()
    with pytest.raises(StateError, match=r"weights=\{0: \[1, 1\], 60: \[7, 3\]\}"):
        sf.StreamingDataLoader(Mix(pair, [0.7, 0.3]), shuffle=True, shuffle_blocks=32).load_state_dict(state)
    after = sf.StreamingDataLoader(Mix(pair, {0: [0.5, 0.5], 60: [0.7, 0.3]}), 20, True, shuffle_blocks=32)
    after.load_state_dict(state)
    samples += [sample for _ in range(2) for batch in after for sample in rows(batch)]
    assert counts(samples[60:160]) == [70, 30]
    for number, source in enumerate(pair):
        assert sorted([sample for sample in samples if sample // 1000 == number][:100]) == list(source)


@pytest.mark.parametrize(("workers", "run_length"), [(0, 8), (0, 16), (2, 8)])
def test_with_run_length_each_step_has_the_form_of_its_one_source(tmp_path, workers, run_length):
    small = dataset(tmp_path / "a", [{"x": np.zeros((2, 2), np.float32), "label": 1}] * 37)
    large = dataset(tmp_path / "b", [{"x": np.ones(5, np.uint8)}] * 91, chunk_size=10)
    mix = Mix({"small": small, "large": large}, [1, 3], run_length=run_length, source_key="from")
    options = {"shuffle": True, "num_workers": workers, "world_size": 2}
    forms = Counter()
    for step in zip(*(sf.StreamingDataLoader(mix, 4, rank=rank, **options) for rank in range(2))):
        [form] = {(*batch, batch["x"].shape, batch["x"].dtype, *set(batch["from"])) for batch in step}
        forms[form] += 1
    assert forms == {
        ("x", "label", "from", (4, 2, 2), torch.float32, "small"): 4,
        ("x", "from", (4, 5), torch.uint8, "large"): 12,
    }


def test_sources_of_different_shapes_that_share_a_batch_give_lists(tmp_path):
    small = dataset(tmp_path / "a", [{"id": 0, "x": np.zeros(2), "label": 1}] * 4)
    large = dataset(tmp_path / "b", [{"id": 1, "x": np.ones(3)}] * 4)
    for batch in sf.StreamingDataLoader(Mix([small, large]), 1):
        [source] = batch["id"].tolist()
        assert ([x.shape for x in batch["x"]], batch["label"]) == [([(2,)], [1]), ([(3,)], [None])][source]
        assert isinstance(batch["x"], list)


@pytest.mark.parametrize("labels", [[0, 1], ["web", "code"]])
@pytest.mark.parametrize("mapped", [False, True])
def test_source_key_names_each_samples_source(tmp_path, labels, mapped):
    parts = [dataset(tmp_path / str(n), [{"id": n}] * 6) for n in range(2)]
    parts = [part.map(dict) for part in parts] if mapped else parts
    mix = Mix(parts if labels == [0, 1] else dict(zip(labels, parts)), source_key="from")
    assert_reads_as(mix, [{"id": sample["id"], "from": labels[sample["id"]]} for sample in mix])
    assert Counter(mix.map(lambda sample: sample["from"])) == dict.fromkeys(labels, 6)


def test_the_pairs_of_indices_at_find_the_samples_of_a_step(sources):
    for mix in (Mix(sources[:2], [9, 1]), Mix({"a": sources[0], "b": sources[1]}, [9, 1])):
        loader = sf.StreamingDataLoader(mix, 20, shuffle=True)
        assert [mix[pair] for pair in loader.indices_at(3, epoch=2)] == rows(loader.batch_at(3, epoch=2))
    with pytest.raises(OptionError, match=r"source='c'.*'a', 'b'"):
        mix["c", 0]
    with pytest.raises(OutOfRangeError, match="Index 100"):
        mix["a", 100]


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({}, False),
        ({"weights": [1, 1], "epoch_size": "all_exhausted"}, False),
        ({"weights": [1, 1]}, True),
        ({"weights": {0: [1, 3], 5000: [1, 1]}}, True),
    ],
)
def test_indexing_warns_once_if_a_stock_sampler_would_miss_samples(sources, options, warns):
    for read in (lambda mix: mix[0], lambda mix: list(torch.utils.data.DataLoader(mix, 200))):
        mix = Mix(sources[:2], **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loaded(mix, 200, shuffle=True)
            assert not caught
            read(mix), read(mix)
        assert ["StreamingDataLoader" in str(warning.message) for warning in caught] == [True] * warns


def test_200_sources_with_weights_down_to_a_millionth_keep_their_shares(tmp_path):
    whole, weights = numbers(tmp_path / "d", 2000), np.logspace(0, -6, 200)
    mix = Mix([whole[10 * n : 10 * n + 10] for n in range(200)], weights, 10**9)
    loader, shares = sf.StreamingDataLoader(mix, 50_000, shuffle=True), weights / weights.sum()
    first = np.bincount(loader.batch_at(0).numpy() // 10, minlength=200)
    assert np.abs(first - 50_000 * shares).max() <= 1 + math.log2(200)
    in_all = np.array(mix._mixture.recipe.counts(len(mix)))
    assert np.abs(in_all - 10**9 * shares).max() <= 1 + math.log2(200)
    assert in_all[-1] > 50


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda a, b, none: Mix([a, b], [1, -1]), "weight -1 of source 1"),
        (lambda a, b, none: Mix({"a": a, "b": b}, [float("nan"), 1]), "weight nan of source 'a'"),
        (lambda a, b, none: Mix([a, b], [0, 0]), "all 0"),
        (lambda a, b, none: Mix([a, b], [1]), "1 numbers for 2 sources"),
        (lambda a, b, none: Mix([a, none], [1, 1]), "source 1 .* no samples"),
        (lambda a, b, none: Mix([a, b], {5: [1, 1]}), "Add the key 0"),
        (lambda a, b, none: Mix([a, b], {"0": [1, 1]}), "key='0'.*whole number"),
        (lambda a, b, none: Mix([a, b], {"a": 1, "b": 1}), "as a dict to name them"),
        (lambda a, b, none: Mix({"web": a}, {"wep": 1}), "Did you mean 'web'"),
        (lambda a, b, none: Mix({"a": a, "b": b}, {"a": 1}), "'b' has no weight"),
        (lambda a, b, none: Mix([a, b], epoch_size="longest"), "'longest'.*'all_exhausted'"),
        (lambda a, b, none: Mix([a, b], epoch_size=0), "epoch_size=0"),
        (lambda a, b, none: Mix([a, b], run_length=0), "run_length=0"),
        (lambda a, b, none: Mix([a, b], source_key=True), "source_key=True"),
        (lambda a, b, none: Mix([a, b], source_key="from"), "dicts.*map on source 0"),
        (lambda a, b, none: Mix([]), "no sources"),
        (lambda a, b, none: Mix(a), "list or a dict"),
        (lambda a, b, none: Mix({a, b}), "list or a dict"),
        (lambda a, b, none: Mix({1: a}), "name 1"),
        (lambda a, b, none: Mix([a, "s3://bucket/b"]), "Source 1 is a str"),
        (lambda a, b, none: Mix([a, b])[:5], "Apply it to each source"),
        (lambda a, b, none: Mix([a, b]).split([0.5, 0.5]), "Apply it to each source"),
        (lambda a, b, none: Mix([a, b]).pack(8), "Apply it to each source"),
    ],
)
def test_a_bad_mixture_names_the_value_or_the_way_that_works(sources, make, words):
    with pytest.raises(OptionError, match=words):
        make(*sources)


def test_the_pairs_of_a_step_can_be_read_at_once(sources):
    mix = Mix({"a": sources[0], "b": sources[1]}, [1, 1], 40)
    loader = sf.StreamingDataLoader(mix, 8, shuffle=True)
    with warnings.catch_warnings(action="error"):
        assert mix.__getitems__(loader.indices_at(2)) == loader.batch_at(2).tolist()


def test_a_failed_batch_names_its_source_by_number(sources):
    with pytest.raises(TypeError, match="source 0 of the mixture"):
        loaded(Mix(sources[:1]).map(lambda sample: None))


def test_map_needs_no_codec_to_be_picklable(sources, monkeypatch):
    monkeypatch.setattr(codecs, "registered", threading.Lock)
    assert Mix(sources[:1]).map(str)[3] == "3"


def test_what_would_have_no_effect_is_refused(sources):
    with pytest.raises(OptionError, match=r"transform would have no effect. Use mix.map"):
        Mix(sources).transform = str
    with pytest.raises(OptionError, match=r"no option 'seed'. Give it to StreamingDataLoader"):
        Mix(sources, seed=1)


def test_source_key_never_replaces_a_column(tmp_path):
    stored = dataset(tmp_path / "d", [{"source": "kept"}])
    with pytest.raises(ColumnError, match="already has a column 'source'"):
        Mix([stored], source_key="source")
    with pytest.raises(ColumnError, match="already has the key 'source'"):
        Mix([stored.map(dict)], source_key="source")[0]
