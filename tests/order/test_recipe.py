import re
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamfmt.errors import OptionError
from streamfmt.order.recipe import Recipe
from tests.order.plans import examples


@pytest.mark.parametrize(
    ("weights", "whole"),
    [
        ([0.01, 0.99], [1, 99]),
        ([0.999, 1 - 0.999], [999, 1]),
        ([0.1 + 0.2, 0.7], [3, 7]),
        ((1 / 3, 2 / 3), [1, 2]),
        ([0.123456, 0.876544], [1929, 13696]),
        (np.array([0.1, 0.9], np.float32), [1, 9]),
        ([np.uint8(200), np.int64(100)], [2, 1]),
        ([Fraction(1, 7), Decimal("0.5")], [2, 7]),
        ([3e30, 3e30], [1, 1]),
        ([1, 1e-300], [2**40 - 1, 1]),
        ([10**400, 0], [1, 0]),
        ({0.0: iter([2, 4])}, [1, 2]),
        (None, [3, 5]),
    ],
)
def test_weights_become_the_simplest_whole_numbers(weights, whole):
    assert Recipe([30, 50], weights).describe()["weights"] == [[0, whole]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -0.5, 0]}, "weight -0.5 of source 'b'"),
        ({"weights": [float("nan"), 1, 0]}, "weight nan of source 'a'"),
        ({"weights": [float("inf"), 1, 0]}, "weight inf of source 'a'"),
        ({"weights": [Decimal("NaN"), 1, 0]}, "weight Decimal('NaN') of source 'a'"),
        ({"weights": ["1", 1, 0]}, "weight '1' of source 'a'"),
        ({"weights": [True, 1, 0]}, "weight True of source 'a'"),
        ({"weights": [1, None, 0]}, "weight None of source 'b'"),
        ({"weights": [1, 1, 0.25]}, "source 'empty' is 0.25, but it has no samples"),
        ({"weights": [0, 0, 0]}, "are all 0"),
        ({"weights": [1, 1]}, "2 numbers for 3 sources"),
        ({"weights": 0.5}, "weights=0.5 is not allowed"),
        ({"weights": "110"}, "weights='110' is not allowed"),
        ({"weights": {0, 1, 2}}, "is not allowed. Give a list"),
        ({"weights": {0: [1, 1, 0], 70: [1, -1, 0]}}, "source 'b' from sample 70"),
        ({"weights": {0: 0.5}}, "weights=0.5 from sample 0"),
        ({"weights": {5: [1, 1, 0]}}, "Add the key 0"),
        ({"weights": {0: [1, 1, 0], -5: [1, 1, 0]}}, "key=-5"),
        ({"weights": {0: [1, 1, 0], 0.5: [1, 1, 0]}}, "key=0.5"),
        ({"epoch_size": 0}, "epoch_size=0"),
        ({"epoch_size": 2.5}, "epoch_size=2.5"),
        ({"epoch_size": "longest"}, "'first_exhausted', 'all_exhausted'"),
        ({"weights": [1, 1e-12, 0], "epoch_size": "all_exhausted"}, "raise the smallest weight"),
        ({"run_length": 0}, "run_length=0"),
    ],
)
def test_a_bad_option_is_refused_by_its_value(options, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        Recipe([30, 10**9, 0], names=["a", "b", "empty"], **options)


def test_a_mixture_with_nothing_in_it():
    assert Recipe([0, 0]).length == Recipe([0], epoch_size="all_exhausted").length == 0
    assert Recipe([0, 0]).counts(0) == [0, 0]
    with pytest.raises(OptionError, match="no sources"):
        Recipe([])
    with pytest.raises(OptionError, match="no source has any samples"):
        Recipe([0, 0], epoch_size=5)


@pytest.mark.parametrize(
    ("weights", "epoch_size", "length", "covers_all"),
    [
        (None, None, 60, True),
        (None, "first_exhausted", 60, True),
        (None, 59, 59, False),
        ([1, 1, 0], None, 30, False),
        ([1, 2, 0], None, 30, True),
        ([1, 1, 1], 1e3, 1000, True),
        ([1, 1, 1], "first_exhausted", 30, False),
        ([1, 1, 1], "all_exhausted", 90, True),
        ([0.2, 0.8, 0], "first_exhausted", 25, False),
        ([0.2, 0.8, 0], "all_exhausted", 50, True),
        ({0: [1, 0, 0], 9: [0, 1, 0], 29: [0, 0, 1]}, None, 60, False),
        ({0: [1, 0, 0], 10: [0, 1, 0]}, None, 10, False),
        ({0: [1, 1, 0], 10: [0, 1, 1]}, "first_exhausted", 40, False),
        ({0: [1, 1, 0], 10: [0, 1, 1]}, "all_exhausted", 70, False),
    ],
)
def test_the_epoch_size(weights, epoch_size, length, covers_all):
    recipe = Recipe([10, 20, 30], weights, epoch_size)
    assert (recipe.length, recipe.covers_all) == (length, covers_all)


@examples(80)
@given(
    st.lists(st.tuples(st.integers(1, 10**7), st.integers(1, 99)), min_size=1, max_size=7), st.integers(1, 9)
)
def test_exhaustion_is_exact(sources, run_length):
    lengths, weights = zip(*sources)
    first, every = (Recipe(lengths, weights, f"{rule}_exhausted", run_length) for rule in ("first", "all"))
    assert max(np.subtract(first.counts(first.length), lengths)) == 0
    assert 0 <= min(np.subtract(every.counts(every.length), lengths)) <= 4 * run_length
