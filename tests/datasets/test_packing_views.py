"""Any view of any table is packed as the plain reference does it, joined or whole."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import streamfmt as sf
from streamfmt.errors import OptionError, StateError
from tests.datasets import reference
from tests.datasets.stock import assert_reads_as, dataset, documents, loaded, plain
from tests.support.folders import write


def _corpus(generator, count):
    """Return documents whose three columns are stored in three ways."""
    longest, samples = generator.choice([3, 12, 60]), []
    for number in range(count):
        tokens = generator.choices(
            range(1, 30), k=generator.choice([0, *[generator.randint(1, longest)] * 5])
        )
        tokens = tokens if number else [1, 2]
        labels, mask = [token + 100 for token in tokens], [token % 3 == 0 for token in tokens]
        samples.append({"id": number, "tokens": np.array(tokens, np.uint16), "labels": labels, "mask": mask})
    return samples


def _narrowed(generator, view):
    kind = generator.choice(["slice", "step", "select", "filter", "split", "rename"])
    if kind == "slice":
        return view[generator.randint(0, len(view) // 4) : generator.randint(len(view) // 2, len(view))]
    if kind == "step":
        return view[:: generator.choice([2, -1, -3])]
    if kind == "select":
        return view.select(generator.choices(range(len(view)), k=len(view)))
    if kind == "filter":
        modulus = generator.choice([2, 7])
        return view.filter(lambda sample: sample["id"] % modulus, ["id"])
    if kind == "split":
        return view.split([0.3, 0.7], generator.randrange(9))[1]
    return view.rename({"tokens": "ids"}).rename({"ids": "tokens"})


def _as_reference(view):
    layout = view._view.selection.layout
    blocks = layout.blocks_of(np.arange(len(view))).tolist()
    return reference.View(view.fingerprint, len(layout.sizes), list(zip(blocks, plain(list(view)))))


@pytest.mark.parametrize("seed", range(16))
def test_random_chains_of_views_are_packed_as_the_reference_does_it(tmp_path, seed):
    generator = random.Random(seed)
    samples, options = _corpus(generator, 200), {"compression": generator.choice([None, "zstd"])}
    view = dataset(tmp_path / "d", samples, block_bytes=generator.choice([1024, 4096]), **options)
    if seed % 3 == 2:
        parquet.write_table(pa.Table.from_pylist(plain(samples)), tmp_path / "d.parquet", row_group_size=30)
        view = sf.StreamingDataset(tmp_path / "d.parquet")
    if seed % 2:  # one column comes from a dataset with other blocks
        key = generator.choice(["tokens", "labels"])
        view = view.zip(dataset(tmp_path / "e", [{key: own[key]} for own in samples], chunk_size=37))
    for _ in range(generator.randint(1, 3)):
        view = _narrowed(generator, view)
    model = _as_reference(view)
    for whole in (False, True):
        seq_len, drop_last = generator.choice([2, 5, 16]), generator.random() < 0.5
        overflow, boundary = generator.choice(["split", "truncate", "drop"]), generator.choice([None, 7])
        rules = {"whole": whole, "overflow": overflow, "boundary_token": boundary}
        packed = view.pack(seq_len, "tokens", drop_last, **rules)
        plan, expected = model.plan(seq_len, drop_last, whole, overflow), []
        sequences = model.pack(seq_len, drop_last, **rules)
        for (_, spans), (_, (tokens, positions, *segments)) in zip(plan, sequences.samples):
            real = sum(stop - start for _, start, stop in spans)
            sample = {
                "tokens": tokens,
                "labels": [token + 100 if token else -100 for token in tokens],
                "mask": [token > 0 and token % 3 == 0 for token in tokens],
                "position_ids": positions,
            }
            if whole:
                sample["segment_ids"] = segments[0]
            elif not drop_last:
                sample["attention_mask"] = [1] * real + [0] * (seq_len - real)
            expected.append({key: sample[key] for key in packed.columns})
            assert sample.keys() == expected[-1].keys()
        assert_reads_as(packed, expected, seed)
        assert [packed.documents(i) for i in range(len(packed))] == [spans for _, spans in plan]
        assert plain(packed._view.selection.layout.sizes) == sequences.layout


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("packing") / "d", documents(300), block_bytes=1024)


def test_documents_name_the_tokens_of_a_sequence_through_later_views(stored):
    part = stored[17:-9]
    packed = part.pack(150, drop_last=False).rename({"attention_mask": "real"})[::-1]
    for index in range(-len(packed), 0):
        spans = packed.documents(index)
        tokens = np.concatenate([part[document]["tokens"][start:stop] for document, start, stop in spans])
        assert tokens.tolist() == packed[index]["tokens"][: packed[index]["real"].sum()].tolist()


@pytest.mark.parametrize(
    ("overflow", "spans"),
    [
        ("split", [[(0, 0, 1), (1, 8, 10)], [(1, 0, 4)], [(1, 4, 8)], [(2, 0, 4)]]),
        ("truncate", [[(0, 0, 1)], [(1, 0, 4)], [(2, 0, 4)]]),
        ("drop", [[(0, 0, 1)], [(2, 0, 4)]]),
    ],
)
def test_only_a_document_that_does_not_fit_meets_the_overflow_rule(tmp_path, overflow, spans):
    chats = dataset(tmp_path / "d", [{"tokens": [7] * length} for length in (1, 10, 4)])
    packed = chats.pack(4, whole=True, overflow=overflow)
    assert list(map(packed.documents, range(len(packed)))) == spans
    with pytest.raises(
        OptionError, match=r"Sample 1 of .* 10 tokens, more than seq_len=4.* 1 of 3 .*overflow="
    ):
        chats.pack(4, whole=True, overflow="raise")
    assert len(chats.pack(10, whole=True, overflow="raise")) == 2


def test_whole_packing_fills_99_percent_on_the_lengths_of_chats(tmp_path):
    lengths = np.random.default_rng(0).lognormal(np.log(110), 0.8, 6000).astype(int) + 4
    samples = ({"tokens": np.ones(length, np.uint8)} for length in lengths)
    packed = dataset(tmp_path / "d", samples, block_bytes="32KiB", compression=None).pack(1024, whole=True)
    assert np.count_nonzero(packed._view.selection.layout.sizes) > 4
    assert sum(int(batch["tokens"].sum()) for batch in sf.StreamingDataLoader(packed, 64)) == lengths.sum()
    assert lengths.sum() >= 0.99 * 1024 * len(packed)


def test_the_fingerprint_covers_what_decides_the_tokens_and_nothing_else(stored, tmp_path):
    joined, whole = stored.pack(8).fingerprint, stored.pack(8, whole=True).fingerprint
    assert stored.pack(8, overflow="drop", boundary_token=3, pad_value=1).fingerprint == joined
    assert stored.pack(8, drop_last=False, whole=True).fingerprint == whole
    other = dataset(tmp_path / "d", [{"tokens": [1, 2], "weight": 1}] * 300)
    beside = sf.StreamingDataset(tmp_path / "d", ["weight"])
    assert stored.zip(beside).pack(8).fingerprint == joined
    differing = [stored.pack(8, whole=True, overflow="drop"), stored.zip(other).pack(8)]
    assert len({joined, whole, *(view.fingerprint for view in differing)}) == 4


@pytest.mark.parametrize("whole", [False, True])
def test_a_packed_view_survives_pickling_a_cache_without_room_and_further_views(tmp_path, whole):
    write(tmp_path / "d", documents(200), block_bytes=1024)
    expected = loaded(sf.StreamingDataset(tmp_path / "d")[::-2].pack(8, whole=whole))
    packed = sf.StreamingDataset(tmp_path / "d", max_cache_size=1)[::-2].pack(8, whole=whole)
    assert loaded(pickle.loads(pickle.dumps(packed))) == expected
    assert packed.column("tokens").tolist() == [sample["tokens"] for sample in expected]
    assert packed.lengths("tokens").tolist() == [8] * len(expected)
    odd = packed.filter(lambda sample: sample["tokens"][0] % 4 == 1, ["tokens"])
    assert loaded(odd) == [sample for sample in expected if sample["tokens"][0] % 4 == 1]


def test_a_large_plan_reaches_another_process_through_the_cache(stored):
    many = stored.select(np.arange(2_200_000) * 300 // 2_200_000)
    packed = many.pack(100)
    pickled = pickle.dumps(packed)
    assert len(pickled) < len(pickle.dumps(many)) + 100_000
    assert plain(pickle.loads(pickled)[-1]) == plain(packed[-1])


@pytest.mark.parametrize("whole", [False, True])
def test_a_state_of_another_seq_len_is_refused_with_the_way_on(stored, whole):
    state = sf.StreamingDataLoader(stored[::2].pack(12, whole=whole), 2).state_dict()
    with pytest.raises(StateError, match=r"saved with seq_len=12, .*seq_len=24.*pack\(12\).unseen\(state\)"):
        sf.StreamingDataLoader(stored[::2].pack(24, whole=whole), 2).load_state_dict(state)


@pytest.mark.parametrize("whole", [False, True])
def test_four_nodes_download_a_filtered_corpus_about_once(s3, proxy, tmp_path, whole):
    generator = np.random.default_rng(0)
    lengths = generator.geometric(1 / 200, 8000)
    tokens = np.split(generator.integers(1, 50_000, lengths.sum(), np.uint16), lengths.cumsum()[:-1])
    write(s3, ({"tokens": own} for own in tokens), block_bytes="48KiB")
    proxy.reset()
    kept, total = np.flatnonzero(generator.random(len(lengths)) < 0.7), 0
    for node in range(4):
        corpus = sf.StreamingDataset(s3.url, storage_options=proxy.options, cache_dir=tmp_path / str(node))
        packed = corpus.select(kept).pack(128, drop_last=False, whole=whole)
        loader = sf.StreamingDataLoader(packed, 64, shuffle=True, shuffle_blocks=64, rank=node, world_size=4)
        total += sum(int(batch["tokens"][: len(batch["tokens"]) - loader.padding].sum()) for batch in loader)
    assert total == sum(int(tokens[index].sum()) for index in kept)
    assert proxy.bytes_served <= 1.2 * corpus._view.table.stored_bytes
