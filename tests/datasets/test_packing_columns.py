"""Columns that run beside the tokens are packed and padded rightly, and none is lost in silence."""

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError, StreamfmtWarning
from tests.datasets.stock import dataset, plain

pytestmark = pytest.mark.filterwarnings("error::streamfmt.errors.StreamfmtWarning")


@pytest.mark.parametrize(
    ("name", "odd"),
    [("labels", [1]), ("labels", None), ("weights", np.ones(9, np.int32)), ("keep", [True])],
    ids=["short", "none", "long", "list of bools"],
)
def test_a_column_with_one_odd_row_is_named_and_packed_once_that_row_is_filtered_out(tmp_path, name, odd):
    samples = [{"id": n, "tokens": [n] * (2 + n % 3), name: [n % 2] * (2 + n % 3)} for n in range(1000)]
    if name == "keep":
        samples = [{**sample, name: list(map(bool, sample[name]))} for sample in samples]
    samples[617][name] = odd
    stored = dataset(tmp_path / "d", samples, block_bytes=4096)
    with pytest.warns(StreamfmtWarning, match=f"leaves out the column '{name}'. Sample 617 of .*filter"):
        assert stored.pack(8).columns == ["tokens", "position_ids"]
    with pytest.raises(ColumnError, match=f"Sample 617 of .*'{name}' and 'tokens' differ in length"):
        stored.pack(8, ["tokens", name])
    for sound in (stored.filter(lambda sample: sample["id"] != 617, ["id"]), stored[:617], stored[618:]):
        [batch] = sf.StreamingDataLoader(sound.pack(8), 1000)
        assert torch.equal(batch[name].long(), batch["tokens"] % 2)


@pytest.mark.parametrize("whole", [False, True])
def test_odd_rows_whose_lengths_add_up_can_be_filtered_out(tmp_path, whole):
    samples = [{"tokens": [n, n], "labels": [n] * length} for n, length in enumerate([2, 1, 2, 3, 2])]
    stored = dataset(tmp_path / "d", samples)
    sound = stored.filter(lambda sample: len(sample["labels"]) == 2).pack(6, whole=whole)
    [batch] = sf.StreamingDataLoader(sound, 2)
    assert batch["tokens"].tolist() == batch["labels"].tolist() == [[0, 0, 2, 2, 4, 4]]
    with pytest.raises(ColumnError, match=r"In sample 3 of .* differ in length.*filter"):
        stored.select([0, 2, 3]).pack(6, whole=whole)[0]


@pytest.mark.parametrize("labels", [[[1], [2]], [[1, 2], "text"]], ids=["all shifted", "one is text"])
def test_labels_that_cannot_be_packed_are_always_named(tmp_path, labels):
    stored = dataset(tmp_path / "d", [{"tokens": [1, 2], "labels": own} for own in labels])
    with pytest.warns(StreamfmtWarning, match="leaves out the column 'labels'"):
        stored.pack(2)


def test_lists_of_bools_and_floats_are_packed_and_other_lists_are_passed_over(tmp_path):
    others = {"words": ["a", "b", "c"], "messages": [{"role": "user"}], "scores": [0.5], "tags": [4]}
    samples = [{"tokens": [1, 2, 3], "loss_mask": [False, True, True], "weight": [0.5, 1, 2], **others}] * 2
    packed = dataset(tmp_path / "d", samples).pack(4, drop_last=False)
    assert packed.columns == ["tokens", "loss_mask", "weight", "position_ids", "attention_mask"]
    assert packed[0]["loss_mask"].dtype == bool
    assert [plain(own["loss_mask"]) for own in packed] == [[0, 1, 1, 0], [1, 1, 0, 0]]
    assert [plain(own["weight"]) for own in packed] == [[0.5, 1, 2, 0.5], [1, 2, 0, 0]]


def test_a_list_column_keeps_a_dtype_that_holds_all_its_rows(tmp_path):
    samples = [{"tokens": [1], "keep": [True], "weight": [1]} for _ in range(99)]
    samples[40]["weight"], samples[50] = [0.5], {"tokens": [], "keep": [], "weight": []}
    sequence = dataset(tmp_path / "d", samples).pack(98)[0]
    assert (sequence["keep"].dtype, sequence["weight"].sum()) == (bool, 97.5)


@pytest.mark.parametrize("options", [{"drop_last": False}, {"whole": True}], ids=str)
def test_labels_are_padded_so_that_the_loss_passes_over_them(tmp_path, options):
    sample = {"tokens": [1, 2], "labels": np.array([1, 2], np.uint16), "keep": np.ones(2, bool)}
    stored = dataset(tmp_path / "d", [sample])
    assert stored.pack(2)[0]["labels"].dtype == np.uint16
    padded = stored.pack(3, pad_value=9, **options)[0]
    assert padded["labels"].dtype == np.int64
    assert [plain(padded[key]) for key in sample] == [[1, 2, 9], [1, 2, -100], [True, True, False]]
    chosen = stored.pack(3, pad_value={"labels": 7, "keep": True}, **options)[0]
    assert (chosen["labels"].dtype, chosen["keep"].dtype) == (np.uint16, bool)
    assert [plain(chosen[key]) for key in sample] == [[1, 2, 0], [1, 2, 7], [True, True, True]]
    with pytest.raises(OptionError, match="pad_value has None for 'keep'"):
        stored.pack(3, pad_value={"keep": None}, **options)


def test_a_boundary_token_ends_a_document_inside_a_stored_row(tmp_path):
    stored = dataset(tmp_path / "d", [np.array([5, 0, 6, 7, 0, 0, 8], np.uint16)])
    joined = stored.pack(5, drop_last=False, boundary_token=0)
    assert [plain(own["position_ids"]) for own in joined] == [[0, 1, 0, 1, 2], [0, 0, 0, 0, 0]]
    assert plain(stored.pack(9, whole=True, boundary_token=0)[0]["segment_ids"]) == [
        1,
        1,
        2,
        2,
        2,
        3,
        4,
        0,
        0,
    ]


def test_a_model_gives_each_packed_document_the_loss_that_it_has_alone(tmp_path):
    transformers = pytest.importorskip("transformers")
    from streamfmt.integrations.transformers import causal_lm_collate

    generator = np.random.default_rng(0)
    tokens = [generator.integers(0, 50, length) for length in (5, 9, 3, 21, 12, 2, 7, 16, 4)]
    chats = dataset(tmp_path / "d", [{"tokens": own, "labels": own} for own in tokens])
    packed = chats.pack(16, whole=True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)

    def token_losses(batch):
        logits, labels = model(**batch).logits[:, :-1], batch["labels"][:, 1:]
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")

    batch = causal_lm_collate(list(packed))
    losses, segments = token_losses(batch), torch.from_numpy(packed.column("segment_ids"))[:, :-1]
    assert not losses[segments == 0].any()
    assert segments.max() > 2
    for row in range(len(packed)):
        for number, (document, start, stop) in enumerate(packed.documents(row), 1):
            ids = torch.from_numpy(tokens[document][None, start:stop])
            alone = token_losses({"input_ids": ids, "labels": ids}).sum()
            assert losses[row, segments[row] == number].sum() == pytest.approx(float(alone), rel=1e-4)
