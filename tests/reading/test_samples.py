"""Samples that are built ahead, column by column, are those that a read of each one alone gives."""

import datetime as dt
import decimal
import uuid

import numpy as np
import pytest

import streamfmt as sf

VALUES = {
    "bool": lambda n: n % 3 == 0,
    "int": lambda n: n - 600,
    "bigint": lambda n: 2**70 + n,
    "float": lambda n: n / 7,
    "complex": lambda n: complex(n, 1),
    "scalar": lambda n: np.float16(n),
    "time scalar": lambda n: np.datetime64(n, "D"),
    "str": lambda n: "é\ud800"[: n % 3],
    "bytes": lambda n: bytes(n % 5),
    "bytearray": lambda n: bytearray(n % 5),
    "ints": lambda n: list(range(1 + n % 4)),
    "array": lambda n: np.full((2, 3), n, np.int16),
    "ragged": lambda n: np.arange(n % 300),
    "text array": lambda n: np.array([f"{n:04}"]),
    "date": lambda n: dt.date.fromordinal(n + 1),
    "datetime": lambda n: dt.datetime.fromtimestamp(n, dt.UTC),
    "timedelta": lambda n: dt.timedelta(n),
    "decimal": lambda n: decimal.Decimal(n) / 4,
    "uuid": lambda n: uuid.UUID(int=n),
    "nested": lambda n: {"pair": (n, [str(n)])},
    "varied": lambda n: [None, n, "x"][n % 3],
}
FORMS = {
    "dict": lambda n: {key: make(n) for key, make in VALUES.items()},
    "tuple": lambda n: tuple(make(n) for make in VALUES.values()),
    "value": VALUES["array"],
    "sparse": lambda n: {"id": n} | ({"extra": n} if n % 2 else {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_reading_gives_the_samples_that_were_written(tmp_path, form):
    written = list(map(FORMS[form], range(1200)))
    with sf.Writer(tmp_path) as writer:
        for sample in written:
            writer.write(sample)
    dataset, expected = sf.StreamingDataset(tmp_path), list(map(repr, written))
    batches = sf.StreamingDataLoader(dataset, 100, collate_fn=list)
    assert list(map(repr, dataset)) == expected
    assert [repr(sample) for batch in batches for sample in batch] == expected
    assert list(map(repr, dataset.__getitems__(range(1199, -1, -1)))) == expected[::-1]


def test_each_sample_owns_its_values(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"array": np.zeros((10, 4)), "list": [[0]] * 10})
    samples = sf.StreamingDataset(tmp_path).__getitems__([3] * 10)
    for sample in samples:
        assert sample["array"].flags.owndata
        sample["array"] += 1
        sample["list"].append(1)
    assert [(sample["array"].sum(), sample["list"]) for sample in samples] == [(4, [0, 1])] * 10
