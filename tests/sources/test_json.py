"""JSON Lines, arrays and indented values."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamfmt.errors import InputError
from tests.support.raw_input import put, read, same

RECORDS = [
    {"id": 1, "text": 'a "quote", a \\ and a ]}', "tags": ["x", {"y": None}]},
    {"id": 2**70, "text": "café \u2028 \x85 😀", "score": 1.0},
    {"id": -(2**63) - 1, "ok": True, "nan": float("nan"), "half": "\ud83d"},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
LAYOUTS = {
    "lines": lambda records: "\n".join(map(json.dumps, records)),
    "array": lambda records: json.dumps(records),
    "indented array": lambda records: json.dumps(records, indent=2),
    "indented values": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "A.NDJSON", "no-extension"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_content_decides_the_layout_and_values_keep_their_types(tmp_path, name, layout):
    assert same(read(put(tmp_path / name, LAYOUTS[layout](RECORDS))).clean, RECORDS)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.text('"\\[]{},\n é', max_size=8), min_size=2, max_size=30),
    layout=st.sampled_from(sorted(LAYOUTS)),
    limit=st.integers(150, 300),
)
def test_no_cut_falls_inside_a_record(tmp_path_factory, texts, layout, limit):
    records = [{"t": text, "n": [[number]]} for number, text in enumerate(texts)]
    path = put(tmp_path_factory.getbasetemp() / "cuts.json", LAYOUTS[layout](records))
    assert read(path, max_record_size=limit).clean == records


def test_lines_need_not_be_objects(tmp_path):
    assert read(put(tmp_path / "a.jsonl", '[1, 2]\n[3]\n"x"\nnull\n')).clean == [[1, 2], [3], "x", None]
    assert read(put(tmp_path / "b.jsonl", "[1, 2]\n")).clean == [[1, 2]]
    assert read(put(tmp_path / "c.json", "[1, 2]\n")).clean == [1, 2]


def test_files_joined_with_their_byte_order_marks_are_read(tmp_path):
    assert same(read(put(tmp_path / "a.jsonl", f"\ufeff{LINES}" * 2)).clean, RECORDS * 2)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"a": 1,}', "not valid JSON"),
        ('{"a": 1} {"a": 2}', "More text"),
        ('{"a": "cut', "Unterminated string"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ("[" * 100_000, "nested more than 100"),
        ("9" * 5000, "more digits"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_its_neighbours_are_read(tmp_path, line, reason):
    reading = read(put(tmp_path / "a.jsonl", f'{{"a": 0}}\n\n{line}\n{{"a": 3}}\n'))
    assert reading.samples == [{"a": 0}, {"a": 3}]
    assert reading.bad_places == [3] and reason in reading.bad[0][1]


@pytest.mark.parametrize("first", ["{", '{"a": ', "[INFO] begun", "// exported"])
def test_a_bad_first_line_does_not_hide_the_layout(tmp_path, first):
    reading = read(put(tmp_path / "a.jsonl", f"{first}\n{LINES}"))
    assert reading.bad_places == [1] and same(reading.samples, RECORDS)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_line_numbers_carry_across_pieces(tmp_path, newline):
    lines = ["oops" if number % 37 == 0 else f'{{"n": {number}}}' for number in range(1, 201)]
    reading = read(put(tmp_path / "a.jsonl", newline.join(lines)), max_record_size=47)
    assert reading.parts > 40 and reading.bad_places == [37, 74, 111, 148, 185]
    assert len(reading.samples) == 195


def test_a_line_past_the_size_limit_is_refused_alone(tmp_path):
    path = put(tmp_path / "a.jsonl", f'{{"n": 1}}\r\n"{"x" * 3_000_000}"\r\n{{"n": 3}}\r\noops')
    reading = read(path, max_record_size=1000)
    assert reading.samples == [{"n": 1}, {"n": 3}] and reading.bad_places == [2, 4]
    assert "--max-record-size" in reading.bad[0][1]
    assert len(read(path).samples) == 3


def test_a_bad_item_of_an_array_is_named_by_its_line(tmp_path):
    reading = read(put(tmp_path / "a.json", '[\n {"a": 1},\n {"a":\n oops},\n\n {"a": 3} 4, {"a": 5}\n]'))
    assert reading.samples == [{"a": 1}, {"a": 5}] and reading.bad_places == [3, 6]


@pytest.mark.parametrize("text", ['[{"a": 1}, {"a": 2}', '[{"a": 1},', '[{"a": 1}] [{"a": 2}]', "[" * 10**6])
def test_an_array_that_does_not_end_with_its_file_is_reported(tmp_path, text):
    assert read(put(tmp_path / "a.json", text)).bad


def test_an_item_that_never_ends_is_refused_at_the_size_limit(tmp_path):
    reading = read(put(tmp_path / "a.json", '[1,\n"' + "x" * 5000), max_record_size=100)
    assert reading.samples == [1] and "never closed" in reading.bad[0][1]


def test_an_object_around_the_records_needs_a_decision(tmp_path):
    wrapper = {"version": 2, "data": [{"a": 1}, {"a": 2}]}
    path = put(tmp_path / "a.json", json.dumps(wrapper, indent=2))
    with pytest.raises(InputError, match=r"a\.json: .*--json-key data"):
        read(path)
    assert read(path, json_key="data").clean == wrapper["data"]
    assert read(path, format="jsonl").clean == [wrapper]
    assert "Did you mean 'data'" in read(path, json_key="date").bad[0][1]
