"""What would not come back the same is refused, and so is what lies past a limit."""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import pathlib

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import OptionError, UnsupportedValueError
from streamfmt.format import limits
from tests.format.sameness import assert_same

Point = collections.namedtuple("Point", "x y")
Record = dataclasses.make_dataclass("Record", [])


class Repeating(dt.tzinfo):
    """A zone whose every time happens twice."""

    def utcoffset(self, moment):
        return dt.timedelta(hours=1 - moment.fold)


def subclass(base, *args):
    return type(f"My{base.__name__}", (base,), {})(*args)


REFUSED = {
    "set": {1},
    "frozenset": frozenset(),
    "range": range(3),
    "object": object(),
    "function": subclass,
    "memoryview": memoryview(b"a"),
    "PosixPath": pathlib.Path("a"),
    "Record": Record(),
    "Point": Point(1, 2),
    "OrderedDict": collections.OrderedDict(a=1),
    "defaultdict": collections.defaultdict(int),
    "Colour": enum.Enum("Colour", "red").red,
    "Level": enum.IntEnum("Level", "low").low,
    "Word": enum.StrEnum("Word", "a").a,
    **{
        f"My{base.__name__}": subclass(base)
        for base in (int, float, str, bytes, list, tuple, dict, np.float64)
    },
    "Mydatetime": subclass(dt.datetime, 2020, 1, 1),
    "MaskedArray": np.ma.array([1], mask=[True]),
    "Parameter": torch.nn.Parameter(torch.ones(1)),
    "Size": torch.Size([1]),
    "dtype object": np.array([None]),
    "dtype [('a'": np.zeros(1, [("a", "i4")]),
    "dtype (numpy.int16": np.zeros(1, (np.int16, [("a", "i1"), ("b", "i1")])),
    "dtype |V2": np.void(b"ab"),
    "zero bytes that end a string": np.bytes_(b"a\0"),
    "torch.sparse_coo": torch.ones(2).to_sparse(),
    "on meta": torch.ones(2, device="meta"),
    "no single offset": dt.datetime(2020, 1, 1, tzinfo=Repeating()),
    "key of type Tensor": {torch.ones(2): 1},
    "key of type Image": {sf.Image(b"a"): 1},
    "key of type tuple": {(float("nan"),): 1},
}


@pytest.mark.parametrize("named", REFUSED)
def test_a_refusal_names_the_sample_the_key_and_the_type(refusal, named):
    value = REFUSED[named]
    assert named in refusal(value)
    message = refusal({"fine": 1, "bad": [{"deep": (value,)}]})
    assert named in message and "key 'bad'" in message


@pytest.mark.parametrize(("named", "plain"), [("Level", "int"), ("Point", "tuple"), ("Parameter", "Tensor")])
def test_a_subclass_s_refusal_names_its_plain_type(refusal, named, plain):
    assert f"a plain {plain}, or call streamfmt.register_codec" in refusal(REFUSED[named])


def test_a_refused_batch_names_its_sample_and_adds_none(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write({"v": 0})
        with pytest.raises(UnsupportedValueError, match="sample 3: key 'v': type set"):
            writer.write_batch({"v": [1, 2, set()]})
    assert list(sf.StreamingDataset(tmp_path)) == [{"v": 0}]


def test_a_name_that_json_would_change_is_refused(refusal):
    assert "surrogate pair" in refusal({"\ud83d\ude00": 1})


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}], ids=["list", "tuple", "dict"]
)
def test_nesting_is_stored_up_to_the_limit(store, refusal, wrap):
    deepest = functools.reduce(lambda value, _: wrap(value), range(limits.MAX_NESTING), dt.time(1))
    assert sf.StreamingDataset(store([{"v": deepest}]))[0] == {"v": deepest}
    assert "nested more than 100 levels" in refusal({"v": wrap(deepest)})


def test_a_value_that_holds_itself_is_refused(refusal):
    loop = []
    loop += [loop, loop]
    assert "holds itself" in refusal(loop)


def test_metadata_is_stored_up_to_the_nesting_limit(store):
    deepest = functools.reduce(lambda value, _: {"a": value}, range(limits.MAX_NESTING), 1)
    assert sf.StreamingDataset(store([], metadata=deepest)).metadata == deepest
    with pytest.raises(OptionError, match="nested more than 100 levels"):
        store([], metadata={"a": deepest})


@pytest.mark.parametrize(
    "value",
    [np.broadcast_to(np.uint8(0), (2**30 + 1,)), torch.zeros(1).expand(2**40), np.zeros((2**31, 0), "u1")],
    ids=["array", "tensor", "empty"],
)
def test_an_array_past_the_size_limit_is_refused_before_it_is_copied(refusal, value):
    assert "past the limit of 1 GiB" in refusal({"v": value})


def test_a_sample_whose_values_together_are_past_the_size_limit_is_refused(refusal):
    assert "past the limit of 1 GiB" in refusal(dict.fromkeys(map(str, range(1025)), bytes(1 << 20)))


def test_dimensions_are_stored_up_to_the_limit(store, refusal):
    assert_same(sf.StreamingDataset(store([np.ones([1] * 32)]))[0], np.ones([1] * 32))
    assert "32 dimensions" in refusal(torch.ones([1] * 33))


def test_columns_and_their_names_are_stored_up_to_the_limits(store, refusal):
    widest = tuple(range(limits.MAX_COLUMNS))
    assert sf.StreamingDataset(store([widest], compression=None))[0] == widest
    assert "more than 4096 columns" in refusal((*widest, 0))
    assert "longer than 1024 bytes" in refusal({"é" * 513: 1})
