"""`streamfmt export`: what becomes of each type of value, and that no change goes unsaid."""

import base64
import datetime as dt
import io
import json
import math
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamfmt as sf
from spec.vectors.tools import damaged, valid
from tests.support.folders import run, write

NOON = dt.datetime(2024, 5, 6, 12, 0, 0, 7)
PARIS, TOKYO = (NOON.replace(tzinfo=ZoneInfo(zone)) for zone in ("Europe/Paris", "Asia/Tokyo"))
ID = uuid.UUID(int=5)


def to_parquet(folder, samples):
    """Return the table and the notes."""
    result = run("export", write(folder, samples, chunk_size=2), folder / "out.parquet")
    return pq.read_table(folder / "out.parquet"), result.stderr


@pytest.mark.parametrize(
    ("value", "text", "note"),
    [
        ([None, True, 1, 1.0, -(2**70), "\ud800"], f'[null, true, 1, 1.0, {-(2**70)}, "\\ud800"]', None),
        pytest.param(10**5000, "1" + "0" * 5000, None, id="huge"),
        ([math.nan, -math.inf], "[NaN, -Infinity]", "strict JSON"),
        ({"a": (1, b"\xff")}, '{"a": [1, "/w=="]}', "tuples as lists; bytes as base64"),
        ({1: "a", "1": "b"}, '[[1, "a"], ["1", "b"]]', "[key, value]"),
        (1 + 2j, "[1.0, 2.0]", "complex"),
        (np.array([[1, 2]], ">u2"), "[[1, 2]]", "arrays"),
        (np.array([0.1, np.nan], "f4"), "[0.10000000149011612, NaN]", "strict JSON"),
        (np.array([b"a"]), '["YQ=="]', "base64"),
        (np.array([["2024-05"]], "M8"), '[["2024-05"]]', "NumPy times"),
        (np.timedelta64(5, "ns"), '"5 nanoseconds"', "NumPy times"),
        (np.bool_(True), "true", "scalars"),
        (sf.Image(b"file"), '"ZmlsZQ=="', "image files"),
        (
            [PARIS, NOON.date(), NOON.time()],
            '["2024-05-06T12:00:00.000007+02:00", "2024-05-06", "12:00:00.000007"]',
            "ISO",
        ),
        ([dt.timedelta(days=1), dt.timedelta(seconds=-1.5)], '["PT86400S", "-PT1.5S"]', "durations"),
        (Decimal("1.50"), '"1.50"', "decimals"),
        (ID, f'"{ID}"', "UUIDs"),
    ],
)
def test_json(tmp_path, value, text, note):
    result = run("export", write(tmp_path, [{"x": value}] * 2))
    assert result.stdout == f'{{"x": {text}}}\n' * 2
    notes = result.stderr.splitlines()
    assert [line.startswith("Note: In the column 'x'") and note in line for line in notes] == [True] * bool(
        note
    )


@pytest.mark.parametrize(
    ("values", "kind", "expected", "note"),
    [
        ([1, None, -5], pa.int64(), ..., None),
        ([None, None], pa.null(), ..., None),
        ([True, False], pa.bool_(), ..., None),
        (["a", None], pa.string(), ..., None),
        ([b"a", bytearray(b"b")], pa.binary(), ..., None),
        ([1, 2**64 - 1], pa.uint64(), ..., "as uint64"),
        ([1, 1.5], pa.float64(), ..., "as float64"),
        ([2**53 + 1, 1.5], pa.string(), ["9007199254740993", "1.5"], "JSON text"),
        ([-1, 2**63], pa.string(), ["-1", str(2**63)], "JSON text"),
        ([True, 1, "1", None], pa.string(), ["true", "1", '"1"', None], "JSON text"),
        (["a", "\ud800"], pa.string(), ['"a"', '"\\ud800"'], "JSON text"),
        ([[], [1, 2], [None, 2**40]], pa.list_(pa.int64()), ..., None),
        ([[1, "a"], []], pa.list_(pa.string()), [["1", '"a"'], []], "JSON text"),
        ([(1.5,), [2.5]], pa.list_(pa.float64()), [[1.5], [2.5]], "tuples"),
        ([{"a": [1]}, None], pa.struct({"a": pa.list_(pa.int64())}), ..., None),
        ([{"a": 1}, {}], pa.struct({"a": pa.int64()}), [{"a": 1}, {"a": None}], "lacks as null"),
        ([{}, {}], pa.string(), ["{}", "{}"], "JSON text"),
        ([{1: 2}], pa.string(), ["[[1, 2]]"], "JSON text"),
        ([np.arange(2, dtype="u2"), None], pa.list_(pa.uint16()), [[0, 1], None], "arrays"),
        ([np.arange(2, dtype="u2"), np.array([-1], "i1")], pa.list_(pa.int32()), [[0, 1], [-1]], "as int32"),
        ([np.float32(0.5)], pa.float32(), [0.5], None),
        ([np.array([0.5], "f2")], pa.list_(pa.float32()), [[0.5]], "as float32"),
        (
            [np.ones((1, 2), ">u2"), np.ones((2, 0), "u2")],
            pa.list_(pa.list_(pa.uint16())),
            [[[1, 1]], [[], []]],
            "arrays",
        ),
        ([np.array([True]), np.array([], bool)], pa.list_(pa.bool_()), [[True], []], "arrays"),
        ([np.array(["ab"])], pa.list_(pa.string()), [["ab"]], "arrays"),
        ([np.array(["2024-05-06", "NaT"], "M8[D]")], pa.list_(pa.date32()), [[NOON.date(), None]], "NaT"),
        ([NOON], pa.timestamp("us"), ..., None),
        ([PARIS], pa.timestamp("us", "Europe/Paris"), ..., None),
        ([PARIS, TOKYO], pa.timestamp("us", "UTC"), ..., "in UTC"),
        ([NOON, PARIS], pa.string(), [f'"{NOON.isoformat()}"', f'"{PARIS.isoformat()}"'], "JSON text"),
        ([NOON.date()], pa.date32(), ..., None),
        ([NOON.time()], pa.time64("us"), ..., None),
        ([dt.timedelta(seconds=-1.5)], pa.duration("us"), ..., None),
        ([Decimal("1.50"), Decimal("-1E+3")], pa.decimal128(6, 2), ..., "2 places"),
        ([Decimal("NaN")], pa.string(), ['"NaN"'], "JSON text"),
        ([ID], pa.string(), [str(ID)], "UUIDs"),
    ],
)
def test_parquet(tmp_path, values, kind, expected, note):
    table, notes = to_parquet(tmp_path, [{"x": value} for value in values])
    assert table.schema.field("x").type == kind
    assert table["x"].to_pylist() == (values if expected is ... else expected)
    assert note in notes if note else notes == ""


def test_parquet_keeps_nanoseconds(tmp_path):
    table, _ = to_parquet(tmp_path, [{"x": np.datetime64(1, "ns")}, {"x": dt.datetime(1970, 1, 1, 0, 0, 1)}])
    assert table["x"].cast(pa.int64()).to_pylist() == [1, 10**9]


@pytest.mark.parametrize(
    ("samples", "rows"),
    [
        ([], []),
        ([1, 2], [{"value": 1}, {"value": 2}]),
        ([("a", 1), ("b",)], [{"0": "a", "1": 1}, {"0": "b", "1": None}]),
        ([{}, {}], [{"value": "{}"}] * 2),
        ([{"a": 1}, 2], [{"value": '{"a": 1}'}, {"value": "2"}]),
        (
            [{"a": 1}, {}, {"b": "late"}],
            [{"a": 1, "b": None}, {"a": None, "b": None}, {"a": None, "b": "late"}],
        ),
    ],
)
def test_parquet_has_a_row_for_every_form_of_sample(tmp_path, samples, rows):
    assert to_parquet(tmp_path, samples)[0].to_pylist() == rows


@pytest.mark.parametrize(
    "samples", [[{"\ud800": 1}], [{"x": np.datetime64(1, "ns")}, {"x": dt.datetime(9999, 1, 1)}]]
)
def test_what_parquet_cannot_hold_is_refused(tmp_path, samples):
    message = run("export", write(tmp_path, samples), tmp_path / "out.parquet", status=1).stderr
    assert "Export JSON Lines" in message
    assert not (tmp_path / "out.parquet").exists()


def test_parquet_is_written_in_groups(tmp_path):
    file = tmp_path / "out.parquet"
    run("export", write(tmp_path, [{"x": bytes(1 << 20)}] * 40), file)
    assert pq.ParquetFile(file).num_row_groups == 5


@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "CMYK", "I;16", "F"])
def test_a_pil_image_keeps_its_mode_and_pixels(tmp_path, mode):
    image = PIL.Image.linear_gradient("L").resize((5, 4)).convert(mode)
    table, _ = to_parquet(tmp_path, [image])
    file = base64.b64decode(json.loads(run("export", tmp_path).stdout))
    assert table["value"][0]["bytes"].as_py() == file
    back = PIL.Image.open(io.BytesIO(file))
    assert (back.mode, back.tobytes()) == (mode, image.tobytes())


def test_tensors_become_lists(tmp_path):
    import torch

    table, _ = to_parquet(
        tmp_path, [{"x": torch.tensor([[1.5]], dtype=torch.bfloat16), "y": torch.tensor(3)}]
    )
    assert table.to_pylist() == [json.loads(run("export", tmp_path).stdout)] == [{"x": [[1.5]], "y": 3}]


def test_a_codecs_values_need_no_codec(tmp_path):
    class Point:
        pass

    sf.register_codec("export-point", Point, lambda point: [1, 2], lambda stored: Point())
    sf.register_codec("export-range", range, len, range)
    write(tmp_path, [{"at": Point()}, {"inside": [range(3)]}, {"at": None}])
    command = [sys.executable, "-m", "cli.main", "export", tmp_path]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2]
    )
    assert result.stdout == '{"at": [1, 2]}\n{"inside": [3]}\n{"at": null}\n'
    assert "'export-point'" in result.stderr
    assert "'export-range'" in result.stderr


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


def holds(found, value):
    """Tell whether a cell has all of a value: as it is, with nulls for absent keys, or as JSON text."""
    if isinstance(found, dict):
        return found.keys() >= value.keys() and all(holds(found[key], value.get(key)) for key in found)
    if isinstance(found, list):
        return len(found) == len(value) and all(map(holds, found, value))
    same = found == value and isinstance(found, bool) == isinstance(value, bool)
    return same or found == json.dumps(value, ensure_ascii=False) or json.loads(found) == value


@given(st.lists(JSON, min_size=1, max_size=4))
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
def test_any_json_values_survive_both_formats(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("values")
    table, _ = to_parquet(folder, [{"x": value} for value in values])
    assert holds(table["x"].to_pylist(), values)
    assert repr([json.loads(line)["x"] for line in run("export", folder).stdout.splitlines()]) == repr(values)


def test_a_parquet_map_is_exported_as_a_map(tmp_path):
    rows = [{"m": [], "tags": [("a", "x"), ("a", "y")]}, {"m": [("k", 1), ("l", None)], "tags": []}]
    table, notes = to_parquet(tmp_path, rows)
    assert table["m"].to_pylist() == [row["m"] for row in rows] and "'m'" not in notes
    assert table["tags"].to_pylist() == [[["a", "x"], ["a", "y"]], []]


@pytest.mark.parametrize("command", ["head", "export out.jsonl", "export out.parquet"])
def test_a_forged_value_of_great_depth_gets_one_message(tmp_path, command):
    valid.write(tmp_path / "forged", *damaged.SOUND)
    damaged.value(["list", "", []], b"\x91" * 1000 + b"\0")(tmp_path / "forged")
    name, *files = command.split()
    result = run(name, tmp_path / "forged", *(tmp_path / file for file in files), status=1)
    assert "nested more than 100 levels" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["forged"]
