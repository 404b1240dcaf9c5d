import collections
import math

import numpy as np
import pytest

from streamfmt.order.permutation import STRIDE, derive, permute, subkeys
from streamfmt.order.turns import take_turns


def chi_squared_excess(counts):
    """Return by how many standard deviations counts are more uneven than chance makes them."""
    counts = np.asarray(counts, float).ravel()
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / math.sqrt(2 * freedom)


def test_every_size_is_permuted():
    for size in [*range(70), *(2**k + step for k in (7, 10, 15) for step in (-1, 0, 1))]:
        assert np.array_equal(np.sort(permute(np.arange(size), size, derive(size))), np.arange(size))


def test_sizes_and_keys_may_differ_by_element():
    sizes = np.resize([1, 3, 16, 17, 900, 2**45], 2 * STRIDE + 5)
    indices, keys = np.arange(len(sizes)) % sizes, subkeys(1, np.arange(len(sizes)))
    together = permute(indices, sizes, keys)
    for row in [*range(12), *range(len(sizes) - 12, len(sizes))]:
        assert together[row] == permute(indices[row], sizes[row], int(keys[row]))


def test_the_input_is_left_alone():
    indices = np.arange(100)
    permute(indices, 100, derive("key"))
    assert np.array_equal(indices, np.arange(100))


@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(IndexError):
        permute(np.array([index]), 20, derive("key"))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_orders_of_a_tiny_size_are_equally_likely(size):
    keys = np.repeat(subkeys(3, np.arange(12_000)), size)
    orders = permute(np.arange(len(keys)) % size, size, keys).reshape(-1, size)
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == math.factorial(size)
    assert chi_squared_excess(list(counts.values())) < 4


@pytest.mark.parametrize("size", [16, 17, 24, 33])
@pytest.mark.parametrize("other", [1, 4, 8])
def test_where_one_index_goes_says_nothing_of_another(size, other):
    keys = subkeys(4, np.arange(20_000))
    first, second = (permute(np.full(len(keys), index), size, keys) for index in (0, other))
    counts = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    assert chi_squared_excess(counts[~np.eye(size, dtype=bool)]) < 4


def test_keys_depend_on_the_parts_types_and_places():
    parts = [(0, 1), (1, 0), ("0", 1), (1,), (-1,), (2**64 + 1,), ("a", "b"), ("ab",), ("ab", ""), ()]
    assert len({derive(*some) for some in parts}) == len(parts)
    assert derive(np.int32(5)) == derive(5)


@pytest.mark.parametrize("lanes", [1, 2, 3, 64, 100, 256, 2**16])
def test_a_round_has_every_lane_once(lanes):
    table = take_turns(subkeys(5, np.arange(3)), lanes)
    assert np.array_equal(np.sort(table), np.tile(np.arange(lanes), (3, 1)))


@pytest.mark.parametrize("run", [2, 16, 64])
def test_a_run_of_turns_has_one_lane_from_each_part_of_the_axis(run):
    parts = take_turns(subkeys(6, np.arange(20)), 256).reshape(-1, run) // (256 // run)
    assert (np.sort(parts) == np.arange(run)).all()
