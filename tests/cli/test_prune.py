"""`streamfmt prune`."""

import pytest

from tests.support.folders import age, files, read, run, store_of, write

LEFTOVER = f"chunks/{'a' * 32}"


@pytest.fixture
def folder(tmp_path):
    """Two versions and a leftover, all three days old."""
    store_of(write(write(tmp_path, [1]), [2], "overwrite")).write(LEFTOVER, b"left")
    age(tmp_path, days=3)
    return tmp_path


def test_by_default_it_spares_a_week_and_says_how_not_to(folder):
    first, second = run("prune", folder, "--keep-versions", 1).stdout.splitlines()
    assert first == "Deleted nothing."
    assert second.startswith("Spared version 1 and 1 file (4 B), which a writer of the last 7d")
    assert "--older-than 0" in second
    age(folder, days=8)
    assert run("prune", folder).stdout == "Deleted 1 file (4 B).\n"
    assert read(folder, 1) == [1]


@pytest.mark.parametrize(
    ("older_than", "deletes"),
    [
        ("0", True),
        ("90s", True),
        ("71h", True),
        ("73h", False),
        ("2.5d", True),
        ("5000m", False),
        ("1w", False),
    ],
)
def test_older_than(folder, older_than, deletes):
    run("prune", folder, "--older-than", older_than)
    assert (LEFTOVER not in files(folder)) == deletes


def test_a_dry_run_lists_what_a_real_one_deletes(folder):
    before, options = set(files(folder)), ("--older-than", "1d", "--keep-versions", 1)
    *listed, verdict = run("prune", folder, *options, "--dry-run").stdout.splitlines()
    assert verdict.startswith("Would delete version 1 and 4 files")
    assert set(files(folder)) == before
    assert run("prune", folder, *options).stdout == verdict.replace("Would delete", "Deleted") + "\n"
    assert set(listed) == {f"{folder}/{name}" for name in before - set(files(folder))}
    assert read(folder) == [2]


@pytest.mark.parametrize(
    "option", ["--older-than=7", "--older-than=-1d", "--older-than=1M", "--keep-versions=0"]
)
def test_a_bad_option_deletes_nothing(folder, option):
    assert option.partition("=")[0] in run("prune", folder, option, status=2).stderr
    assert LEFTOVER in files(folder)
