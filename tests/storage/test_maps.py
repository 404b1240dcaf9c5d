"""Maps give exactly the range asked for, and hold no descriptor."""

import os

import psutil
import pytest

from streamfmt.errors import CorruptDataError
from streamfmt.storage.maps import map_file

CONTENT = bytes(n % 251 for n in range(70_000))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    return tmp_path / "file"


def mapped(path, start, length):
    with open(path, "rb") as file:
        return map_file(file.fileno(), start, length)


@pytest.mark.parametrize(
    ("start", "length"), [(0, 70_000), (1, 1), (4095, 2), (4096, 4096), (65_537, 4463), (70_000, 0)]
)
def test_a_map_is_exactly_its_range_and_read_only(path, start, length):
    data = mapped(path, start, length)
    assert data.tobytes() == CONTENT[start : start + length]
    with pytest.raises(ValueError, match="WRITEABLE"):
        data.flags.writeable = True


@pytest.mark.parametrize(("start", "length"), [(0, 70_001), (70_001, 0), (-1, 5), (5, -1), (0, 2**70)])
def test_a_range_outside_the_file_is_refused(path, start, length):
    with pytest.raises(CorruptDataError, match="has 70000 bytes"):
        mapped(path, start, length)


def test_maps_hold_no_descriptors(path):
    before = psutil.Process().num_fds()
    maps = [mapped(path, start, 10) for start in range(300)]
    assert psutil.Process().num_fds() <= before
    assert [data[0] for data in maps] == list(CONTENT[:300])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_a_map_lasts_as_long_as_its_last_view(path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    view = memoryview(mapped(path, 5000, 100)[10:])
    assert is_mapped()
    assert view == CONTENT[5010:5100]
    del view
    assert not is_mapped()


def test_a_file_that_cannot_be_mapped_raises(path):
    with open(path, "ab") as file, pytest.raises(PermissionError):
        map_file(file.fileno(), 0, 10)
