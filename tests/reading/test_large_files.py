"""Local datasets of large files, which are read by position and not from a map."""

import gc
import os
import random

import numpy as np
import psutil
import pytest

import streamfmt as sf
from streamfmt.errors import CorruptDataError
from streamfmt.storage import files

COUNT = 120


def sample(n, compressible=False):
    data = random.Random(n).randbytes(20_000 + n)
    rest = {"id": n, "tag": data[:8], "caption": f"{n} " * 90, "row": np.arange(100) * n}
    return {"file": data.hex().encode() if compressible else data, **rest}


def stored(folder, compressible=False, **options):
    with sf.Writer(folder, block_bytes="512KiB", chunk_size=30, **options) as writer:
        for n in range(COUNT):
            writer.write(sample(n, compressible))
    return sf.StreamingDataset(folder)


def open_chunks(folder):
    gc.collect()
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def check_epoch(batches, compressible=False):
    seen = []
    for batch in batches:
        for row, n in enumerate(batch["id"].tolist()):
            for key, value in sample(n, compressible).items():
                assert np.array_equal(batch[key][row], value) if key == "row" else batch[key][row] == value
            seen.append(n)
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize(
    ("compression", "compressible", "workers"), [(None, False, 0), ("zstd", False, 2), ("zstd", True, 0)]
)
def test_every_column_comes_back(tmp_path, compression, compressible, workers):
    dataset = stored(tmp_path / "d", compressible, compression=compression)
    assert dataset[7]["file"] == sample(7, compressible)["file"]
    assert len(open_chunks(tmp_path)) == 1
    check_epoch(sf.StreamingDataLoader(dataset, 16, shuffle=True, num_workers=workers), compressible)


def test_chunks_past_the_share_of_descriptors_are_mapped(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(files, "_MAX_OPEN", len(files._open) + 2)
    dataset = stored(tmp_path / "d")
    assert [dataset[n]["file"] for n in range(COUNT)] == [sample(n)["file"] for n in range(COUNT)]
    assert len(open_chunks(tmp_path)) == 2
    check_epoch(sf.StreamingDataLoader(dataset, 16, shuffle=True))


def test_a_dataset_that_is_dropped_closes_its_files(tmp_path):
    dataset = stored(tmp_path / "d")
    assert dataset[0]["id"] == 0
    assert open_chunks(tmp_path)
    del dataset
    assert not open_chunks(tmp_path)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_damage_names_the_chunk(tmp_path, harm, opened):
    dataset = stored(tmp_path / "d")
    if opened:
        assert len([dataset[n] for n in range(COUNT)]) == COUNT
    chunk = min((tmp_path / "d" / "chunks").iterdir())
    if harm == "cut":
        os.truncate(chunk, 100_000)
    else:
        with chunk.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, 100_000)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1]), 100_000)
    with pytest.raises(CorruptDataError, match=chunk.name):
        list(sf.StreamingDataLoader(dataset, 16))
