"""A state goes on under a changed mixture with strict=False, and is refused with the way on without it."""

import itertools
import json
import random
import warnings
from collections import Counter, defaultdict

import pytest
import torch.distributed.checkpoint as dcp

import streamfmt as sf
from streamfmt import CombinedStreamingDataset as Mix
from streamfmt.errors import OutOfRangeError, StateError
from tests.support.loading import flat, numbers, ranks

SIZES = {"a": 60, "b": 40, "c": 25, "d": 7, "e": 90}

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changes")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Sources of integers by name. A sample's thousands tell its source."""
    folder = tmp_path_factory.mktemp("changes")
    return {name: numbers(folder, n, 1000 * at, chunk_size=6) for at, (name, n) in enumerate(SIZES.items())}


def mix(data, names, weights=None, *arguments, **options):
    return Mix({name: data[name] for name in names}, weights, *arguments, **options)


def loader_of(dataset, state=None, strict=False, batch_size=10, **options):
    loader = sf.StreamingDataLoader(dataset, batch_size, **{"shuffle": True, **options})
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)), strict=strict)
    return loader


def run(loader, steps):
    return flat(itertools.islice(loader, steps)), loader.state_dict()


def sources_of(samples):
    return Counter(list(SIZES)[sample // 1000] for sample in samples)


def random_plan(rng, data):
    names = rng.sample(sorted(SIZES), rng.randint(1, 4))
    phases = [[rng.randint(1, 5), *(rng.randint(0, 5) for _ in names[1:])] for _ in range(2)]
    weights = rng.choice([None, phases[0], {0: phases[0], rng.randint(1, 400): phases[1]}])
    size = rng.choice([None, None, rng.randint(20, 150), "all_exhausted"])
    return mix(data, names, weights, size, run_length=rng.choice([1, 1, 4]))


def train(dataset, state, strict, rng, options):
    """Take some steps on a random cluster. Return each step's (source, index) pairs, and the state."""
    world = rng.randint(1, 4)
    loaders = ranks(dataset, world, rng.randint(1, 6), ranks_per_node=rng.randint(1, 2), **options)
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(state or loader.state_dict())), strict=strict)
    steps = []
    for _ in range(rng.randint(0, 9)):
        now = loaders[0].state_dict()
        epoch, position = (now["epoch"], now["position"]) if loaders[0].remaining else (now["epoch"] + 1, 0)
        seats = [pair for own in loaders for pair in own.indices_at(epoch=epoch, position=position)]
        steps.append((epoch, seats[: len(dataset) - position]))
        for loader in loaders:
            loader.skip(1)
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return steps, loaders[0].state_dict()


@pytest.mark.filterwarnings("ignore::streamfmt.StreamfmtWarning")
@pytest.mark.parametrize("seed", range(16))
def test_over_any_series_of_plans_and_clusters_no_source_repeats_or_misses_a_sample(data, seed):
    rng, shuffle = random.Random(seed), seed % 4 > 0
    options = {"shuffle": shuffle, "seed": seed, "shuffle_blocks": rng.choice([2, 32])}
    state, seen = None, defaultdict(Counter)
    for _ in range(6):
        dataset = random_plan(rng, data)
        for strict in (False, True):
            steps, state = train(dataset, state, strict, rng, options)
            for epoch, pairs in steps:
                for name, index in pairs:
                    seen[name, 0 if shuffle else epoch][index] += 1
                for (name, _), counts in seen.items():
                    times = [counts[index] for index in range(SIZES[name])]
                    assert max(times) - min(times) <= 1
    assert sum(counts.total() for counts in seen.values()) > 50


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("before", [None, [1, 1, 1]])
def test_without_weights_the_rest_of_the_epoch_is_what_is_left_of_each_pass(data, shuffle, before):
    head, state = run(loader_of(mix(data, "abc", before), shuffle=shuffle), 4)
    loader = loader_of(mix(data, "eba"), state, shuffle=shuffle, num_workers=int(shuffle))
    whole = sorted([*data["a"], *data["b"], *data["e"]])
    assert (len(loader), loader.state_dict()["epoch"]) == (19, 0)
    remaining, rest = loader.remaining, list(loader)
    assert remaining == len(rest)
    assert sorted(flat(rest) + [sample for sample in head if sample not in range(2000, 3000)]) == whole
    assert sorted(flat(loader)) == whole


def test_a_source_that_has_ended_its_pass_gives_no_more_in_that_epoch(data):
    _, state = run(loader_of(mix(data, "ab")), 10)
    assert sorted(flat(loader_of(mix(data, "abc"), state))) == list(data["c"])


def test_the_position_goes_on_and_new_weights_hold_from_it(data):
    _, state = run(loader_of(mix(data, "ab", [1, 1])), 3)
    with pytest.warns(sf.StreamfmtWarning, match=r"Kept: 'b'\. Added: 'e'\. Dropped: 'a'\."):
        loader = loader_of(mix(data, "eb", [4, 1]), state)
    assert (loader.state_dict()["position"], loader.remaining, len(loader)) == (30, 10, 13)
    assert sources_of(flat(loader)) == {"e": 80, "b": 20}


def test_a_schedule_counts_the_samples_of_epochs_of_other_lengths(data):
    first = loader_of(mix(data, "ab", [1, 1], 30))
    first.skip(8)
    loader = loader_of(mix(data, "ae", {0: [1, 0], 110: [0, 1], 170: [1, 0]}, 100), first.state_dict())
    samples = flat(loader) + flat(loader)
    assert [sample // 1000 for sample in samples] == [0] * 30 + [4] * 60 + [0] * 90


def test_a_position_past_the_new_length_ends_the_epoch(data):
    _, state = run(loader_of(mix(data, "ae", [1, 1])), 9)
    with pytest.warns(sf.StreamfmtWarning, match="epoch 0 is over"):
        loader = loader_of(mix(data, "ad", [1, 1]), state)
    assert (flat(loader), len(flat(loader)), loader.state_dict()["epoch"]) == ([], 67, 2)


@pytest.mark.parametrize("weights", [None, [3, 1]])
@pytest.mark.parametrize("strict", [False, True])
def test_the_next_resume_is_a_strict_load(data, weights, strict):
    _, state = run(loader_of(mix(data, "ab")), 3)
    unbroken = loader_of(mix(data, "ea", weights), state)
    batches = iter(unbroken)
    next(batches), next(batches)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed = loader_of(mix(data, "ea", weights), unbroken.state_dict(), strict, 7)
    assert resumed.state_dict() == unbroken.state_dict()
    assert flat(resumed) + flat(resumed) == flat(batches) + flat(unbroken)


def test_after_a_change_the_advised_schedule_loads_strictly(data):
    first = loader_of(mix(data, "ab", [1, 1], 30))
    first.skip(8)
    _, state = run(loader_of(mix(data, "ae", [1, 1]), first.state_dict()), 2)
    with pytest.raises(StateError, match=r"weights=\{0: \[1, 1\], 100: \[0, 1\]\}.*strict=False"):
        loader_of(mix(data, "ae", [0, 1], 150), state, True)
    assert sources_of(flat(loader_of(mix(data, "ae", {0: [1, 1], 100: [0, 1]}, 150), state, True))) == {
        "e": 110
    }


def test_without_names_sources_are_matched_by_fingerprint(data):
    head, state = run(loader_of(data["a"]), 2)
    with pytest.warns(sf.StreamfmtWarning, match=r"Kept: 1\. Added: 0\. Dropped: none"):
        middle, state = run(loader_of(Mix([data["b"], data["a"]]), state), 2)
    rest = flat(loader_of(Mix({"x": data["a"], "y": data["b"]}), state))
    assert sorted(head + middle + rest) == [*data["a"], *data["b"]]


def test_names_tell_sources_of_equal_samples_apart(data):
    plain, negative = data["b"], data["b"].map(lambda number: -number)
    head, state = run(loader_of(Mix({"plain": plain, "negative": negative})), 3)
    rest = flat(loader_of(Mix({"negative": negative, "plain": plain}), state))
    assert sorted(head + rest) == sorted([*plain, *negative])
    with pytest.warns(sf.StreamfmtWarning, match="'new' has the samples of 'plain'"):
        loader_of(Mix({"new": plain}), run(loader_of(Mix({"plain": plain, "a": data["a"]})), 3)[1])


def test_nothing_before_a_change_can_be_read(data):
    first = loader_of(mix(data, "ab", [1, 1]))
    first.skip(13)
    loader = loader_of(mix(data, "ae", [1, 1]), first.state_dict())
    for refused in (
        lambda: loader.batch_at(2),
        lambda: loader.indices_at(5, epoch=0),
        lambda: loader.set_epoch(0),
    ):
        with pytest.raises(OutOfRangeError, match="changed, at position 30 of epoch 1"):
            refused()
    loader.set_epoch(1)
    assert loader.batch_at(3).tolist() == run(loader, 2)[0][:10]
    with pytest.raises(OutOfRangeError, match="before the mixture was changed"):
        loader.set_epoch(1)


def test_a_kept_source_with_fewer_lanes_than_nodes_is_named(data):
    _, state = run(loader_of(mix(data, "ab", [1, 30])), 9)
    with pytest.warns(sf.StreamfmtWarning, match="lanes, and 'a' has 8 for 12 nodes"):
        loader_of(mix(data, "abc", [9, 1, 1]), state, rank=0, world_size=12)


def test_a_refusal_names_what_differs_and_the_way_on(data):
    _, state = run(loader_of(mix(data, "ab")), 3)
    for dataset, strict, words in [
        (mix(data, "abc"), True, "2 sources.* has 3.*strict=False.*Kept: 'a', 'b'. Added: 'c'"),
        (mix(data, "ac"), True, "source 'c'.*strict=False.*Dropped: 'b'"),
        (Mix({"a": data["a"][1:], "c": data["c"]}), False, "60 samples.*source 'a'.*59 samples.*a new name"),
        (data["a"], False, "CombinedStreamingDataset of it"),
    ]:
        loader = loader_of(dataset)
        before = loader.state_dict()
        with pytest.raises(StateError, match=words):
            loader.load_state_dict(state, strict=strict)
        assert loader.state_dict() == before
    with pytest.raises(StateError, match="seed=0"):
        loader_of(mix(data, "abc"), state, seed=1)


def damaged(value):
    """Yield copies of a JSON value with one part spoiled."""
    yield from (wrong for wrong in (-1, 1.5, [None, 0.5], 2**70) if wrong != value)
    if isinstance(value, dict):
        yield from ({**value, key: own} for key in value for own in damaged(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], own, *value[at + 1 :]] for own in damaged(item))


@pytest.mark.parametrize("strict", [False, True])
def test_a_damaged_record_of_a_change_is_refused(data, strict):
    loader = loader_of(mix(data, "ac", [1, 1]), run(loader_of(mix(data, "ab")), 3)[1])
    state = loader.state_dict()
    for mixture in damaged(state["mixture"]):
        with pytest.raises(StateError):
            loader.load_state_dict({**state, "mixture": mixture}, strict=strict)


def test_the_state_stays_small_and_keeps_its_keys_through_fifty_changes_of_a_hundred_sources(data):
    rng, state = random.Random(0), None
    views = {f"source-{n:03}": data["e"][n % 45 : 46 + n // 45] for n in range(150)}
    for _ in range(51):
        names = rng.sample(sorted(views), 100)
        loader = loader_of(mix(views, names, [rng.random() for _ in names], 10**12), state, batch_size=10**6)
        loader.skip(100)
        state = loader.state_dict()
    assert len(json.dumps(state)) < 30_000
    assert state.keys() == {
        "order_version",
        "epoch",
        "position",
        "shuffle",
        "seed",
        "shuffle_blocks",
        "sources",
        "mixture",
    }
    assert state["mixture"].keys() == {"weights", "epoch_size", "run_length", "tails"}
    assert state["sources"][0].keys() == {"fingerprint", "version", "samples", "lanes"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_the_loader_itself_leads_on_to_a_changed_mixture(data, tmp_path):
    first = loader_of(mix(data, "abc"))
    head, _ = run(first, 3)
    dcp.save({"loader": first}, checkpoint_id=tmp_path / "first")
    changed = loader_of(mix(data, "ab"))
    with pytest.raises(StateError, match=r"loader of the saved mixture.*json\.dumps"):
        dcp.load({"loader": changed}, checkpoint_id=tmp_path / "first")
    old = loader_of(mix(data, "abc"))
    dcp.load({"loader": old}, checkpoint_id=tmp_path / "first")
    changed.load_state_dict(old.state_dict(), strict=False)
    dcp.save({"loader": changed}, checkpoint_id=tmp_path / "second")
    resumed = loader_of(mix(data, "ab"))
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path / "second")
    assert sorted([n for n in head if n < 2000] + flat(resumed)) == [*data["a"], *data["b"]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_inside_a_grouped_epoch_weights_may_change_but_sources_may_not(data, shuffle):
    rows = {name: own.map(lambda number: {"id": number}) for name, own in data.items()}

    def grouped(names, weights, size, state=None, strict=False):
        mixture = mix(rows, names, weights, size, source_key="from")
        return loader_of(mixture, state, strict, 4, group_by="from", shuffle=shuffle)

    seen, state = [], None
    for weights, size, strict in [
        ([1, 1], 60, False),
        ([1, 4], 70, False),
        ([2, 1], 80, False),
        ([2, 1], 80, True),
    ]:
        loader = grouped("ae", weights, size, state, strict)
        seen += flat(batch["id"] for batch in itertools.islice(loader, None if strict else 3))
        state, inside = loader.state_dict(), state
    assert len(seen) == len(set(seen)) == 80
    assert sources_of(seen)["a"] > 35
    for names, weights, words in [
        ("aeb", [2, 1, 1], "at the epoch's end"),
        ("ae", [0, 1], "give the schedule"),
    ]:
        with pytest.raises(StateError, match=words):
            grouped(names, weights, 80, inside)
    assert len(flat(batch["id"] for batch in grouped("aeb", [2, 1, 1], 50, state))) == 50
