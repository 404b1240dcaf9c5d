"""zip and rename: any block ends, any views, and the rules on fingerprints and computed data."""

import pickle

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.datasets.columnar.columns import order_marks
from streamfmt.errors import ColumnError, OptionError, StateError
from testbed.remote import Remote, entries, payload
from tests.datasets.stock import VIEWS, Doubled, assert_reads_as, dataset, documents, loaded, plain, relabel
from tests.support.folders import write


def scores(count):
    return [{"score": n / 2, "note": f"note {n}"} for n in range(count)]


def joined(*datasets):
    return [
        {k: v for own in samples for k, v in own.items()} for samples in zip(*map(plain, map(list, datasets)))
    ]


@pytest.mark.parametrize("block_bytes", [30, 170, 10_000])
def test_a_zip_takes_any_block_ends_and_keeps_the_firsts_order(docs, tmp_path, block_bytes):
    other = dataset(tmp_path, scores(90), block_bytes=block_bytes)
    both = docs.zip(other)
    assert (both.fingerprint, both.columns) == (docs.fingerprint, ["id", "tokens", "score", "note"])
    assert_reads_as(both, joined(docs, other))
    ids = [[row["id"] for row in loaded(own, shuffle=True, shuffle_blocks=3)] for own in (docs, both)]
    assert ids[0] == ids[1] != sorted(ids[0])
    assert next(iter(sf.StreamingDataLoader(both, 4)))["score"].tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_a_zip_is_that_of_the_columns_stored_together(docs, tmp_path, name):
    ids = dataset(tmp_path / "ids", [{"id": own["id"], "tokens": 0} for own in docs], chunk_size=10)
    tokens = dataset(tmp_path / "tokens", [{"tokens": own["tokens"]} for own in docs], chunk_size=7)
    together = dataset(tmp_path / "together", documents(90), chunk_size=10)
    view = VIEWS[name](ids.zip(tokens))
    assert_reads_as(view, plain(list(VIEWS[name](together))))


@pytest.mark.parametrize("name", VIEWS)
def test_any_view_zips_with_a_dataset_of_its_length(docs, tmp_path, name):
    view = VIEWS[name](docs)
    other = dataset(tmp_path, scores(len(view)), block_bytes=100)
    both = view.zip(other[::-1])
    assert both.fingerprint == view.fingerprint
    assert_reads_as(both, joined(view, other[::-1]))
    assert plain(list(both[3:9])) == joined(view, other[::-1])[3:9]
    assert both.rename({"score": "x"}).column("x").tolist() == both.column("score").tolist()
    assert plain(list(both.column(view.columns[0]))) == [plain(own[view.columns[0]]) for own in view]
    assert both.column("score").tolist() == [own["score"] for own in other[::-1]]
    assert both[::2].lengths("note").tolist() == [len(own["note"]) for own in other[::-1][::2]]
    shuffled = loaded(both, shuffle=True, shuffle_blocks=3)
    assert [{key: row[key] for key in view[0]} for row in shuffled] == loaded(
        view, shuffle=True, shuffle_blocks=3
    )


@pytest.mark.parametrize("whole", [False, True])
def test_a_shuffled_view_packs_with_a_mask_that_lies_beside_it(docs, tmp_path, whole):
    view = docs.select(np.random.default_rng(0).permutation(90))
    masks = dataset(tmp_path, [{"mask": own["tokens"] + 1} for own in view], chunk_size=17)
    packed = view.zip(masks).pack(12, ["tokens", "mask"], whole=whole, pad_value={"mask": 1})
    samples = plain(list(packed))
    assert [own["tokens"] for own in samples] == plain([own["tokens"] for own in view.pack(12, whole=whole)])
    assert all(own["mask"] == [token + 1 for token in own["tokens"]] for own in samples)
    assert packed.rename({"mask": "x"}).column("x").tolist() == [own["mask"] for own in samples]


def test_a_state_from_before_a_zip_resumes_on_it(docs, tmp_path):
    before = sf.StreamingDataLoader(docs[5:], 8, shuffle=True, seed=3, shuffle_blocks=4)
    batches = iter(before)
    next(batches), next(batches)
    both = docs.zip(dataset(tmp_path, scores(90)))[5:].rename({"note": "text"})
    after = sf.StreamingDataLoader(both, 8, shuffle=True, seed=3, shuffle_blocks=4)
    after.load_state_dict(before.state_dict())
    resumed = list(after)
    assert [batch["id"].tolist() for batch in resumed] == [batch["id"].tolist() for batch in batches]
    assert all(batch["text"] == [f"note {n}" for n in batch["id"].tolist()] for batch in resumed)


def test_a_zipped_or_renamed_column_that_decides_the_order_is_in_the_fingerprint(docs, tmp_path):
    one, two = (dataset(tmp_path / str(n), [{"tokens": [n] * 3, "ids": [n] * 3}] * 90) for n in (1, 2))
    views = [
        docs,
        docs.zip(one),
        docs.zip(two),
        docs.zip(one[::-1]),
        one,
        one.rename({"ids": "tokens", "tokens": "ids"}),
    ]
    assert len({view.pack(5).fingerprint for view in views}) == len(views)
    beside = docs.zip(dataset(tmp_path / "scores", scores(90)))
    assert beside.pack(5).fingerprint == docs.pack(5).fingerprint
    assert order_marks(beside.rename({"note": "text"})._view, "id") == []
    with pytest.raises(StateError, match="fingerprint"):
        sf.StreamingDataLoader(views[2].pack(5)).load_state_dict(
            sf.StreamingDataLoader(views[1].pack(5)).state_dict()
        )


def test_a_grouped_state_covers_the_zipped_column_that_forms_the_groups(docs, tmp_path):
    one, two = (dataset(tmp_path / str(n), [{"bucket": row // n % 2} for row in range(90)]) for n in (1, 3))
    loader = sf.StreamingDataLoader(docs.zip(one), 4, shuffle=True, group_by="bucket")
    batches = iter(loader)
    assert len(set((next(batches)["id"] % 2).tolist())) == 1
    with pytest.raises(StateError):
        sf.StreamingDataLoader(docs.zip(two), 4, shuffle=True, group_by="bucket").load_state_dict(
            loader.state_dict()
        )
    wider = sf.StreamingDataLoader(docs.zip(two).zip(one), 4, shuffle=True, group_by="bucket")
    wider.load_state_dict(loader.state_dict())
    assert plain(list(wider)) == plain(list(batches))


@pytest.mark.filterwarnings("ignore:.*weak shuffle")
def test_four_nodes_download_a_zip_about_once(s3, s3_server, proxy, tmp_path):
    remote, beside = Remote.write(s3, 320), s3_server.place()
    remote.open(s3_server).compute(
        lambda batch: {"half": [own[:1000] for own in batch["data"]]},
        beside.url,
        storage_options=beside.options,
    )
    proxy.reset()
    ids = []
    for rank in range(4):
        options = {"storage_options": proxy.options, "cache_dir": tmp_path / str(rank)}
        both = sf.StreamingDataset(remote.url, **options).zip(sf.StreamingDataset(beside.url, **options))
        cluster = {"rank": rank, "world_size": 4, "ranks_per_node": 1}
        ids += remote.read(sf.StreamingDataLoader(both, 16, shuffle=True, shuffle_blocks=8, **cluster))
    assert sorted(ids) == list(remote.ids)
    assert proxy.bytes_served < 1.2 * 1.5 * remote.size


def test_a_later_column_replaces_an_earlier_one_with_its_function(docs, tmp_path):
    other = dataset(tmp_path, [{"id": f"#{n}"} for n in range(90)])
    both = docs.map({"id": lambda n: -n, "tokens": len}).zip(other.map({"id": str.split}))
    assert both[4] == {"id": ["#4"], "tokens": 7}
    assert both.columns == ["id", "tokens"]


def test_each_sides_functions_see_only_its_own_samples(docs_url, tmp_path):
    first = sf.StreamingDataset(docs_url, transform=lambda own: {"keys": " ".join(own), "old": own["id"]})
    second = dataset(tmp_path / "a", [{"id": -n} for n in range(90)])
    pairs = dataset(tmp_path / "b", [(n, "x") for n in range(90)]).map(
        lambda pair: {"pair": pair[1] * pair[0]}
    )
    both = first.zip(second).zip(pairs)
    assert_reads_as(both, [{"keys": "id tokens", "old": n, "id": -n, "pair": "x" * n} for n in range(90)])
    assert first.zip(second).column("id").tolist() == [-n for n in range(90)]
    with pytest.raises(ColumnError, match=r"Sample 0 of .*zip needs samples that are dicts"):
        first.map(len).zip(second)[0]


def test_a_subclass_zips_through_its_getitem(docs_url, tmp_path):
    other = dataset(tmp_path, scores(3))
    both = Doubled(docs_url).select([40, 2, 40]).zip(other)
    assert_reads_as(both, [{"id": n, **own} for n, own in zip([80, 4, 80], other)])


def test_a_zip_reaches_workers_and_mixtures(docs, tmp_path):
    both = docs.map(relabel).zip(dataset(tmp_path, scores(90))).rename({"note": "text"})
    expected = [{"id": -n, "score": n / 2, "text": f"note {n}"} for n in range(90)]
    assert list(pickle.loads(pickle.dumps(both))) == expected
    mix = sf.CombinedStreamingDataset([both[:30], both[30:]])
    assert sorted(loaded(mix, shuffle=True, num_workers=1), key=lambda row: row["score"]) == expected


def test_decoders_follow_their_columns(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    images = [
        {"image": sf.Image(pillow.new("RGB", (8, 8), (n, n, n)), format="png"), "n": n} for n in range(9)
    ]
    url = write(tmp_path / "images", images)
    decoded = sf.StreamingDataset(url, decode={"image": sf.DecodeImage(4)})
    files = sf.StreamingDataset(url, decode=False).rename({"image": "file"})
    both = dataset(tmp_path / "scores", scores(9)).zip(decoded.rename({"image": "small"})).zip(files)
    batch = next(iter(sf.StreamingDataLoader(both[::-1], 9)))
    assert batch["small"].shape == (9, 3, 4, 4)
    assert batch["small"][:, 0, 0, 0].tolist() == batch["n"].tolist() == list(range(9))[::-1]
    assert batch["file"] == [own["image"] for own in images[::-1]]
    assert decoded.zip(sf.StreamingDataset(url, decode=False))[0] == images[0]
    with pytest.raises(OptionError, match="only one has decode=False"):
        files.zip(sf.StreamingDataset(url))


def test_what_cannot_be_zipped_is_refused(docs, tmp_path):
    with pytest.raises(OptionError, match="one has 90 samples, and the other 89"):
        docs.zip(docs[1:])
    with pytest.raises(ColumnError, match="not all dicts"):
        docs.zip(dataset(tmp_path, range(90)))
    with pytest.raises(OptionError, match="Cannot zip a list"):
        docs.zip([0] * 90)
    assert list(docs[:0].zip(docs[5:5])) == []


def computed(folder, view):
    return dataset(folder, scores(len(view)), metadata={"computed_from": view.fingerprint})


def test_a_computed_dataset_zips_only_with_the_samples_that_it_stems_from(docs, tmp_path):
    first, train = computed(tmp_path / "first", docs), docs.split([0.5, 0.5])[0]
    second, of_train = computed(tmp_path / "second", first), computed(tmp_path / "train", train)
    other = dataset(tmp_path / "other", documents(91)[1:])
    allowed = [
        (docs, first),
        (first, docs),
        (docs.rename({"id": "n"}).map({"n": str}), first.rename({"note": "text"})),
        (train, first.select(train.indices)),
        (train, of_train),
        (docs.zip(first), second),
        (docs.zip(first), other),
    ]
    for one, two in allowed:
        assert plain(list(one.zip(two))) == joined(one, two)
    for one, two in [
        (other, first),
        (first, other),
        (docs[::-1], first),
        (docs, first[::-1]),
        (docs[:45], of_train),
    ]:
        with pytest.raises(OptionError, match="was computed from other samples"):
            one.zip(two)


def test_rename_changes_names_and_nothing_else(docs, docs_url):
    renamed = docs[::-3].map({"id": str}).rename({"id": "tokens", "tokens": "ids"})
    assert (renamed.columns, renamed.fingerprint) == (["tokens", "ids"], docs[::-3].fingerprint)
    assert_reads_as(renamed, [{"tokens": str(own["id"]), "ids": plain(own["tokens"])} for own in docs[::-3]])
    assert docs.map(relabel).rename({"id": "n"})[5] == {"n": -5}
    assert plain(docs.pack(2).rename({"tokens": "input_ids"})[0]) == {
        "input_ids": [0, 1],
        "position_ids": [0, 0],
    }
    # A column that is not read has no claim to its name, and the others stay within reach.
    assert sf.StreamingDataset(docs_url, ["id"]).rename({"id": "tokens"})[7] == {"tokens": 7}
    assert sf.StreamingDataset(docs_url, ["id"]).rename({"id": "n"}).lengths("tokens")[1] == 8


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"idd": "n"}, "Did you mean 'id'"),
        ({"id": "tokens"}, "both be named"),
        ({"id": 1}, "old names and new"),
    ],
)
def test_a_bad_renaming_is_refused(docs, mapping, message):
    with pytest.raises(OptionError, match=message):
        docs.rename(mapping)


@pytest.mark.parametrize("block_samples", [7, 20, 400])
def test_remote_sides_are_downloaded_once_and_both_are_counted(s3, s3_server, proxy, tmp_path, block_samples):
    remote, beside = Remote.write(s3, 400), s3_server.place()
    labels = [{"label": np.random.default_rng(n).bytes(500)} for n in range(400)]
    write(beside, labels, chunk_size=block_samples)
    other = sf.StreamingDataset(beside.url, storage_options=proxy.options, cache_dir=tmp_path)
    first = remote.open(proxy)
    both = first.zip(other)
    mix = sf.CombinedStreamingDataset([both[:100], both[100:], first], [1, 3, 0], 400)
    loader = sf.StreamingDataLoader(mix, 10, shuffle=True, shuffle_blocks=4)
    batches = list(loader)
    assert sorted(remote.read(batches)) == list(range(400))
    assert all(batch["label"] == [labels[n]["label"] for n in batch["id"]] for batch in batches)
    assert 400 * 2500 < loader.stats()["bytes_downloaded"] < 1.1 * 400 * 2500


@pytest.mark.filterwarnings("ignore::streamfmt.StreamfmtWarning")
@pytest.mark.parametrize("limit", [0, "150KB"])
def test_a_local_dataset_zips_with_a_remote_one_in_any_cache(s3, proxy, tmp_path, limit):
    remote = Remote.write(s3, 200)
    both = dataset(tmp_path, scores(200), chunk_size=64).zip(remote.open(proxy, max_cache_size=limit))
    remote.assert_epoch(sf.StreamingDataLoader(both, 10, shuffle=True))
    assert both[150]["score"] == both[150]["id"] / 2 == 75


def test_a_scattered_side_that_outgrows_its_cache_is_read_by_range(s3, proxy, tmp_path):
    remote, order = Remote.write(s3, 200, sample_bytes=10_000), np.random.default_rng(0).permutation(200)
    both = dataset(tmp_path, scores(200), chunk_size=20).zip(
        remote.open(proxy, max_cache_size="500KB").select(order)
    )
    proxy.reset()
    assert remote.read(sf.StreamingDataLoader(both, 10)) == order.tolist()
    assert proxy.bytes_served < 1.3 * remote.size


def test_the_tiny_blocks_of_a_computed_column_share_requests_and_are_still_checked(s3, proxy, tmp_path):
    samples = [{"id": n, "data": payload(n, 20_000)} for n in range(80)]
    files = dataset(tmp_path / "files", samples, chunk_size=2)
    files.compute(lambda batch: {"x": -batch["id"]}, s3.url, ["id"], storage_options=s3.options)

    def read():
        beside = sf.StreamingDataset(s3.url, storage_options=proxy.options, cache_dir=tmp_path / "cache")
        loader = sf.StreamingDataLoader(files.zip(beside.rename({"x": "minus"})), 80, shuffle=True)
        proxy.reset()
        [batch] = loader
        assert (batch["minus"] == -batch["id"]).all()
        return proxy.requests

    assert 0 < read() <= 3  # for 40 blocks
    assert read() == 0
    for path in entries(tmp_path / "cache"):
        path.write_bytes(bytes(byte ^ (place % 97 == 0) for place, byte in enumerate(path.read_bytes())))
    assert read() > 0
