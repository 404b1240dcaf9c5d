"""`streamfmt merge`."""

import json

import pytest

from tests.support.folders import beside, read, run, write


def test_it_joins_in_order_and_reports_the_result(place):
    a, b = write(beside(place, "a"), [1, 2]), write(beside(place, "b"), [3])
    assert (
        run("merge", b, a, place).stdout == f"Merged 2 datasets into {place.url}. Version 1 has 3 samples.\n"
    )
    assert "already holds a dataset" in run("merge", a, place, status=1).stderr
    assert "Version 2 has 5 samples" in run("merge", a, place, "--mode", "append").stdout
    assert read(place) == [3, 1, 2, 1, 2]


def test_the_option_that_a_conflict_names_settles_it(tmp_path):
    places = [write(tmp_path / name, [1], metadata={"source": name}) for name in "ab"] + [tmp_path / "both"]
    assert "--metadata source=VALUE" in run("merge", *places, status=1).stderr
    run("merge", *places, "--metadata", "source=mixed", "--metadata", 'parts=["a", "b"]')
    metadata = json.loads(run("info", places[-1], "--json").stdout)["metadata"]
    assert metadata == {"source": "mixed", "parts": ["a", "b"]}


def test_a_warning_is_one_line(tmp_path):
    write(tmp_path, [1])
    (line,) = run("merge", tmp_path, tmp_path, "--mode", "append").stderr.splitlines()
    assert line.startswith(f"Warning: {tmp_path} is both a source")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["only"], "and then the folder"),
        (["a", "b", "--metadata", "source"], "KEY=VALUE"),
        (["a", "b", "--metadata", "classes=[cat]"], "not valid JSON"),
    ],
)
def test_mistakes_in_the_arguments(arguments, words):
    assert words in run("merge", *arguments, status=2).stderr
