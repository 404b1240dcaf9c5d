"""Slices, select, split, filter and map."""

import itertools
import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.datasets.selections import Selection
from streamfmt.errors import ColumnError, OptionError, OutOfRangeError, StateError
from streamfmt.order.lanes import Layout
from tests.datasets import stock
from tests.datasets.stock import VIEWS, assert_reads_as, dataset, loaded, numbers, plain, rows
from tests.support.folders import files, flip, write


@pytest.fixture(scope="module")
def docs(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("views") / "docs", stock.documents(120), chunk_size=9)


def _random_view(generator, view, expected):
    """Return a view of `view`, and the same operation's result on its list."""
    length = len(expected)
    kind = generator.choice(["slice", "slice", "select", "split", "block split", "filter", "map"])
    if kind == "slice":
        ends = (generator.choice([None, generator.randint(-length - 3, length + 3)]) for _ in range(2))
        chosen = slice(*ends, generator.choice([None, 1, 2, 5, -1, -3]))
        return view[chosen], expected[chosen]
    if kind == "select":
        indices = generator.choices(range(-length, length), k=generator.randint(0, 2 * length))
        container = generator.choice([list, iter, np.array, torch.tensor])
        return view.select(container(indices)), [expected[index] for index in indices]
    if kind == "filter":
        modulus, columns = generator.randint(1, 5), generator.choice([None, ["id"]])
        return view.filter(lambda s: s["id"] % modulus, columns), [s for s in expected if s["id"] % modulus]
    if kind == "map":
        return view.map(lambda s: {**s, "id": s["id"] + 1}), [{**s, "id": s["id"] + 1} for s in expected]
    by = (
        "block"
        if kind == "block split" and np.count_nonzero(view._view.selection.layout.sizes) > 1
        else "sample"
    )
    parts = view.split([0.25, 0.75], generator.randrange(99), by=by)
    listed = [list(part) for part in parts]
    assert sorted(listed[0] + listed[1], key=repr) == sorted(expected, key=repr)
    assert by == "block" or abs(len(listed[0]) - length / 4) <= 0.5
    return parts[1], listed[1]


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_views_equal_the_same_operations_on_a_list(tmp_path, seed):
    generator = random.Random(seed)
    samples = [{"id": n, "text": "x" * generator.randrange(300)} for n in range([0, 1, 40, 150][seed % 4])]
    options = generator.choice([{}, {"chunk_size": 7}, {"block_bytes": 1024}, {"block_bytes": 4096}])
    stored = dataset(tmp_path / "d", samples, compression=generator.choice([None, "zstd"]), **options)
    for _ in range(5 if len(samples) > 1 else 2):
        view, expected = stored, samples
        for _ in range(4):
            view, expected = _random_view(generator, view, expected)
            assert_reads_as(view, expected, seed)


@pytest.mark.parametrize("step", [10**30, -(10**30)])
def test_a_slice_takes_any_bounds_that_a_list_takes(docs, step):
    assert [s["id"] for s in docs[::step]] == list(range(120))[::step]
    assert len(docs[-(10**30) : 10**30]) == 120
    assert [s["id"] for s in docs[np.int8(3) : torch.tensor(5)]] == [3, 4]


def test_slices_can_be_taken_of_slices_without_end(tmp_path):
    view = numbers(tmp_path / "d", 2003, chunk_size=500)
    for _ in range(2000):
        view = view[1:]
    assert list(view) == [2000, 2001, 2002]


@pytest.mark.parametrize("indices", [range(0), range(5, 6), range(-3, 4), range(119, -121, -7)], ids=str)
def test_select_takes_a_range(docs, indices):
    assert [s["id"] for s in docs.select(indices)] == [index % 120 for index in indices]


def test_select_keeps_no_tie_to_the_array_that_it_was_given(docs):
    indices = np.array([3, 1])
    view = docs.select(indices)
    indices[:] = 0
    assert [s["id"] for s in view] == [3, 1]


@pytest.mark.parametrize("chunk_size", [None, 64])
def test_a_split_has_exact_disjoint_parts_in_any_order_of_the_fractions(tmp_path, chunk_size):
    stored = numbers(tmp_path / "d", 1000, chunk_size=chunk_size)
    for fractions in itertools.permutations([0.1, 0.2, 0.7]):
        for given in (fractions, np.array(fractions, np.float32), torch.tensor(fractions)):
            assert [len(part) for part in stored.split(given)] == [round(1000 * f) for f in fractions]
        assert sorted(itertools.chain(*stored.split(fractions))) == list(range(1000))


@pytest.mark.parametrize("sizes", [[600], [1] * 600, [1, 50, 0, 9] * 10], ids=["one", "singles", "uneven"])
def test_a_split_is_random_by_its_seed(sizes):
    whole, chosen = Selection(Layout(np.array(sizes))), np.zeros((200, 600))
    for seed, row in enumerate(chosen):
        row[whole.split_samples([150, 450], seed)[0].take(np.arange(150))] = 1
    assert len(np.unique(chosen, axis=0)) == 200
    assert np.abs(chosen.mean(0) - 0.25).max() < 0.153  # five standard deviations
    # A fixed stride would give 0 or 0.25. Each block gives its exact share, which lowers it a little.
    for distance in (1, 2, 4):
        assert abs((chosen[:, distance:] * chosen[:, :-distance]).mean() - 0.25**2) < 0.01


def test_a_split_or_a_slice_holds_nothing_per_sample():
    whole = Selection(Layout(np.full(1000, 4 * 10**9)))
    tracemalloc.start()
    try:
        parts = whole.slice(range(1, 4 * 10**12, 2)).split_samples([10**12 - 1, 10**12 + 1], 0)
        taken = [part.take(np.arange(0, 10**12 - 1, 10**9)) for part in parts]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    assert [part.layout.length for part in parts] == [10**12 - 1, 10**12 + 1]
    assert len(np.unique(taken)) == 2000
    assert (np.array(taken) % 2 == 1).all()


def test_a_split_by_block_keeps_blocks_whole_and_no_part_empty(tmp_path):
    stored = numbers(tmp_path / "d", 200, chunk_size=10)
    parts = [list(part) for part in stored.split([0.01, 0.69, 0.3], 1, by="block")]
    assert list(map(len, parts)) == [10, 130, 60]
    assert [len({n // 10 for n in part}) for part in parts] == [1, 13, 6]


@pytest.mark.parametrize("by", ["sample", "block"])
def test_an_append_does_not_change_the_split_of_the_samples_before_it(tmp_path, by):
    before = numbers(tmp_path / "d", 100, chunk_size=7)
    after = numbers(tmp_path / "d", 50, 100, chunk_size=7, mode="append")
    assert list(after[:100].split([0.3, 0.7], by=by)[0]) == list(before.split([0.3, 0.7], by=by)[0])


def test_filter_decodes_only_the_columns_that_it_names(tmp_path):
    samples = [{"label": n % 3, "blob": random.Random(n).randbytes(5000)} for n in range(30)]
    folder = write(tmp_path / "d", samples)
    flip(folder, files(folder, "chunks")[0])
    stored, seen = sf.StreamingDataset(folder, transform=lambda sample: sample["blob"]), []
    assert len(stored.filter(lambda sample: seen.append(sample) or sample["label"] == 1, ["label"])) == 10
    assert seen == [{"label": n % 3} for n in range(30)]
    with pytest.raises(sf.errors.CorruptDataError):
        stored.filter(bool)


def test_filter_may_name_a_column_that_is_not_read(docs):
    tokens = sf.StreamingDataset(docs._view.table.url, columns=["tokens"])
    assert plain(list(tokens.filter(lambda s: s["id"] == 2, ["id"]))) == [{"tokens": [2] * 4}]


def test_a_failing_predicate_or_map_names_the_stored_sample(docs):
    with pytest.raises(ZeroDivisionError, match=r"Sample 17 of .*docs \(index 7 of its view\)"):
        docs[10:].filter(lambda sample: 1 / (sample["id"] - 17))
    with pytest.raises(KeyError, match=r"Sample 119 of"):
        docs[::-1].map(lambda sample: sample["absent"])[0]


def test_each_view_has_its_own_fingerprint_which_leaves_out_code(docs):
    prints = {name: make(docs).fingerprint for name, make in VIEWS.items()}
    assert len(set(prints.values())) == len(VIEWS)
    assert prints == {name: make(docs).fingerprint for name, make in VIEWS.items()}
    assert docs[1:].map(print).fingerprint == prints["map"]


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_every_view_resumes_on_another_cluster(docs, make):
    def cluster(ranks, batch_size):
        options = {"shuffle": True, "shuffle_blocks": 64, "drop_last": True, "world_size": ranks}
        return [sf.StreamingDataLoader(make(docs), batch_size, rank=r, **options) for r in range(ranks)]

    def steps(loaders):
        return [sorted(itertools.chain(*map(rows, step)), key=repr) for step in zip(*loaders)]

    unbroken, stopped, resumed = steps(cluster(2, 3)), cluster(2, 3)[1], cluster(3, 2)
    list(itertools.islice(stopped, 4))
    state = json.loads(json.dumps(stopped.state_dict()))
    for loader in resumed:
        loader.load_state_dict(state)
    assert len(unbroken) > 6
    assert steps(resumed) == unbroken[4:]
    other = make(docs)[::-1]
    with pytest.raises(StateError, match=f"{make(docs).fingerprint}.*{other.fingerprint}"):
        sf.StreamingDataLoader(other, shuffle=True, shuffle_blocks=64).load_state_dict(state)


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_every_view_can_be_a_source_and_be_pickled(docs, make):
    view = make(docs)
    mix = pickle.loads(pickle.dumps(sf.CombinedStreamingDataset([view, view[:5]])))
    expected = plain(list(view))
    assert sorted(loaded(mix, shuffle=True), key=repr) == sorted(expected + expected[:5], key=repr)


def test_views_keep_the_form_of_their_batches(docs):
    for name in ("slice", "reversed", "select", "split", "block split", "filter"):
        batch = next(iter(sf.StreamingDataLoader(VIEWS[name](docs), 4, shuffle=True)))
        assert (type(batch["id"]), type(batch["tokens"])) == (torch.Tensor, list)


def test_every_view_reaches_the_spawned_worker_of_a_stock_loader(docs):
    views = [make(docs) for make in VIEWS.values()]
    views += [stock.Doubled(docs._view.table.url).select([5, 3])]
    views += [sf.CombinedStreamingDataset(views[:2], source_key="source")]
    joined = torch.utils.data.ConcatDataset(views)
    options = {"collate_fn": plain, "num_workers": 1, "multiprocessing_context": "spawn"}
    batches = torch.utils.data.DataLoader(joined, 200, **options)
    assert list(itertools.chain(*batches)) == plain(list(itertools.chain(*views)))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda ds: ds[::0], OptionError, "step cannot be zero"),
        (lambda ds: ds[1.5:], OptionError, "1.5"),
        (lambda ds: ds.select([0, 120]), OutOfRangeError, "Index 120 .* 120 samples"),
        (lambda ds: ds.select(range(-121, 0)), OutOfRangeError, "Index -121"),
        (lambda ds: ds.select(range(125)), OutOfRangeError, "Index 124"),
        (lambda ds: ds.select([10**30]), OutOfRangeError, f"Index {10**30}"),
        (lambda ds: ds.select(np.array([2**63], np.uint64)), OutOfRangeError, f"Index {2**63}"),
        (lambda ds: ds[:0].select([0]), OutOfRangeError, "Index 0 .* 0 samples"),
        (lambda ds: ds.select([1, 2.5]), OptionError, "2.5 is not an index"),
        (lambda ds: ds.select([[1, 2]]), OptionError, r"\[1, 2\] is not an index"),
        (lambda ds: ds.select(np.zeros((2, 2), int)), OptionError, "flat list"),
        (lambda ds: ds.select(3), OptionError, "3 is not a list"),
        (lambda ds: ds.select(np.ones(120, bool)), OptionError, "flatnonzero"),
        (lambda ds: ds.select(list(torch.ones(3, dtype=torch.bool))), OptionError, "flatnonzero"),
        (lambda ds: ds.split([0.5, 0.6]), OptionError, r"\[0.5, 0.6\] add up to 1.1"),
        (lambda ds: ds.split([]), OptionError, "add up to 0"),
        (lambda ds: ds.split([-0.5, 1.5]), OptionError, "fraction -0.5"),
        (lambda ds: ds.split([float("nan"), 1]), OptionError, "fraction nan"),
        (lambda ds: ds.split([100, 20]), OptionError, "fraction 100"),
        (lambda ds: ds.split(["0.5", 0.5]), OptionError, "fraction '0.5'"),
        (lambda ds: ds.split(0.1), OptionError, "fractions=0.1"),
        (lambda ds: ds.split({0.1, 0.9}), OptionError, "is not a list"),
        (lambda ds: ds.split([1], seed=0.5), OptionError, "seed=0.5"),
        (lambda ds: ds.split([1], by="chunk"), OptionError, "by='chunk'.*'block'"),
        (lambda ds: ds[:9].split([0.5, 0.5], by="block"), OptionError, "2 parts.* lie in 1.*by sample"),
        (lambda ds: ds.filter(None), OptionError, "predicate=None"),
        (lambda ds: ds.filter(bool, ["idd"]), ColumnError, "'idd'. Did you mean 'id'"),
        (lambda ds: ds.filter(bool, "id"), ColumnError, r"\['id'\]"),
        (lambda ds: ds.pack(8).filter(bool, ["id"]), ColumnError, "'id'.*'position_ids'"),
        (lambda ds: ds.map(stock.relabel).filter(bool, ["tokens"]), ColumnError, "after map.*'tokens'"),
        (lambda ds: ds.map(len).filter(bool, ["id"]), ColumnError, "Leave columns out"),
        (lambda ds: ds.map("upper"), OptionError, "fn='upper'"),
    ],
)
def test_a_bad_view_is_refused_when_it_is_made(docs, make, error, words):
    with pytest.raises(error, match=words):
        make(docs)
