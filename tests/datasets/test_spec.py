"""Views give what spec/order.md says, now and in every later release."""

import itertools
import json
import random
from pathlib import Path

import pytest

from streamfmt.errors import OptionError
from tests.datasets import reference
from tests.datasets.stock import in_blocks, plain

VECTORS = json.loads((Path(__file__).parents[2] / "spec/vectors/views.json").read_text())


def stored_blocks():
    ids, tokens = itertools.count(), itertools.count()
    return [
        [{"id": next(ids), "tokens": list(itertools.islice(tokens, length))} for length in block]
        for block in VECTORS["blocks"]
    ]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return in_blocks(tmp_path_factory.mktemp("spec") / "dataset", stored_blocks())


def by_product(view, chain):
    for name, given in chain:
        if name == "slice":
            view = view[given["start"] : given["stop"] : given["step"]]
        elif name == "split":
            view = view.split(given["fractions"], given["seed"], by=given["by"])[given["part"]]
        else:
            view = getattr(view, name)(**given)
    layout = view._view.selection.layout
    names = [name for name in ("tokens", "position_ids", "segment_ids") if name in view.columns]
    samples = [s["id"] if "id" in s else [s[name] for name in names] for s in plain(list(view))]
    return _result(view.fingerprint, plain(layout.sizes), plain(layout.arrangement), samples)


def by_reference(chain):
    blocks = stored_blocks()
    samples = [(number, sample) for number, block in enumerate(blocks) for sample in block]
    view = reference.View(VECTORS["fingerprint"], len(blocks), samples)
    for name, given in chain:
        view = getattr(view, name)(**given)
    samples = [sample["id"] if isinstance(sample, dict) else sample for _, sample in view.samples]
    return _result(view.fingerprint, view.layout, view.arrangement, samples)


def _result(*fields):
    return dict(zip(("fingerprint", "layout", "arrangement", "samples"), fields))


@pytest.mark.parametrize("vector", VECTORS["views"], ids=lambda v: "-".join(name for name, _ in v["chain"]))
def test_the_vectors_hold(stored, vector):
    expected = {name: value for name, value in vector.items() if name != "chain"}
    assert by_product(stored, vector["chain"]) == expected
    assert by_reference(vector["chain"]) == expected


def test_random_chains_follow_the_spec(stored):
    generator, compared = random.Random(0), 0
    for _ in range(150):
        chain = []
        for _ in range(generator.randint(1, 4)):
            chain.append(_operation(generator, len(by_reference(chain)["samples"])))
            try:
                result = by_product(stored, chain)
            except OptionError:  # a pack of a pack, or the blocks are too few
                break
            assert result == by_reference(chain), chain
            compared += 1
    assert compared > 200


def _operation(generator, length):
    kind = generator.choice(["slice", "select", "split", "split", "pack"])
    if kind == "slice":
        start, stop = (generator.choice([None, generator.randint(-length, length)]) for _ in range(2))
        return kind, {"start": start, "stop": stop, "step": generator.choice([1, 1, 3, -2])}
    if kind == "select":
        return kind, {"indices": generator.choices(range(-length, length), k=length)}
    if kind == "pack":
        return kind, {
            "seq_len": generator.randint(1, 9),
            "drop_last": generator.random() < 0.5,
            "whole": generator.random() < 0.5,
            "overflow": generator.choice(["split", "truncate", "drop"]),
            "boundary_token": generator.choice([None, generator.randrange(120)]),
        }
    weights = [generator.randint(0, 9), generator.randint(1, 9), generator.randint(0, 2)]
    return kind, {
        "fractions": [weight / sum(weights) for weight in weights],
        "seed": generator.randint(-9, 9),
        "by": generator.choice(["sample", "block"]),
        "part": generator.randrange(3),
    }
