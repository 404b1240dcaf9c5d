"""What a note or an error about a table advises works when it is followed."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.raw_input import advice, convert, put, refusal, same, samples

STRAY = 'id\ttext\n1\t"It began\n2\tso\n3\ta nail of 12"\n'


@pytest.mark.parametrize(
    ("name", "text", "option", "first"),
    [
        ("a.tsv", STRAY, "--quote", {"id": 1, "text": '"It began'}),
        (
            "a.tsv",
            "good day\tbonjour\ncat\tchat\n",
            "--header-line",
            {"column_1": "good day", "column_2": "bonjour"},
        ),
        ("a.csv", 'id,text\r\n1,"a\r\nb"\r\n', "--keep-crlf", {"id": 1, "text": "a\r\nb"}),
        ("a.csv", "full name\nSmith,John\nLee,Ann\nRoe,Jo\n", "--delimiter", {"full name": "Smith,John"}),
    ],
)
def test_a_note_names_the_option_for_the_other_reading(here, name, text, option, first):
    told = convert(put(here / name, text), "guessed").stderr
    convert(name, "out", *advice(told, option))
    assert samples()[0] == first != samples("guessed")[0]


def test_an_escaped_quote_far_down_is_an_error_that_names_the_option(here):
    put(here / "a.csv", "id,text\n" + "1,a\n" * 300 + '2,"say \\"hi\\""\n')
    convert("a.csv", "out", *advice(refusal("a.csv", "out"), "--escape"))
    assert samples()[-1] == {"id": 2, "text": 'say "hi"'}


def test_a_guess_at_escapes_can_be_turned_off(here):
    put(here / "a.csv", 'id,text\n1,"a\\"b"\n2,c\n')
    convert("a.csv", "out", *advice(convert("a.csv", "guessed").stderr, "--escape"), "--on-error=skip")
    assert (len(samples("guessed")), len(samples())) == (2, 1)


def test_folders_of_tables_that_are_joined_can_be_taken_apart(here):
    for language in ("de", "en"):
        put(here / "in" / language / "a.jsonl", f'{{"text": "{language}"}}')
    convert("in", "out", *advice(convert("in", "joined").stderr, "--subset"))
    assert samples() == [{"text": "de"}]


def test_embeddings_become_arrays():
    pq.write_table(pa.table({"v": pa.array([[1, 2]], pa.list_(pa.float32(), 2))}), "a.parquet")
    convert("a.parquet", "out", *advice(convert("a.parquet", "lists").stderr, "--arrays"))
    assert same(samples(), [{"v": np.array([1, 2], np.float32)}]) and samples("lists") == [{"v": [1, 2]}]


def test_lists_in_json_become_arrays_where_nothing_is_lost(here):
    kept = {"gap": [1, None], "flags": [True], "huge": [2**70], "mixed": [2**53 + 1, 0.5]}
    put(here / "a.jsonl", json.dumps({"ids": [1, 2], "deep": {"v": [[1, 0.5]]}} | kept))
    convert("a.jsonl", "out", "--arrays")
    assert same(samples(), [{"ids": np.array([1, 2]), "deep": {"v": [np.array([1, 0.5])]}} | kept])
