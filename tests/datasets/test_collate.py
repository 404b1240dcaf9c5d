"""sf.collate stacks numbers and equal arrays, and leaves all else as it is."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import OptionError
from tests.datasets.stock import dataset


def test_it_gives_the_batch_that_the_loader_builds_by_column(tmp_path):
    samples = [
        {
            "int": n,
            "float": n / 2,
            "flag": n > 1,
            "array": np.full((2, 2), n, "f2"),
            "tensor": torch.full((3,), n, dtype=torch.bfloat16),
            "ids": [n, n],
            "chat": [{"role": "user"}] * n,
            "meta": {str(n): n},
            "text": "x" * n or None,
            "big": 2**70 + n,
        }
        for n in range(3)
    ]
    expected, batch = next(iter(sf.StreamingDataLoader(dataset(tmp_path, samples)))), sf.collate(samples)
    assert list(batch) == list(expected)
    for key, column in expected.items():
        if isinstance(column, torch.Tensor):
            torch.testing.assert_close(batch[key], column)
        else:
            assert batch[key] == column == [sample[key] for sample in samples]


def test_tuples_give_columns_and_lists_are_not_transposed():
    numbers, lists = sf.collate([(1, [1, 2]), (2.5, [3, 4])])
    assert (numbers.tolist(), lists) == ([1, 2.5], [[1, 2], [3, 4]])
    assert sf.collate([[1, 2], [3, 4]]) == [[1, 2], [3, 4]]
    pair = namedtuple("pair", "x y")
    assert sf.collate([pair("a", 1), pair("b", 2)]).x == ["a", "b"]


@pytest.mark.parametrize("place", [0, 5])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"image": np.zeros((1, 4, 4))}, r"\['image'\] has the shape \(1, 4, 4\), but .* \(3, 4, 4\)"),
        ({"image": None}, r"\['image'\] is None"),
        ({"img": np.zeros((3, 4, 4))}, "has the keys 'img', but .* 'image'"),
        ("text", "is of type str"),
    ],
)
def test_the_odd_sample_and_its_key_are_named(place, odd, message):
    samples = [{"image": np.zeros((3, 4, 4))} for _ in range(8)]
    samples[place] = odd
    with pytest.raises(OptionError, match=f"Sample {place} of the batch .*{message}"):
        sf.collate(samples)


def test_ints_that_no_dtype_holds_are_not_rounded():
    assert sf.collate([{"hash": 2**63 + 1}, {"hash": -1}]) == {"hash": [2**63 + 1, -1]}
