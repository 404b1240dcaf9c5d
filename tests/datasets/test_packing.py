"""Packed sequences equal the documents, joined and cut."""

import random

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format import frames
from tests.datasets.stock import assert_reads_as, dataset, documents, loaded, plain
from tests.support.folders import write

_HOLDERS = [
    list,
    lambda values: np.array(values, np.uint8),
    lambda values: np.array(values, np.uint16),
    lambda values: np.array(values, np.int32),
    lambda values: torch.tensor(values, dtype=torch.int16),
    lambda values: torch.tensor(values, dtype=torch.int64),
    np.array,  # of floats, if it is empty
]


def concatenated(samples, seq_len, drop_last, pad_value):
    """Return the sequences that plain Python makes of these documents."""
    stream = [
        (token, mask, place)
        for sample in plain(samples)
        for place, (token, mask) in enumerate(zip(sample.get("tokens") or (), sample.get("mask") or ()))
    ]
    sequences = []
    for start in range(0, len(stream) - (seq_len - 1) * drop_last, seq_len):
        tokens, masks, places = map(list, zip(*stream[start : start + seq_len]))
        padding = [0] * (seq_len - len(tokens))
        sequence = {
            "tokens": tokens + [pad_value] * len(padding),
            "mask": masks + padding,
            "position_ids": list(map(min, places, range(seq_len))) + padding,
        }
        sequences.append(
            sequence if drop_last else {**sequence, "attention_mask": [1] * len(tokens) + padding}
        )
    return sequences


def _random_documents(generator):
    holders, mask_holders = (
        generator.sample(_HOLDERS[:stop], generator.choice([1, 1, 3])) for stop in (7, 6)
    )
    longest, count = generator.choice([(4, 300), (40, 100), (400, 20), (5000, 3)])
    samples = []
    for number in range(count):
        length = generator.choice([0, *[generator.randint(1, longest)] * 4]) if number else longest
        sample = {
            "tokens": generator.choice(holders)(generator.choices(range(100), k=length)),
            "mask": generator.choice(mask_holders)(generator.choices(range(2), k=length)),
        }
        samples.append(sample if length else generator.choice([sample, {"tokens": None}, {"other": 1}]))
    return samples


@pytest.mark.parametrize("seed", range(24))
def test_packing_equals_plain_concatenation(tmp_path, seed):
    generator = random.Random(seed)
    for _ in range(generator.randint(1, 3)):
        options = {
            "compression": generator.choice([None, "zstd"]),
            "block_bytes": generator.choice([1024, 8192, "2MiB"]),
            "chunk_size": generator.choice([None, None, 30]),
        }
        write(tmp_path / "d", _random_documents(generator), "append", **options)
    stored = sf.StreamingDataset(tmp_path / "d")
    start, stop = sorted(generator.choices(range(len(stored) + 1), k=2))
    views = [stored, stored[start:stop]]
    if len(stored._view.selection.layout.sizes) > 1:
        views.append(stored.split([0.4, 0.6], seed, by="block")[1][1:])
    for view in views:
        seq_len, drop_last = generator.choice([7, 64, 300, 2048]), generator.random() < 0.5
        dtype, pad_value = (
            generator.choice([None, "int32", np.uint8, torch.int16]),
            generator.choice([0, 101]),
        )
        packed = view.pack(seq_len, ["tokens", "mask"], drop_last, dtype=dtype, pad_value=pad_value)
        assert_reads_as(packed, concatenated(list(view), seq_len, drop_last, pad_value), seed)


def test_the_end_is_kept_and_marked_and_positions_restart(tmp_path):
    samples = [{"tokens": list(range(*ends))} for ends in ((1, 4), (4, 9), (9, 18), (18, 20))]
    stored = dataset(tmp_path / "d", samples)
    [batch] = sf.StreamingDataLoader(stored.pack(8, drop_last=False), 3)
    assert batch["tokens"].flatten().tolist() == [*range(1, 20), *[0] * 5]
    assert batch["attention_mask"].flatten().tolist() == [1] * 19 + [0] * 5
    assert batch["position_ids"].tolist() == [
        [0, 1, 2, 0, 1, 2, 3, 4],
        list(range(8)),
        [0, 0, 1, 0, 0, 0, 0, 0],
    ]
    assert {column.dtype for column in batch.values()} == {torch.int64}
    assert [list(sample) for sample in stored.pack(8)] == [["tokens", "position_ids"]] * 2
    assert [s["tokens"].tolist() for s in stored.pack(1)] == [[token] for token in range(1, 20)]
    assert len(stored.pack(20)) == 0


@pytest.mark.parametrize(
    ("dtype", "seq_len", "tokens", "counters"),
    [
        (None, 4, torch.int64, torch.int64),
        (torch.int32, 4, torch.int32, torch.int32),
        ("uint16", 4, torch.uint16, torch.uint16),
        (np.uint8, 256, torch.uint8, torch.uint8),
        (np.uint8, 257, torch.uint8, torch.int32),
        ("float32", 4, torch.float32, torch.int64),
    ],
)
def test_dtype_sets_the_tokens_and_counters_but_no_parallel_column(
    tmp_path, dtype, seq_len, tokens, counters
):
    sample = {"tokens": np.ones(300, np.uint16), "keep": np.ones(300, bool), "weight": torch.ones(300)}
    packed = dataset(tmp_path / "d", [sample]).pack(seq_len, list(sample), False, dtype=dtype)
    batch = next(iter(sf.StreamingDataLoader(packed, 100)))
    assert [column.dtype for column in batch.values()] == [
        tokens,
        torch.bool,
        torch.float32,
        counters,
        counters,
    ]
    assert batch["position_ids"][0].tolist() == list(range(seq_len))


def test_samples_that_are_bare_tokens_can_be_packed(tmp_path):
    stored = dataset(tmp_path / "d", [np.arange(3), None, [3, 4, 5]])
    assert loaded(stored.pack(4)) == [{"tokens": [0, 1, 2, 3], "position_ids": [0, 1, 2, 0]}]
    assert stored.pack(4, "input_ids").columns == ["input_ids", "position_ids"]


@pytest.mark.parametrize("samples", [[], [{"tokens": [], "mask": []}]], ids=["no documents", "no tokens"])
def test_nothing_packs_into_nothing(tmp_path, samples):
    assert_reads_as(dataset(tmp_path / "d", samples).pack(4, ["tokens", "mask"], drop_last=False), [])


def test_a_sequence_is_the_callers_own(tmp_path):
    packed = dataset(tmp_path / "d", [{"tokens": np.arange(8)}], compression=None).pack(4)
    for sample in [packed[0], *packed, *sf.StreamingDataLoader(packed, 1)]:
        for column in sample.values():
            column[:] = -1
    assert plain(packed[0]) == {"tokens": [0, 1, 2, 3], "position_ids": [0, 1, 2, 3]}


@pytest.mark.parametrize("odd_one", [np.array([1], np.uint16), None, np.array([])], ids=str)
def test_short_documents_do_not_each_decode_the_frame_that_they_share(tmp_path, monkeypatch, odd_one):
    samples = [{"tokens": np.arange(n % 9, dtype=np.uint16) if n % 50 else odd_one} for n in range(4000)]
    packed, decoded = dataset(tmp_path / "d", samples).pack(2048), []
    decompress = frames.Decompressor.decompress_within
    monkeypatch.setattr(
        frames.Decompressor,
        "decompress_within",
        lambda *given: decoded.append(given[2].sum()) or decompress(*given),
    )
    assert len(packed[3]["tokens"]) == 2048
    assert 4096 <= sum(decoded) < 5 * 4096


def test_columns_with_a_value_for_each_token_are_cut_alike_unless_a_list_is_given(tmp_path):
    samples = [
        {
            "id": n,
            "tokens": np.arange(n),
            "mask": np.arange(n) > 0,
            "labels": list(range(n)),
            "attention_mask": [1] * n,
            "embedding": np.ones(3),  # as many values in all, but not for each document
            "title": [7] * (n + 1),
        }
        for n in (2, 4)
    ]
    stored = dataset(tmp_path / "d", samples)
    assert plain(stored.pack(3)[0]) == {
        "tokens": [0, 1, 0],
        "mask": [False, True, False],
        "labels": [0, 1, 0],
        "position_ids": [0, 1, 0],
    }
    assert stored.pack(3, ["tokens"]).columns == ["tokens", "position_ids"]
    chosen = sf.StreamingDataset(tmp_path / "d", ["mask", "tokens", "title"])
    assert chosen.pack(3).columns == ["tokens", "mask", "position_ids"]


def test_only_the_packed_slice_needs_the_parallel_column(tmp_path):
    write(tmp_path / "d", [{"tokens": [1, 2]}])
    stored = dataset(tmp_path / "d", [{"tokens": [3, 4], "mask": [0, 1]}], mode="append")
    assert stored[1:].pack(2, ["tokens", "mask"])[0]["mask"].tolist() == [0, 1]
    with pytest.raises(ColumnError, match=r"samples 0 to 0 .* 'mask' and 'tokens' differ in length"):
        stored.pack(2, ["tokens", "mask"])


def test_lengths_that_differ_but_add_up_are_found_when_read(tmp_path):
    pairs = [([1], [1]), ([1, 2], [1]), ([3], [1, 1])]
    stored = dataset(tmp_path / "d", [{"tokens": tokens, "mask": mask} for tokens, mask in pairs])
    with pytest.raises(ColumnError, match=r"In sample 1 of .* differ in length.*column=\['tokens'\]"):
        stored.pack(2)[0]


@pytest.mark.parametrize(
    ("odd", "dtype", "words"),
    [([70000], "uint16", "70000"), ([-1], "uint64", "-1"), (np.array([0.5]), None, "0.5")],
)
def test_a_token_that_the_dtype_would_change_is_refused(tmp_path, odd, dtype, words):
    packed = dataset(tmp_path / "d", [{"tokens": [1]}, {"tokens": odd}]).pack(2, dtype=dtype)
    with pytest.raises(OptionError, match=f"holds {words}, .*dtype="):
        packed[0]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"tokens": "text"}, "holds str.*--tokenize"),
        ({"tokens": np.zeros((2, 2), int)}, "of 2 dimensions"),
        ({"tokens": None}, "only None"),
        ({"tokens": [2**40]}, "32-bit ints"),
        ({"tokens": [True]}, "lists with other items"),
        ({"tokens": 5}, "holds int"),
        ({"tokens": np.zeros(2)}, "float64, not token ids"),
        ({"tokens": torch.zeros(2, dtype=torch.bfloat16)}, "bfloat16"),
        ({"token": [1]}, "Did you mean 'token'"),
        (([1], [2]), "not dicts. Store"),
    ],
)
def test_a_column_that_holds_no_tokens_is_refused(tmp_path, sample, words):
    with pytest.raises(ColumnError, match=words):
        dataset(tmp_path / "d", [sample]).pack(4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda ds: ds.pack(0), "seq_len=0"),
        (lambda ds: ds.pack(8.0), "seq_len=8.0"),
        (lambda ds: ds.pack(8, []), r"column=\[\]"),
        (lambda ds: ds.pack(8, None), "column=None"),
        (lambda ds: ds.pack(8, ["tokens", "position_ids"]), "'position_ids' itself"),
        (lambda ds: ds.pack(8, drop_last="no"), "drop_last='no'"),
        (lambda ds: ds.pack(8, dtype="text"), "dtype='text'"),
        (lambda ds: ds.pack(8, dtype=torch.bfloat16), "dtype=torch.bfloat16"),
        (lambda ds: ds.pack(8, dtype="uint16", pad_value=-100), "pad_value=-100"),
        (lambda ds: ds.map(dict).pack(8), r"ds.pack\(seq_len\).map\(fn\)"),
        (lambda ds: ds.pack(8).pack(4), "another pack"),
        (lambda ds: ds.pack(8, whole="yes"), "whole='yes'"),
        (lambda ds: ds.pack(8, whole=True, overflow="cut"), "overflow='cut'.*'truncate'"),
        (lambda ds: ds.pack(8, ["tokens", "segment_ids"], whole=True), "'segment_ids' itself"),
        (lambda ds: ds.pack(8, pad_value={"token": 1}), "pad_value .*Did you mean 'tokens'"),
        (lambda ds: ds.pack(8, pad_value={"tokens": 0.5}), "pad_value=0.5"),
        (lambda ds: ds.pack(8, boundary_token="</s>"), "boundary_token='</s>'"),
        (lambda ds: ds.pack(8, dtype="uint8", boundary_token=300), "boundary_token=300 does not fit"),
        (lambda ds: ds.documents(0), r"pack\(seq_len\) first"),
        (lambda ds: ds.pack(8).documents(99), "Index 99"),
    ],
)
def test_a_bad_pack_names_the_value_or_the_way_that_works(tmp_path, make, words):
    with pytest.raises(OptionError, match=words):
        make(dataset(tmp_path / "d", documents(4)))
