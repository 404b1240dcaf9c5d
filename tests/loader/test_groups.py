"""Steps of one group or of like lengths: their order, their number and their states."""

import itertools
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError, OutOfRangeError, StateError
from testbed.remote import caught_warnings, payload
from tests.order import reference, reference_groups
from tests.support.loading import ranks, store

pytestmark = pytest.mark.filterwarnings("ignore:Each of .* nodes draws", "ignore:With drop_last=True")

VECTORS = json.loads((Path(__file__).parents[2] / "spec/vectors/groups.json").read_text())


def dataset(folder, kinds, lengths=None, first=0, chunk_size=16):
    samples = (
        {"id": first + number, "kind": kind, "seconds": length}
        for number, (kind, length) in enumerate(zip(kinds, lengths or itertools.repeat(1)))
    )
    return store(tempfile.mkdtemp(dir=folder), samples, chunk_size=chunk_size)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """600 samples of four kinds, one of which is rare."""
    rng = random.Random(0)
    kinds = rng.choices(["wide", "tall", "square", "odd"], [50, 30, 19, 1], k=600)
    return dataset(tmp_path_factory.mktemp("clips"), kinds, [rng.uniform(0.5, 20) for _ in kinds])


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def play(loaders, limit=None):
    """Return some steps, as each rank's (batch, padding)."""
    by_rank = [[(batch, loader.padding) for batch in itertools.islice(loader, limit)] for loader in loaders]
    return list(zip(*by_rank, strict=True))


def real_ids(step):
    return [own for batch, padding in step for own in batch["id"].tolist()[: len(batch["id"]) - padding]]


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_comes_once_in_the_reference_order_across_resumes_on_other_clusters(tmp_path, seed):
    rng = random.Random(seed)
    count, weights = rng.randint(1, 250), [rng.random() ** 4 for _ in range(rng.randint(1, 6))]
    kinds = rng.choices(range(len(weights)), weights, k=count)
    lengths = [rng.choice([0.0, 3.0, rng.lognormvariate(1, 1)]) for _ in kinds]
    ds, by_length, by_kind = dataset(tmp_path, kinds, lengths), seed % 3 > 0, seed % 3 < 2
    order = {"shuffle": rng.random() < 0.8, "seed": seed, "shuffle_blocks": rng.choice([1, 4, 64])}
    ordinary = sf.StreamingDataLoader(ds, count, **order).indices_at(0, epoch=1)
    state, nexts, seen = None, None, []
    for last in (False, False, True):
        world, size, budget = rng.randint(1, 5), rng.randint(1, 7), rng.uniform(2, 40)
        remainder = rng.choice([{}, {"pad_last": True}])
        if by_length:
            options = {"length": "seconds", "max_batch_length": budget}
            groups, sizes = reference_groups.by_length(kinds if by_kind else [0] * count, lengths, budget)
        else:
            options, present = {"batch_size": size}, sorted(set(kinds))
            groups, sizes = list(map(present.index, kinds)), [size] * len(present)
        options |= {"group_by": "kind"} if by_kind else {}
        loaders = ranks(ds, world, ranks_per_node=rng.randint(1, 3), **order, **options, **remainder)
        for loader in loaders:
            loader.set_epoch(1) if state is None else loader.load_state_dict(json.loads(json.dumps(state)))
        nexts = nexts or [0] * len(sizes)
        expected = reference_groups.steps([groups[own] for own in ordinary], sizes, world, False, nexts)
        assert {loader.remaining for loader in loaders} == {len(expected)}
        limit = None if last else rng.randint(0, len(expected))
        for step, (group, positions) in zip(play(loaders, limit), expected[:limit], strict=True):
            assert sorted(real_ids(step)) == sorted(ordinary[at] for at in positions)
            rows = sizes[group] if remainder else -(-len(positions) // world)
            assert {len(batch["id"]) for batch, _ in step} == {rows}
            assert {groups[own] for batch, _ in step for own in batch["id"].tolist()} == {group}
            nexts[group] = positions[-1] + 1
            seen += real_ids(step)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("case", VECTORS["epochs"], ids=lambda case: case["name"])
def test_the_vectors_hold_for_the_loader_and_the_reference(tmp_path, case):
    ds = dataset(tmp_path, VECTORS["values"], VECTORS["lengths"], chunk_size=VECTORS["block_samples"])
    options = case["options"]
    loaders = ranks(ds, case["world_size"], **options)
    assert [[batch["id"].tolist() for batch, _ in step] for step in play(loaders)] == case["steps"]
    values = VECTORS["values"] if "group_by" in options else [0] * len(ds)
    groups, sizes = values, [options.get("batch_size")] * (max(values) + 1)
    if "length" in options:
        groups, sizes = reference_groups.by_length(values, VECTORS["lengths"], options["max_batch_length"])
    order = {name: options[name] for name in ("shuffle", "seed", "shuffle_blocks")}
    ordinary = sf.StreamingDataLoader(ds, len(ds), **order).indices_at(0)
    lanes = loaders[0]._order.locate(0, np.arange(len(ds))).lane.tolist()
    bearings = [
        reference.bearing(lane, order["shuffle_blocks"], order["seed"], 0, at)
        for at, lane in enumerate(lanes)
    ]
    world, expected = case["world_size"], []
    per_node = options["ranks_per_node"] if order["shuffle"] else world
    queued = [groups[own] for own in ordinary]
    for group, positions in reference_groups.steps(queued, sizes, world, options.get("drop_last")):
        rows = sizes[group] if options.get("pad_last") else -(-len(positions) // world)
        seated = reference.seat(positions, bearings, world, per_node, rows)
        expected.append([[ordinary[at] for at in own] for own in seated])
    assert expected == case["steps"]


@pytest.mark.parametrize("remainder", [{}, {"drop_last": True}, {"pad_last": True}])
def test_the_length_is_the_sum_over_the_groups(clips, remainder):
    loader = sf.StreamingDataLoader(clips, 8, True, group_by="kind", rank=1, world_size=2, **remainder)
    counts = Counter(sample["kind"] for sample in clips).values()
    steps = sum(count // 16 if remainder.get("drop_last") else -(-count // 16) for count in counts)
    first, second = ids(loader), ids(loader)
    assert len(loader) == len(first) == len(second) == steps
    assert first != second


def test_drop_last_warns_of_groups_that_never_fill_a_step(clips):
    with pytest.warns(sf.StreamfmtWarning, match=r"never fill a step.*'odd'"):
        list(sf.StreamingDataLoader(clips, 32, group_by="kind", drop_last=True))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_same_batches(clips, persistent):
    options = {"shuffle": True, "length": "seconds", "max_batch_length": 60}
    alone = sf.StreamingDataLoader(clips, **options)
    shared = sf.StreamingDataLoader(clips, **options, num_workers=2, persistent_workers=persistent)
    assert [ids(shared), ids(shared)] == [ids(alone), ids(alone)]
    shared.close()


def test_steps_can_be_looked_at_and_skipped(clips):
    loader = sf.StreamingDataLoader(clips, 8, True, group_by="kind")
    first, second = ids(loader), ids(loader)
    assert [loader.indices_at(step, epoch=0) for step in range(len(first))] == first
    assert ids([loader.batch_at(-1, epoch=1)]) == second[-1:]
    loader = sf.StreamingDataLoader(clips, 8, True, group_by="kind")
    loader.skip(len(first) + 5)
    assert ids(loader) == second[5:]


def test_a_position_shows_the_batches_that_followed_a_resume(clips):
    before, after = (sf.StreamingDataLoader(clips, size, True, group_by="kind") for size in (5, 8))
    before.skip(7)
    after.load_state_dict(before.state_dict())
    position = 35
    for batch in ids(after):
        assert after.indices_at(position=position, epoch=0) == batch
        position += len(batch)
    with pytest.raises(OutOfRangeError, match="No step starts at position 36"):
        after.indices_at(position=36, epoch=0)


@pytest.mark.parametrize("world", [1, 8])
def test_few_padded_tokens_are_padding_and_no_batch_is_over_its_budget(tmp_path, world):
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 200_000).astype(np.int32) + 1
    with sf.Writer(tmp_path / "lengths") as writer:
        writer.write_batch({"length": lengths})
    ds, real, padded = sf.StreamingDataset(tmp_path / "lengths"), 0, 0
    for loader in ranks(ds, world, shuffle=True, length="length", max_batch_length=16384):
        for batch in loader:
            own = batch["length"].numpy()
            assert len(own) == 1 or len(own) * own.max() <= 16384
            real, padded = real + own[: len(own) - loader.padding].sum(), padded + len(own) * own.max()
    assert real == lengths.sum()
    assert real / padded >= 0.92


def test_a_column_of_sequences_gives_its_lengths_and_a_long_sample_is_a_batch_alone(tmp_path):
    ds = store(tmp_path / "text", ({"tokens": np.arange(length)} for length in [4, 4, 50, 4, 50, 4]))
    loader = sf.StreamingDataLoader(ds, length="tokens", max_batch_length=12)
    assert [list(map(len, batch["tokens"])) for batch in loader] == [[50], [4, 4, 4], [50], [4]]
    assert loader.batch_size is None


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mixtures_length_is_that_of_its_present_epoch(tmp_path, clips, shuffle):
    other = dataset(tmp_path, ["tall", "round", "round"] * 15, first=1000)
    mix = sf.CombinedStreamingDataset([clips[::2], other], [0.6, 0.4], epoch_size=333)
    plain = sf.StreamingDataLoader(mix, 333, shuffle)
    loader = sf.StreamingDataLoader(mix, 7, shuffle, group_by="kind")
    for epoch in range(4):
        loader.set_epoch(epoch)
        steps, batches = len(loader), list(loader)
        assert len(batches) == steps
        assert all(len(set(batch["kind"])) == 1 for batch in batches)
        assert sorted(itertools.chain(*ids(batches))) == sorted(*ids(plain))


def test_a_mixture_can_be_grouped_by_source(tmp_path):
    sources = {name: store(tmp_path / name, [{"x": np.zeros(len(name))}] * 20) for name in ("a", "bb")}
    mix = sf.CombinedStreamingDataset(sources, source_key="source")
    batches = list(sf.StreamingDataLoader(mix, 5, True, group_by="source"))
    assert Counter((*set(batch["source"]), batch["x"].shape) for batch in batches) == {
        ("a", (5, 1)): 4,
        ("bb", (5, 2)): 4,
    }


def test_new_weights_apply_from_the_furthest_sample_delivered(tmp_path, clips):
    sources = [clips, dataset(tmp_path, ["tall", "round"] * 300, first=1000)]

    def make(weights):
        return sf.StreamingDataLoader(
            sf.CombinedStreamingDataset(sources, weights, 500), 8, True, group_by="kind"
        )

    before = make([1, 1])
    seen, state = ids(itertools.islice(before, 20)), before.state_dict()
    furthest = max(state["groups"][4::2])
    with pytest.raises(StateError, match=rf"weights=\{{0: \[1, 1\], {furthest}: \[1, 3\]\}}"):
        make({0: [1, 1], state["position"]: [1, 3]}).load_state_dict(state)
    after = make({0: [1, 1], furthest: [1, 3]})
    after.load_state_dict(state)
    assert len(set(itertools.chain(*seen, *ids(after)))) == 500


def test_groups_can_begin_anywhere_and_change_between_epochs(clips):
    plain = sf.StreamingDataLoader(clips, 10, True)
    by_kind = sf.StreamingDataLoader(clips, 10, True, group_by="kind")
    by_length = sf.StreamingDataLoader(clips, shuffle=True, length="seconds", max_batch_length=50)
    seen = ids(itertools.islice(plain, 20))
    by_kind.load_state_dict(plain.state_dict())
    batches = iter(by_kind)
    seen += ids(itertools.islice(batches, 10))
    for other, has in ((plain, "no groups"), (by_length, "length='seconds'")):
        with pytest.raises(
            StateError, match=f"inside an epoch with group_by='kind', but this loader has {has}"
        ):
            other.load_state_dict(by_kind.state_dict())
    assert sorted(itertools.chain(*seen, *ids(batches))) == list(range(600))
    for other in (plain, by_length):
        other.load_state_dict(by_kind.state_dict())
        assert (other.state_dict()["epoch"], other.remaining) == (1, len(other))


@pytest.mark.parametrize(
    "damage", [lambda own: own[:-1], lambda own: own[:-2], lambda own: [*own[:3], *[999] * 8], str]
)
def test_malformed_groups_are_refused(clips, damage):
    loader = sf.StreamingDataLoader(clips, 10, group_by="kind")
    loader.skip(3)
    with pytest.raises(StateError):
        loader.load_state_dict({**loader.state_dict(), "groups": damage(loader.state_dict()["groups"])})


def test_a_budget_goes_with_no_batch_size_as_the_loader_reports_it(clips):
    assert sf.StreamingDataLoader(clips, None, length="seconds", max_batch_length=50).batch_size is None


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=str)
def test_a_skipped_sample_is_replaced_from_its_own_group(clips, options):
    flawed = clips.map(lambda sample: {**sample, "share": 1 / (sample["id"] % 7)})
    loader = sf.StreamingDataLoader(flawed, 10, True, group_by="kind", on_error="skip", **options)
    assert {len(set(batch["kind"])) for batch in loader} == {1}
    assert loader.stats()["skipped"] == 86


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_goes_through_a_distributed_checkpoint(tmp_path, clips):
    before, after = (sf.StreamingDataLoader(clips, 10, True, group_by="kind") for _ in range(2))
    before.skip(9)
    dcp.save({"loader": before}, checkpoint_id=tmp_path)
    dcp.load({"loader": after}, checkpoint_id=tmp_path)
    assert ids(after) == ids(before)
    with pytest.raises(StateError, match="its groups are missing"):
        dcp.load({"loader": sf.StreamingDataLoader(clips, 10, True)}, checkpoint_id=tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"length": "seconds"}, OptionError, "go together"),
        ({"max_batch_length": 5}, OptionError, "go together"),
        ({"length": "seconds", "max_batch_length": 5, "batch_size": 64}, OptionError, "Leave batch_size out"),
        ({"length": "seconds", "max_batch_length": 0}, OptionError, "a number above 0"),
        ({"group_by": len}, OptionError, "name of a column"),
        ({"group_by": "kinds"}, ColumnError, "no column 'kinds'"),
        ({"group_by": "kind"}, ColumnError, "Sample 2 of .* has no group"),
        ({"length": "seconds", "max_batch_length": 5}, ColumnError, "Sample 1 of .* has no length"),
        ({"group_by": "id"}, ColumnError, "more than 4,096"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, options, error, message):
    ds = dataset(tmp_path, ["a", "b", None, *"a" * 4094], [1.0, None, *[2.0] * 4095], chunk_size=5000)
    with pytest.raises(error, match=message):
        sf.StreamingDataLoader(ds, **options)


def test_an_empty_view_has_no_steps(clips):
    for options in ({"group_by": "kind"}, {"length": "seconds", "max_batch_length": 5}):
        loader = sf.StreamingDataLoader(clips[:0], **options)
        assert (len(loader), list(loader)) == (0, [])


@pytest.fixture(scope="module")
def remote(s3_server):
    """Each of 32 lanes has 5 blocks, which it leaves long before a rare group's step is full."""
    place, rng = s3_server.place(), np.random.default_rng(0)
    shares = 0.7 ** np.arange(20)
    kinds, lengths = rng.choice(20, 5120, p=shares / shares.sum()), rng.lognormal(0, 0.6, 5120)
    samples = (
        {"id": number, "kind": int(kinds[number]), "seconds": lengths[number], "data": payload(number, 4000)}
        for number in range(5120)
    )
    store(place.url, samples, place.options, chunk_size=32)
    return place


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 16, "group_by": "kind"}, {"length": "seconds", "max_batch_length": 40, "num_workers": 2}],
    ids=["groups", "lengths"],
)
def test_four_nodes_with_small_caches_download_the_data_about_once(remote, tmp_path, options):
    downloaded, seen = 0, []
    for rank in range(4):
        cache = {"cache_dir": tmp_path / str(rank), "max_cache_size": int(1.4 * 8 * 32 * 4000)}
        ds = sf.StreamingDataset(remote.url, storage_options=remote.options, **cache)
        loader = sf.StreamingDataLoader(
            ds, shuffle=True, shuffle_blocks=32, rank=rank, world_size=4, **options
        )
        with caught_warnings():
            for batch in loader:
                assert batch["data"] == [payload(number, 4000) for number in batch["id"].tolist()]
                seen += real_ids([(batch, loader.padding)])
        downloaded += loader.stats()["bytes_downloaded"]
    assert sorted(seen) == list(range(5120))
    assert 1 <= downloaded / (5120 * 4000) <= 1.3
