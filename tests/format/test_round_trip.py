"""What is written comes back equal and of the same type."""

import datetime as dt
import decimal
import pickle
import tempfile
import zoneinfo
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import streamfmt as sf
from spec import reader as spec_reader
from spec.vectors.tools.notation import notate, register_fraction
from spec.vectors.tools.valid import every_value
from streamfmt.errors import UnsupportedValueError
from streamfmt.format import times
from streamfmt.format.types import TENSOR_DTYPES
from tests.format.sameness import assert_same

PARIS = zoneinfo.ZoneInfo("Europe/Paris")

TEXT = st.text(st.characters(exclude_categories=()), max_size=6)
SHAPES = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
ZONES = st.sampled_from([None, dt.UTC, PARIS, dt.timezone(dt.timedelta(seconds=-1, microseconds=7))])
KEYS = (
    st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=3) | st.tuples(st.integers(), TEXT)
)
ARRAYS = npst.arrays(npst.scalar_dtypes() | npst.unicode_string_dtypes() | npst.byte_string_dtypes(), SHAPES)
TENSORS = st.builds(
    lambda array, name: torch.from_numpy(array).to(getattr(torch, name)),
    npst.arrays("u1", SHAPES),
    st.sampled_from(list(TENSOR_DTYPES)),
)
LEAVES = st.one_of(
    KEYS,
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.complex_numbers(),
    st.binary(min_size=120, max_size=300).map(bytearray),
    st.lists(st.integers(-(2**31) - 1, 2**31), max_size=4),
    ARRAYS,
    ARRAYS.map(np.transpose),
    npst.arrays(npst.scalar_dtypes(), ()).map(lambda array: array[()]),
    TENSORS,
    st.dates() | st.timedeltas() | st.times(timezones=ZONES) | st.datetimes(timezones=ZONES),
    st.decimals() | st.uuids(),
    st.just(frozenset()),  # refused
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=5,
)
SAMPLES = VALUES | st.dictionaries(st.sampled_from("abc"), VALUES)


def holds_a_set(value):
    if isinstance(value, dict | list | tuple):
        return any(map(holds_a_set, value.values() if isinstance(value, dict) else value))
    return isinstance(value, frozenset)


@settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(SAMPLES, min_size=3, max_size=8),
    st.sampled_from(["zstd", None]),
    st.sampled_from([1, 200, 10**6]),
)
def test_any_sample_comes_back_the_same_or_is_refused_by_name(samples, compression, block_bytes):
    kept = []
    with tempfile.TemporaryDirectory() as folder:
        with sf.Writer(folder, compression=compression, block_bytes=block_bytes) as writer:
            for sample in samples:
                if not holds_a_set(sample):
                    writer.write(sample)
                    kept.append(sample)
                    continue
                with pytest.raises(
                    UnsupportedValueError, match=rf"sample {len(kept)}: .*type frozenset"
                ) as caught:
                    writer.write(sample)
                if type(sample) is dict and all(type(key) is str for key in sample):
                    assert f"key {next(key for key in sample if holds_a_set(sample[key]))!r}" in str(
                        caught.value
                    )
        dataset = sf.StreamingDataset(folder)
        assert_same(list(dataset), kept)
        assert_same([dataset[index] for index in range(len(kept))], kept)
        assert list(spec_reader.read_samples(Path(folder))) == notate(kept)


@pytest.mark.parametrize("compression", ["zstd", None])
@pytest.mark.parametrize("longest", [1, 30, 300, 3000, 30_000])
def test_vectors_of_any_length_come_back_however_their_frames_are_cut(store, compression, longest):
    rng = np.random.default_rng(longest)
    lengths = rng.integers(0, longest, 30) * rng.integers(0, 2, 30)
    samples = [{"v": rng.integers(0, 9, length, rng.choice(["u1", "u2", "i8"]))} for length in lengths]
    folder = store(samples, compression=compression, block_bytes=40 * longest)
    assert_same(sf.StreamingDataset(folder).__getitems__(range(30)[::-1]), samples[::-1])
    assert list(spec_reader.read_samples(folder)) == notate(samples)


def test_each_kind_comes_back_from_a_column_of_its_own_and_from_any_container(store):
    register_fraction()
    values = [value for value in every_value() if not isinstance(value, sf.Image)]
    columns = {str(place): value for place, value in enumerate(values)}
    samples = [columns, columns, *values, *({"v": [{1: (value,)}]} for value in values)]
    assert_same(list(sf.StreamingDataset(store(samples[:2]))), samples[:2])
    assert_same(list(sf.StreamingDataset(store(samples[2:]))), samples[2:])


def test_a_field_that_is_null_for_100_000_rows_can_then_be_a_string(store):
    dataset = sf.StreamingDataset(store([*[{"note": None}] * 100_000, {"note": "at last"}]))
    assert dataset.__getitems__([0, 99_999, 100_000]) == [{"note": None}, {"note": None}, {"note": "at last"}]


@pytest.mark.parametrize(
    "column",
    [
        [[1, 2], [], [1, 2, 3, 4, 5]],
        [True, 1, 1.0, np.int64(1), np.float64(1), np.True_],
        [2**63, -(2**70), float("nan"), -0.0, 10**5000 // 10**4000],
        [np.zeros((2, 0)), np.zeros((2, 0))],
        [np.zeros((0, 2)), np.zeros((0, 2))],
        [[True, False], [1, 0], [1.0], [2**31]],
        ["", ""],
        ["\ud83d\ude00", "\U0001f600", "\udcff", "\0"],
    ],
    ids=["ragged", "ones", "extremes", "2x0", "0x2", "lists", "empty", "surrogates"],
)
def test_a_column_keeps_each_value_s_own_type(store, column):
    read = [sample["v"] for sample in sf.StreamingDataset(store({"v": value} for value in column))]
    assert_same(read, column)
    assert [value for value in read if type(value) is str] == [
        value for value in column if type(value) is str
    ]


def test_an_int_too_long_to_print_comes_back(store):
    huge = -(7**20_000)
    assert list(sf.StreamingDataset(store([huge, [huge], {huge: 1}]))) == [huge, [huge], {huge: 1}]


def test_a_nested_dict_keeps_its_order_and_a_sample_takes_the_dataset_s(store):
    dataset = sf.StreamingDataset(store([{"a": 1, "b": 2}, {"b": {"z": 1, "y": 2}, "a": 3}]))
    assert (list(dataset[1]), list(dataset[1]["b"])) == (["a", "b"], ["z", "y"])


def test_odd_column_names_come_back(store):
    sample = dict.fromkeys(
        ["", " ", "a/../b", "\n", '"', "\udc80", "\ud83d", "\U0001f600", "0", "é" * 512], 1
    )
    assert sf.StreamingDataset(store([sample]))[0] == sample


def test_arrays_of_any_layout_come_back_contiguous(store, tmp_path):
    grid = np.arange(24, dtype=">i2").reshape(4, 6)
    mapped = np.memmap(tmp_path / "mapped", "f4", "w+", shape=(3,))
    unaligned = np.frombuffer(bytes(range(17)), "<u8", offset=1)
    arrays = [np.asfortranarray(grid), grid[::-2, 1::3], np.broadcast_to(grid[0], (3, 6)), unaligned, mapped]
    read = list(sf.StreamingDataset(store(arrays)))
    assert_same(read, [np.array(array) for array in arrays])
    assert all(array.flags.c_contiguous and array.flags.aligned for array in read)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_tensors_of_any_layout_come_back_plain(store, dtype):
    grid = (torch.arange(12.0) * (1 + 2j if dtype.is_complex else 1)).reshape(3, 4).to(dtype)
    tracked = grid.clone().requires_grad_()
    tensors = [
        grid[1, 2],
        grid[:0],
        grid[:, :0],
        grid.T,
        grid[:, ::2],
        grid[0].expand(5, 4),
        tracked,
        tracked * 2,
    ]
    tensors += [grid.conj(), grid.conj().imag] if dtype.is_complex else []
    for read, written in zip(sf.StreamingDataset(store(tensors)), tensors, strict=True):
        assert (type(read), read.dtype, read.shape) == (torch.Tensor, written.dtype, written.shape)
        assert torch.equal(read, written) and read.is_contiguous() and not read.requires_grad


def test_times_keep_their_zone_and_fold(store):
    moments = [dt.datetime(2020, 10, 25, 2, 30, tzinfo=PARIS, fold=fold) for fold in (0, 1)]
    moments += [dt.datetime(2020, 3, 29, 2, 30, tzinfo=PARIS), dt.time(2, tzinfo=PARIS), dt.datetime.max]
    read = list(sf.StreamingDataset(store(moments)))
    assert read == moments
    assert [(own.tzinfo, own.fold) for own in read] == [(own.tzinfo, own.fold) for own in moments]


def test_every_zone_that_this_machine_has_keeps_its_name(store):
    names = sorted(zoneinfo.available_timezones())
    moments = [dt.datetime(2020, 7, 1, tzinfo=zoneinfo.ZoneInfo(name)) for name in names]
    assert [moment.tzinfo.key for moment in sf.StreamingDataset(store(moments))] == names


def test_a_zone_of_another_library_becomes_its_offset(store):
    class Nepal(dt.tzinfo):
        def utcoffset(self, moment):
            return dt.timedelta(hours=5, minutes=45)

    moment = dt.datetime(2020, 1, 1, tzinfo=Nepal())
    read = sf.StreamingDataset(store([moment]))[0]
    assert (read, read.tzinfo) == (moment, dt.timezone(moment.utcoffset()))


@pytest.mark.parametrize(
    "zone", ["Mars/Olympus", "Asia/Tokyo", "Europe", "../../x", "/x", "zone.tab", "a/" * 999]
)
def test_a_zone_that_is_unknown_or_has_other_rules_does_not_move_the_instant(zone):
    read = times.from_fields(dt.datetime, ["2020-01-01T01:00:00", 0, 3600 * 10**6, zone])
    assert read == dt.datetime(2020, 1, 1, tzinfo=dt.UTC)


def test_decimals_do_not_depend_on_the_context(store):
    numbers = [decimal.Decimal("1.2345678901234567890123456789012345E+99"), decimal.Decimal("-0.00")]
    plain = sf.StreamingDataset(store(numbers))
    with decimal.localcontext(prec=2, capitals=0):
        other = sf.StreamingDataset(store(numbers))
        read = list(other)
    assert_same(read, numbers)
    assert other.fingerprint == plain.fingerprint


def test_changing_a_value_after_write_changes_nothing_stored(tmp_path):
    def fresh():
        return {"a": np.zeros(3), "t": torch.zeros(3), "b": bytearray(3), "l": [0], "n": [np.zeros(1), {}]}

    sample, batch = fresh(), np.zeros((1, 3))
    with sf.Writer(tmp_path) as writer:
        writer.write(sample)
        writer.write_batch({"a": batch})
        for value in (*sample.values(), batch):
            value[0] = 1
    assert_same(list(sf.StreamingDataset(tmp_path)), [fresh(), {"a": np.zeros(3)}])


@pytest.mark.parametrize("compression", ["zstd", None])
@pytest.mark.parametrize("size", [3, 40_000])
def test_what_is_read_is_writable_and_shares_no_memory(store, compression, size):
    sample = {"a": np.zeros(size), "t": torch.zeros(size), "b": bytearray(size), "n": [np.zeros(size)]}
    dataset = sf.StreamingDataset(store([sample] * 2, compression=compression))
    for read in [dataset[0], *dataset, *dataset.__getitems__([1, 1, 0])]:
        for value in (read["a"], read["t"], read["b"], read["n"][0]):
            assert value[0] == 0
            value[0] = 1


def test_nothing_stored_is_unpickled(store, monkeypatch):
    register_fraction()
    pickled = pickle.dumps(Tripwire())
    folder = store([{"all": every_value(), "bytes": pickled, "nested": [pickled]}])
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *args, **kwargs: pytest.fail("something was unpickled"))
    read = sf.StreamingDataset(folder)[0]
    assert (read["bytes"], read["nested"]) == (pickled, [pickled])


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a stored pickle was run",)
