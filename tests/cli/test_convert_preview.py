"""`streamfmt convert --dry-run`, and names that hold a terminal's codes."""

import io
import tarfile

import pytest

from tests.support.folders import run
from tests.support.raw_input import convert, picture, put

CODES = "\x1b[2J\x1b]0;title\x07\x9b"
SHOWN = r"\x1b[2J\x1b]0;title\x07\x9b"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("destination", [[], ["out"]])
def test_a_dry_run_shows_what_would_be_converted_and_writes_nothing(here, destination):
    for name in ("a.png", "b.png"):
        put(here / "in" / name, picture(0))
    put(here / "in/metadata.csv", "file_name,text\na.png,a grey square\n")
    before = sorted(here.rglob("*"))
    shown = " ".join(convert("in", *destination, "--dry-run").stdout.split())
    assert sorted(here.rglob("*")) == before
    assert "Layout a table that names files Format csv Taken 1 file" in shown
    assert "no row names in/b.png Columns text: str image: Image path: str" in shown
    assert "[0] text 'a grey square' image <PNG image, L, 8 x 6" in shown


def test_a_dry_run_reads_only_the_start_of_a_table(here):
    put(here / "a.csv", "n\n" + "1\n" * 600_000 + "word\n")
    assert "n: int" in convert("a.csv", "--dry-run").stdout


def test_codes_in_names_and_headers_are_shown_as_text(here):
    put(here / f"in/{CODES}.txt", "")
    put(here / "in/a.txt", "a")
    put(here / f"{CODES}.jsonl", "{}\noops")
    put(here / "a.csv", f"id,{CODES}\n1,2\n")
    with tarfile.open("a.tar", "w") as archive:
        for name in (CODES, "a.txt"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    results = [
        convert("in", "note"),
        convert("in", "--dry-run"),
        convert("a.tar", "member"),
        convert("a.csv", "--dry-run", "--encoding=utf-8"),
        convert(f"{CODES}.jsonl", "error", code=1),
        convert(f"{CODES}.jsonl", CODES, "--on-error=skip"),
        run("merge", CODES, f"{CODES}2"),
        run("verify", CODES),
        run("info", f"{CODES}3", status=1),
        run("info", CODES, CODES, status=2),
    ]
    for result in results:
        assert SHOWN in result.output and not set(result.output) & set("\x1b\x07\x9b")
