"""Any rows and columns, read whole or by range, are what the reader made from the spec gives."""

import json
import random

import fsspec
import numpy as np
import pytest

import streamfmt as sf
from spec import reader as spec_reader
from spec.vectors.tools.notation import notate
from streamfmt.errors import CorruptDataError

WORDS = [f"{stem}{number}" for stem in ("stream", "block") for number in range(30)]

#: Between them, these make every kind of segment: narrow, a frame for each value, and cut into runs.
VALUES = {
    "id": lambda rng: rng.randrange(1000),
    "score": lambda rng: rng.random(),
    "point": lambda rng: np.full(3, rng.randrange(9), "f4"),
    "noise": lambda rng: np.frombuffer(rng.randbytes(200), "u1"),
    "image": lambda rng: np.full((20, 20), rng.randrange(9), "u2"),
    "long": lambda rng: np.arange(1500, dtype="i4") * rng.randrange(3),
    "name": lambda rng: rng.choice(["", "é", None, "a name"]),
    "text": lambda rng: " ".join(rng.choices(WORDS, k=rng.choice([0, 30, 90]))),
    "tokens": lambda rng: np.arange(rng.choice([0, 5, 700]), dtype="u2"),
    "file": lambda rng: rng.randbytes(rng.choice([0, 300, 9000])),
    "anything": lambda rng: rng.choice([1, "x" * 400, [1, 2], {"a": [None]}, (b"", 0.5), np.ones(50)]),
}


def write_any(folder, rng, most_rows):
    keys = rng.sample(list(VALUES), rng.randint(1, 6))
    sparse = rng.choice([None, keys[-1]]) if len(keys) > 1 else None
    for mode in ("create", "append")[: rng.randint(1, 2)]:  # versions differ in how they are compressed
        options = {
            "compression": rng.choice(["zstd", "zstd", None]),
            "block_bytes": rng.choice([3000, 60_000, 2 << 20]),
        }
        with sf.Writer(folder, mode, **options) as writer:
            for _ in range(rng.randint(1, most_rows)):
                writer.write({key: VALUES[key](rng) for key in keys if key != sparse or rng.random() < 0.7})
    return sf.StreamingDataset(folder).columns


def publish(folder):
    url = f"memory://{folder.parent.name}-{folder.name}"
    files = [path for path in folder.rglob("*") if path.is_file()]
    fsspec.filesystem("memory").pipe(
        {f"{url}/{path.relative_to(folder)}": path.read_bytes() for path in files}
    )
    return url


def expected(samples, rows, columns):
    return [{key: value for key, value in samples[row]["dict"].items() if key in columns} for row in rows]


def text(samples):
    return json.dumps(samples, sort_keys=True)


def found(samples):
    return [notate(sample)["dict"] for sample in samples]


def ways(folder, url, columns, rows):
    """Yield the rows as they are read in place, from whole blocks, and by range."""
    for place, limit in ((folder, None), (url, "1GB"), (url, 0)):
        dataset = sf.StreamingDataset(place, columns, max_cache_size=limit)
        yield lambda dataset=dataset: dataset.__getitems__(rows)
        yield lambda dataset=dataset: list(dataset.select(rows))


@pytest.mark.parametrize("seed", range(25))
def test_any_rows_and_columns_are_those_of_the_spec(tmp_path, seed):
    rng = random.Random(seed)
    keys = write_any(tmp_path, rng, 300)
    samples, url = list(spec_reader.read_samples(tmp_path)), publish(tmp_path)
    for count in (1, 7, len(samples)):
        columns, rows = rng.sample(keys, rng.randint(1, len(keys))), rng.choices(range(len(samples)), k=count)
        for read in ways(tmp_path, url, columns, rows):
            assert text(found(read())) == text(expected(samples, rows, columns))


def test_with_any_byte_flipped_a_read_gives_the_right_values_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("streamfmt.storage.retry.pause", lambda seconds: None)  # between tries of a download
    outcomes = []
    for seed in range(10):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        keys = write_any(folder, rng, 60)
        samples = list(spec_reader.read_samples(folder))
        for flip in range(4):
            monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(tmp_path / f"cache-{seed}-{flip}"))
            chunk = rng.choice(sorted(folder.glob("chunks/*")))
            sound = chunk.read_bytes()
            damaged = bytearray(sound)
            damaged[rng.randrange(len(sound))] ^= 1 << rng.randrange(8)
            chunk.unlink()
            chunk.write_bytes(damaged)
            columns, rows = (
                rng.sample(keys, rng.randint(1, len(keys))),
                rng.choices(range(len(samples)), k=20),
            )
            for read in ways(folder, publish(folder), columns, rows):
                try:
                    assert text(found(read())) == text(expected(samples, rows, columns))
                    outcomes.append("right")
                except CorruptDataError as error:
                    assert chunk.name in str(error)
                    outcomes.append("error")
            chunk.unlink()
            chunk.write_bytes(sound)
    assert min(map(outcomes.count, ("right", "error"))) > 25


def test_damage_in_a_column_that_is_not_read_does_no_harm(tmp_path):
    with sf.Writer(tmp_path, compression=None) as writer:
        for number in range(500):
            writer.write({"read": f"{number:300}", "other": b"x" * 100})
    [chunk] = tmp_path.glob("chunks/*")
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"y")
    assert [sample["read"] for sample in sf.StreamingDataset(tmp_path, ["read"])] == [
        f"{n:300}" for n in range(500)
    ]
    with pytest.raises(CorruptDataError):
        list(sf.StreamingDataset(tmp_path))


def test_a_filesystem_that_cannot_map_is_read_by_position(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers(0, 9, (2000, 300), "u1")
    with sf.Writer(tmp_path / "d") as writer:
        writer.write_batch({"row": rows, "id": np.arange(2000)})
    refused = []
    monkeypatch.setattr("streamfmt.storage.maps._libc_mmap", lambda *arguments: refused.append(1))
    for place in (tmp_path / "d", publish(tmp_path / "d")):
        [batch] = sf.StreamingDataLoader(sf.StreamingDataset(place), 2000, shuffle=True)
        assert np.array_equal(batch["row"], rows[batch["id"]])
    assert len(refused) >= 2
