"""Zips and balanced mixtures give what spec/order.md says, now and in every later release."""

import json
from pathlib import Path

import pytest

import streamfmt as sf
from tests.datasets import reference
from tests.datasets.stock import in_blocks, plain, rows

VECTORS = json.loads((Path(__file__).parents[2] / "spec/vectors/columns.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return [in_blocks(tmp_path_factory.mktemp("spec"), own["blocks"]) for own in VECTORS["datasets"]]


def plain_views():
    """Return both datasets as the plain reference has them."""
    views = []
    for own in VECTORS["datasets"]:
        samples = [(number, sample) for number, block in enumerate(own["blocks"]) for sample in block]
        views.append(reference.View(own["fingerprint"], len(own["blocks"]), samples))
    return views


def zip_by_product(stored, case):
    first, second = (ds[slice(*bounds)] for ds, bounds in zip(stored, case["slices"]))
    both = first.zip(second).rename(case["rename"])
    packed = both.pack(4, column=[case["pack"]]).fingerprint
    layout = plain(both._view.selection.layout.sizes)
    return {"fingerprint": both.fingerprint, "layout": layout, "packed": packed}


def zip_by_reference(case):
    datasets = plain_views()
    first, second = (view.slice(*bounds, None) for view, bounds in zip(datasets, case["slices"]))
    name = case["pack"]
    stored_name = {new: old for old, new in case["rename"].items()}.get(name, name)
    if stored_name in second.samples[0][1]:
        marks = [datasets[1].fingerprint, stored_name, second.fingerprint]
    else:
        marks = [] if stored_name == name else [datasets[0].fingerprint, stored_name]
    packed = first.child([], "pack", name, 4, True, *marks).fingerprint
    return {"fingerprint": first.fingerprint, "layout": first.layout, "packed": packed}


def classes_by_reference(case):
    first, second = plain_views()
    values = [(own | other)[case["column"]] for (_, own), (_, other) in zip(first.samples, second.samples)]
    members = [[i for i, own in enumerate(values) if own == value] for value in sorted(set(values))]
    sources = [{"indices": own, "fingerprint": first.select(own).fingerprint} for own in members]
    return {"sources": sources, "weights": [float(f"{len(own) ** case['power']:.12g}") for own in members]}


def two_epochs(mixture):
    loader = sf.StreamingDataLoader(mixture, 5, shuffle=True, seed=0, shuffle_blocks=4)
    return [[row["id"] for batch in loader for row in rows(batch)] for _ in range(2)]


@pytest.mark.parametrize("vector", VECTORS["zips"])
def test_the_vectors_of_zips_hold(stored, vector):
    expected = {name: vector[name] for name in ("fingerprint", "layout", "packed")}
    assert zip_by_product(stored, vector) == zip_by_reference(vector) == expected


@pytest.mark.parametrize("vector", VECTORS["balances"])
def test_the_vectors_of_balance_hold(stored, vector):
    assert classes_by_reference(vector) == {name: vector[name] for name in ("sources", "weights")}
    balanced = stored[0].zip(stored[1]).balance(vector["column"], vector["power"])
    fingerprints = [view.fingerprint for view in balanced._mixture.views]
    assert fingerprints == [source["fingerprint"] for source in vector["sources"]]
    sources = [stored[0].select(source["indices"]) for source in vector["sources"]]
    by_hand = sf.CombinedStreamingDataset(sources, vector["weights"])
    assert two_epochs(balanced) == two_epochs(by_hand) == vector["epochs"]
