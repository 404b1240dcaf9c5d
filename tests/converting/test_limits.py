"""Small input that stands for a huge one, in a process whose memory is watched."""

import gzip
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.raw_input import put

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")

# The usage that a parent is told starts from the parent's own size.
WATCHED = """
import atexit, pathlib
from streamfmt_cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""
ZEROS = gzip.compress(b"0" * (16 << 20))


def watch(name):
    """Return what the command printed, given that it stayed under 500 MB."""
    command = [sys.executable, "-c", WATCHED, "convert", name, "out", "--workers=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert int(result.stdout.split()[-1]) < 500_000
    return result.stdout + result.stderr


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.gz", "a.csv.gz"])
def test_a_line_of_many_gigabytes_is_refused_without_reading_to_its_end(here, name):
    put(here / name, gzip.compress(b'{"a": 1}\n' * (name != "a.txt.gz") * 2) + ZEROS * 512 + b"no gzip")
    told = watch(name)
    assert "larger than 64.0 MiB" in told and "damaged" not in told


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.REGTYPE])
def test_a_huge_header_or_member_of_a_tar_is_refused(here, kind):
    header = tarfile.TarInfo("a.bin")
    header.type, header.size = kind, 4 << 30
    put(here / "a.tar.gz", gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + ZEROS * 256)
    assert "limit" in watch("a.tar.gz")


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_large_value_that_parquet_stores_once_is_not_held_for_every_row(store_schema):
    column = pa.DictionaryArray.from_arrays([0] * 1200, ["x" * 500_000])
    pq.write_table(pa.table({"text": column}), "a.parquet", store_schema=store_schema)
    assert "Wrote 1,200 samples" in watch("a.parquet")
