"""The form of a batch, and that building it column by column equals collating its samples."""

import datetime
import decimal
import io
import random
from collections import namedtuple
from fractions import Fraction

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import default_collate

import streamfmt as sf
from tests.support.loading import numbers, store

Pair = namedtuple("Pair", "number twice")


class Ratio(Fraction):
    """A type with a codec."""


def array(generator, dtype, shape):
    return np.random.default_rng(generator.getrandbits(32)).integers(0, 100, shape).astype(dtype)


def tensor(generator, dtype, shape):
    return torch.from_numpy(np.asarray(array(generator, "int64", shape))).to(dtype)


def png(generator):
    PIL.Image.fromarray(array(generator, "uint8", (3, 2))).save(file := io.BytesIO(), "png")
    return file.getvalue()


# Each makes one value from a generator and the sample's number.
STACKED = {
    "bool": lambda g, n: g.random() < 0.5,
    "int": lambda g, n: g.randrange(-(2**63), 2**63),
    "float": lambda g, n: g.gauss(),
    "float32 scalar": lambda g, n: np.float32(g.gauss()),
    "uint8 scalar": lambda g, n: np.uint8(n),
    "bool scalar": lambda g, n: np.bool_(n % 3),
    "0-d array": lambda g, n: np.array(n, np.int16),
    "narrow array": lambda g, n: array(g, "float16", (3,)),
    "wide array": lambda g, n: array(g, "uint8", (20, 30)),
    "long array": lambda g, n: array(g, "uint16", (6000,)),
    "complex array": lambda g, n: array(g, "complex64", (2, 2)),
    "empty array": lambda g, n: array(g, "int32", (2, 0)),
    "transposed array": lambda g, n: array(g, "int8", (2, 3)).T,
    "bfloat16 tensor": lambda g, n: tensor(g, torch.bfloat16, (2, 3)),
    "bool tensor": lambda g, n: tensor(g, torch.bool, (500,)),
    "0-d tensor": lambda g, n: tensor(g, torch.float32, ()),
    "empty tensor": lambda g, n: tensor(g, torch.bfloat16, (0, 2)),
}
LISTED = {
    "none": lambda g, n: None,
    "optional": lambda g, n: None if n % 7 == 1 else n,
    "huge int": lambda g, n: 2**70 if n == 1 else n,
    "int or float": lambda g, n: 1.0 if n == 1 else n,
    "str": lambda g, n: "é" * g.randrange(400),
    "bytes": lambda g, n: g.randbytes(g.randrange(9)),
    "equal lists": lambda g, n: [n, n + 1],
    "ragged lists": lambda g, n: list(range(g.randrange(5))),
    "tuple": lambda g, n: (n, "a"),
    "nested": lambda g, n: {"a": [array(g, "int8", (2,))], "b": tensor(g, torch.int16, (2,))},
    "ragged array": lambda g, n: array(g, "int32", (3000 if n == 1 else g.randrange(5),)),
    "ragged tensor": lambda g, n: tensor(g, torch.bfloat16, (n % 3, 2)),
    "two dtypes": lambda g, n: array(g, "int8" if n == 1 else "int16", (2,)),
    "text array": lambda g, n: np.array(["ab", "cd"]),
    "date": lambda g, n: datetime.date(2000 + n, 1, 2),
    "decimal": lambda g, n: decimal.Decimal(n) / 8,
    "pixels": lambda g, n: PIL.Image.fromarray(array(g, "uint8", (2, 3))),
    "image file": lambda g, n: sf.Image(png(g)),
    "codec": lambda g, n: Ratio(n, 7),
}
MAKERS = STACKED | LISTED


def describe(value):
    """Return plain data that is equal only for values of equal type and content."""
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(describe, value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, PIL.Image.Image):
        return value.mode, value.size, value.tobytes()
    return type(value), value


def draw_samples(generator, form, names):
    """Return some samples, and the keys of the columns that become tensors."""
    lacking = names[-1] if len(names) > 1 and generator.random() < 0.5 else None
    samples = []
    for number in range(generator.randint(5, 40)):
        row = {name: MAKERS[name](generator, number) for name in names if name != lacking or number % 4}
        forms = {"dict": row, "tuple": tuple(row.values()), "value": row[names[0]]}
        samples.append(forms[list(forms)[number % 3] if form == "mixed" else form])
    keys = names if form == "dict" else range(len(names))
    return samples, {key: name in STACKED and name != lacking for key, name in zip(keys, names)}


def collate(samples, form, stacked):
    if form == "mixed":
        return samples
    rows = [s if form == "dict" else dict(enumerate(s if form == "tuple" else [s])) for s in samples]
    columns = {key: [row.get(key) for row in rows] for key in stacked}
    columns = {key: default_collate(column) if stacked[key] else column for key, column in columns.items()}
    return columns if form == "dict" else list(columns.values()) if form == "tuple" else columns[0]


@pytest.mark.parametrize("case", range(2 * len(MAKERS)))
def test_a_batch_equals_its_samples_collated_one_by_one(tmp_path, case):
    sf.register_codec("ratio", Ratio, str, Ratio)
    generator, first = random.Random(case), list(MAKERS)[case // 2]
    bare = first not in ("tuple", "nested")  # which alone would be a sample with columns
    form = generator.choice(["dict", "dict", "tuple", *["value", "mixed"] * bare])
    names = list(dict.fromkeys([first, *generator.sample(list(MAKERS), 0 if form == "value" else 4)]))
    samples, stacked = draw_samples(generator, form, names)
    dataset = store(
        tmp_path,
        samples,
        compression=generator.choice(["zstd", None]),
        chunk_size=generator.choice([3, 100]),
        block_bytes=generator.choice([2000, "2MiB"]),
    )
    loader = sf.StreamingDataLoader(
        dataset, generator.randint(1, 6), shuffle=True, pad_last=case % 3 == 0, num_workers=case % 2
    )
    steps = [loader.indices_at(step) for step in range(len(loader))]
    wanted = [collate([dataset[index] for index in step], form, stacked) for step in steps]
    assert describe(list(loader)) == describe(wanted)
    assert describe(loader.batch_at(-1, epoch=0)) == describe(wanted[-1])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_columns_form_does_not_follow_what_a_batch_holds(tmp_path, workers):
    samples = [{"tokens": [1, 2]}, {"tokens": [3, 4]}, {"tokens": [5], "note": 1}, {"tokens": [6, 7, 8]}]
    assert list(sf.StreamingDataLoader(store(tmp_path, samples), 2, num_workers=workers)) == [
        {"tokens": [[1, 2], [3, 4]], "note": [None, None]},
        {"tokens": [[5], [6, 7, 8]], "note": [1, None]},
    ]


def test_a_mixtures_column_is_a_tensor_only_if_it_is_in_every_source(tmp_path):
    first = store(tmp_path / "a", [{"x": 1, "y": 1, "z": 1}] * 4)
    second = store(tmp_path / "b", [{"x": 2, "y": 2.0}] * 4)
    batches = list(sf.StreamingDataLoader(sf.CombinedStreamingDataset([first, second]), 1))
    assert {str(describe(batch)) for batch in batches} == {
        str(describe({"x": torch.tensor([1]), "y": [1], "z": [1]})),
        str(describe({"x": torch.tensor([2]), "y": [2.0], "z": [None]})),
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_transformed_samples_go_through_default_collate(tmp_path, workers):
    def transform(number):
        return {
            "pair": Pair(number, 2.0 * number),
            "list": [number, "a"],
            "array": np.full(5000, number, np.float32),
            "view": torch.arange(12, dtype=torch.bfloat16).view(3, 4).T[number % 4],
        }

    loader = sf.StreamingDataLoader(numbers(tmp_path, 6).map(transform), 3, num_workers=workers)
    wanted = [default_collate(list(map(transform, range(first, first + 3)))) for first in (0, 3)]
    assert describe(list(loader)) == describe(wanted)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collate_fn_gets_the_list_of_samples_and_may_return_anything(tmp_path, workers):
    samples = [{"a": (number, np.ones(2))} if number % 2 else {"b": [number]} for number in range(5)]
    dataset = store(tmp_path, samples)
    loader = sf.StreamingDataLoader(dataset, 2, collate_fn=lambda given: given, num_workers=workers)
    assert describe(list(loader)) == describe([samples[:2], samples[2:4], samples[4:]])
    loader = sf.StreamingDataLoader(dataset, 2, collate_fn=lambda given: None, num_workers=workers)
    assert list(loader) == [None] * 3


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("compression", ["zstd", None])
def test_a_batch_is_writable_and_outlives_its_loader(place, workers, compression):
    def sample(number):
        ragged = np.full(1 + number % 3 * 9000, number)
        return {"narrow": number, "wide": np.full(9000, number), "ragged": ragged}

    dataset = store(place.url, map(sample, range(24)), place.options, compression=compression)
    loader = sf.StreamingDataLoader(dataset, 4, num_workers=workers, persistent_workers=True)
    kept = []
    for _ in range(2):
        for batch in loader:
            kept.append(batch)
            for values in (batch["narrow"], batch["wide"], *batch["ragged"]):
                values += 100
    loader.close()
    del loader, dataset
    for step, batch in enumerate(kept):
        for row, number in enumerate(range(step % 6 * 4, step % 6 * 4 + 4)):
            assert all((batch[key][row] == number + 100).all() for key in ("narrow", "wide", "ragged"))
        assert batch["wide"].untyped_storage().nbytes() == batch["wide"].nbytes
