"""The reference pages name only tests and source files that exist, and leave no error class out."""

import builtins
import re
from pathlib import Path

from streamfmt import errors

ROOT = Path(__file__).parents[1]


def test_every_test_that_holds_a_guarantee_exists():
    named = re.findall(r"`(tests/[\w/]+\.py)::(\w+)`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 50
    assert [(path, name) for path, name in named if f"\ndef {name}(" not in (ROOT / path).read_text()] == []


def test_every_error_class_is_listed_with_its_bases():
    rows = re.findall(r"^\| `(\w+Error)` \| (.*?) \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    known = {**vars(builtins), **vars(errors)}
    listed = {known[name]: {known[base] for base in re.findall(r"\w+", bases)} for name, bases in rows}
    classes = [
        one for name, one in vars(errors).items() if name.endswith("Error") and name != "StreamfmtError"
    ]
    assert listed == {one: set(one.__bases__) - {errors.StreamfmtError} for one in classes}


def test_every_source_file_that_a_page_names_exists():
    pages = [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    named = [path for page in pages for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())]
    assert len(named) > 20
    roots = (ROOT, ROOT / "streamfmt")
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []
