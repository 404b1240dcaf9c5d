"""NumPy's .npy files."""

import gzip

import numpy as np
import pytest

from tests.sources.mds.make_shards import Trap
from tests.support.raw_input import put, read, same

GRID = np.arange(24, dtype=np.int16).reshape(4, 2, 3)


@pytest.fixture(params=["plain", "gzip"])
def saved(request, tmp_path):
    def save(array, change=bytes):
        np.save(tmp_path / "a.npy", array)
        data = change((tmp_path / "a.npy").read_bytes())
        return put(tmp_path / "a.npy", gzip.compress(data, 1) if request.param == "gzip" else data)

    return save


@pytest.mark.parametrize(
    "array",
    [GRID, np.asfortranarray(GRID), GRID.astype(">f4"), GRID[:, 0, 0], GRID[:, :0], np.array(["a", "bc"])],
)
def test_each_row_is_a_sample(saved, array):
    assert same(read(saved(array)).column("array"), list(array))


def test_fields_are_columns(saved):
    array = np.array([(1, [2.0, 3.0])], [("id", "u1"), ("x", "f4", 2)])
    assert same(read(saved(array)).clean, [{"id": array["id"][0], "x": array["x"][0]}])


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_shared_out(saved, order):
    array = np.arange(700 * 1000, dtype=np.int32).reshape(700, 1000, order=order)
    reading = read(saved(array))
    assert reading.parts == 3 and np.array_equal(reading.column("array"), array)


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data * 2, lambda data: data[:40]])
def test_a_file_of_the_wrong_size_is_reported(saved, change):
    assert len(read(saved(GRID, change)).bad) == 1


def test_pickled_objects_are_never_loaded(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "never loaded" in read(saved(np.array([Trap()]))).bad[0][1]
    assert not (tmp_path / "unpickled").exists()
