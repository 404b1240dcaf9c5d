"""Mixtures whose sources are mixtures, or have different tokenizers."""

import pickle
import warnings

import pytest

import streamfmt as sf
from streamfmt import CombinedStreamingDataset as Mix
from streamfmt.errors import OptionError
from tests.support.loading import store


@pytest.fixture(scope="module")
def abc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nested")
    return [store(folder / str(n), ({"id": 100 * n + i} for i in range(n))) for n in (10, 30, 21)]


def epoch(mixture):
    loader = sf.StreamingDataLoader(mixture, len(mixture), shuffle=True)
    return loader.indices_at(0), loader.state_dict()


@pytest.mark.parametrize("run_length", [1, 4])
@pytest.mark.parametrize(
    ("inner", "outer", "product"),
    [
        (None, None, None),
        ([0.25, 0.75], {"web": 0.8, "c": 0.2}, [0.2, 0.6, 0.2]),
        (None, [2, 1], [1, 3, 2]),
        ([1, 1], None, [20, 20, 21]),
        ([1, 0], {0: [1, 1], 30: [0, 1]}, {0: [1, 0, 1], 30: [0, 0, 1]}),
    ],
)
def test_weights_multiply_and_names_join(abc, inner, outer, product, run_length):
    a, b, c = abc
    nested = Mix(
        {"web": Mix({"a": a, "b": b}, inner, run_length=run_length), "c": c}, outer, run_length=run_length
    )
    assert epoch(nested) == epoch(Mix({"web/a": a, "web/b": b, "c": c}, product, run_length=run_length))
    assert nested["web/b", 3] == b[3]


def test_a_list_gives_its_numbers_as_names_only_beside_names(abc):
    a, b, c = abc
    assert epoch(Mix([Mix([a, Mix([b])]), c])) == epoch(Mix([a, b, c]))
    deep = Mix([Mix({"x": Mix([a, b])}), c], source_key="from")
    assert {sample["from"] for sample in deep} == {"0/x/0", "0/x/1", "1"}


def tagged(sample):
    return {**sample, "tag": sample["part"].upper()}


def test_an_inner_mixture_keeps_its_source_key_and_its_maps(abc):
    a, b, c = abc
    inner = Mix({"a": a, "b": b}, source_key="part")
    outer = pickle.loads(pickle.dumps(Mix({"web": inner.map(tagged), "c": c}, source_key="from")))
    assert outer["web/b", 0] == {"id": 3000, "part": "b", "tag": "B", "from": "web/b"}
    assert outer["c", 0] == {"id": 2100, "from": "c"}
    assert Mix({"web": inner}, source_key="part")["web/a", 0] == {"id": 1000, "part": "web/a"}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda a, b: Mix({"in": Mix([a, b], epoch_size=9)}), "'in' is a mixture with epoch_size=9"),
        (lambda a, b: Mix([Mix([a, b], {0: [1, 1], 5: [1, 2]})]), "0 is a mixture with a schedule"),
        (lambda a, b: Mix([Mix([a, b], run_length=4)]), "run_length=4, but the outer one has run_length=1"),
        (lambda a, b: Mix({"x": Mix({"y": a}), "x/y": b}), "Two sources are called 'x/y'"),
        (lambda a, b: Mix([Mix([a, b]), b], [1, 1, 1]), "3 numbers for 2 sources"),
        (lambda a, b: Mix([Mix([a], source_key="k").map(dict)], source_key="k"), "another source_key"),
    ],
)
def test_what_only_the_outer_mixture_can_decide_is_refused(abc, make, words):
    with pytest.raises(OptionError, match=words):
        make(*abc[:2])


def test_sources_of_two_tokenizers_are_warned_of(abc, tmp_path):
    gpt, renamed, llama = (
        store(tmp_path / name, [{"tokens": [1, 2]}], metadata={"tokenizer": {"name": name, "digest": digest}})
        for name, digest in [("gpt", "1"), ("copy", "1"), ("llama", "2")]
    )
    with pytest.warns(
        sf.StreamfmtWarning, match="tokenizers: source 'a' has 'gpt'.*source 'b/0' has 'llama'"
    ):
        Mix({"a": gpt.pack(2), "b": Mix([llama.pack(2)])})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Mix([gpt, renamed, abc[0], llama], [1, 1, 1, 0])
