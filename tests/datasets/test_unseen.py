"""`unseen` holds what the present pass of a state has not delivered."""

import itertools
import operator
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest

import streamfmt as sf
from streamfmt import CombinedStreamingDataset as Mix
from streamfmt.errors import StateError
from tests.datasets.stock import documents
from tests.support.loading import flat, numbers, store

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changes")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    return numbers(folder, 300, chunk_size=7), numbers(folder, 20, 1000, chunk_size=7)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return store(tmp_path_factory.mktemp("texts"), documents(400), chunk_size=20)


def train(dataset, steps, shuffle=True, state=None):
    loader = sf.StreamingDataLoader(dataset, 10, shuffle, shuffle_blocks=3)
    if state is not None:
        loader.load_state_dict(state, strict=False)
    return list(itertools.islice(loader, steps)), loader.state_dict()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda ds: ds, lambda ds: ds[::-2], lambda ds: ds.split([0.7, 0.3])[0].map(operator.neg)],
    ids=["whole", "reversed", "split"],
)
def test_a_view_holds_the_rest_in_its_own_order_and_can_be_cut_again(sources, view, shuffle):
    dataset = view(sources[0])
    for _ in range(2):
        batches, state = train(dataset, 4, shuffle)
        rest, seen = pickle.loads(pickle.dumps(dataset.unseen(state))), set(flat(batches))
        assert list(rest) == [sample for sample in dataset if sample not in seen]
        assert rest.fingerprint == dataset.unseen(state).fingerprint != dataset.fingerprint
        dataset = rest


def test_on_the_last_batch_nothing_is_unseen_and_after_the_loop_everything(sources):
    loader = sf.StreamingDataLoader(sources[1], 10, True)
    assert [len(sources[1].unseen(loader.state_dict())) for _ in loader] == [10, 0]
    assert list(sources[1].unseen(loader.state_dict())) == list(sources[1])


def test_a_mixture_gives_the_rest_of_each_sources_own_pass(sources):
    large, small = sources
    head, state = train(Mix({"small": small, "large": large}, [1, 1]), 3)
    changed = Mix({"large": large, "small": small}, [1, 3])
    tail, state = train(changed, 4, state=state)
    seen, rest = flat(head + tail), changed.unseen(state)
    assert list(rest) == ["large", "small"]
    assert list(rest["large"]) == list(large.unseen(state)) == sorted(set(large) - set(seen))
    assert Counter([*rest["small"], *(n for n in seen if n >= 1000)]) == dict.fromkeys(small, 3)


def test_an_inner_mixture_gives_the_rest_of_its_own_sources(sources):
    inner = Mix({"large": sources[0]})
    batches, state = train(Mix({"inner": inner, "small": sources[1]}), 3)
    assert list(inner.unseen(state)["large"]) == sorted(set(sources[0]) - set(flat(batches)))


def test_with_weights_a_source_that_has_just_ended_a_pass_is_whole(sources):
    mixture = Mix(sources, [1, 1])
    assert list(map(len, mixture.unseen(train(mixture, 4)[1]))) == [280, 20]


def test_a_state_of_other_samples_is_refused(sources):
    large, small = sources
    for saved, asked, words in [
        (large, large[1:], "300 samples.*299 samples.*call unseen on what the loader read"),
        (Mix(sources), Mix([large, small[1:]]), "Source 1 .* none of the state's sources"),
        (Mix([large, large]), large, "Call unseen on the mixture"),
    ]:
        with pytest.raises(StateError, match=words):
            asked.unseen(train(saved, 2)[1])
    with pytest.raises(StateError, match="not a StreamingDataLoader's state"):
        large.unseen({"epoch": 1})
    with pytest.raises(StateError, match=r"json\.loads"):
        large.unseen("{}")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seq_len", [8, 64])
def test_a_packed_view_gives_the_documents_that_lie_wholly_in_its_undelivered_sequences(
    texts, seq_len, whole
):
    packed = texts[3:].pack(seq_len, whole=whole, pad_value=-1)[1:]
    batches, state = train(packed, 2)
    ahead = Counter(np.concatenate([sample["tokens"] for sample in packed]).tolist())
    ahead -= Counter(np.concatenate([batch["tokens"].ravel() for batch in batches]).tolist())
    del ahead[-1]
    kept = [sample for sample in texts if ahead[sample["id"]] == len(sample["tokens"])]
    left_out = ahead.total() - sum(len(sample["tokens"]) for sample in kept)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        rest = packed.rename({"tokens": "input_ids"}).map(dict).unseen(state)
    assert [sample["id"] for sample in rest] == [sample["id"] for sample in kept]
    assert len(told) == (left_out > 0.05 * seq_len * (len(packed) - 20))
    assert len(rest.pack(2 * seq_len)) == (ahead.total() - left_out) // (2 * seq_len)


def test_a_document_is_whole_across_very_many_sequences(tmp_path):
    packed = store(tmp_path, [{"tokens": np.zeros(50_000, np.uint8)}] * 30).pack(10)
    assert packed.unseen(train(packed, 1, shuffle=False)[1]).indices.tolist() == list(range(1, 30))


def test_what_a_packed_view_leaves_out_is_told_and_above_a_twentieth_warned_of(texts, caplog):
    packed = texts.pack(4)
    assert len(packed.unseen(train(packed, 2, shuffle=False)[1])) > 380
    assert "leaves out" in caplog.text
    with pytest.warns(sf.StreamfmtWarning, match=r"leaves out \d+ tokens of source 'a'"):
        Mix({"a": packed}).unseen(train(packed, 55)[1])


def test_a_state_of_another_seq_len_names_it_and_the_way_on(texts):
    _, state = train(texts.pack(8), 2)
    _, named = train(Mix({"web": texts.pack(8)}), 2)
    _, listed = train(Mix([texts.pack(8)]), 2)
    for refused in (
        lambda: train(texts.pack(16), 0, state=state),
        lambda: texts.pack(16).unseen(state),
        lambda: train(Mix({"web": texts.pack(16)}), 0, state=named),
        lambda: train(Mix([texts.pack(16)]), 0, state=listed),
    ):
        with pytest.raises(StateError, match=r"seq_len=8.*unseen"):
            refused()


@pytest.mark.parametrize("mixed", [False, True])
def test_inside_a_grouped_epoch_the_samples_that_wait_for_their_step_are_unseen(texts, mixed):
    dataset = Mix([texts[:150], texts[150:]], [1, 2]) if mixed else texts
    loader = sf.StreamingDataLoader(dataset, shuffle=True, length="tokens", max_batch_length=40)
    seen = flat(batch["id"] for batch in itertools.islice(loader, 12))
    rest = dataset.unseen(loader.state_dict())
    assert sorted(seen + [sample["id"] for view in (rest if mixed else [rest]) for sample in view]) == list(
        range(400)
    )
