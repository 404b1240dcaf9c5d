"""The manual stays true: the examples of its pages run, and so do those of the docstrings.

On a page, `python` and `bash` blocks are run in order. `py` and `sh` mark the fragments that cannot run
alone. `make docs` checks the links to headings.
"""

import multiprocessing
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from sybil import Sybil
from sybil.document import PythonDocStringDocument
from sybil.parsers.doctest import DocTestParser
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser

import streamfmt as sf
from tests.support import docstring_names

ROOT = Path(__file__).parents[1]
PAGES = [page for folder in (".", "docs", "spec") for page in sorted((ROOT / folder).glob("*.md"))]
MODULES = [path for path in sorted(ROOT.glob("streamfmt/**/*.py")) if ">>> " in path.read_text()]


def run_in_bash(example):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", str(example.parsed)], check=True, env={**os.environ, "PATH": path})


MANUAL = Sybil([PythonCodeBlockParser(), CodeBlockParser("bash", run_in_bash)])
DOCSTRINGS = Sybil([DocTestParser()])


def run_page(page):
    document = MANUAL.parse(page)
    document.namespace["__name__"] = "__main__"
    for example in document:
        example.evaluate()


def run_docstrings(module):
    """Run each docstring's examples with fresh names, so that none depends on another."""
    document = DOCSTRINGS.parse(module)
    for start, end, _ in PythonDocStringDocument.extract_docstrings(document.text):
        examples = [example for example in document if start <= example.start < end]
        if examples:
            document.namespace.update(docstring_names.make(document.text[start:end]))
        for example in examples:
            example.evaluate()


def run_in(folder, run, path):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.chdir(folder)
    run(path)


def passes(run, path, folder):
    """Tell whether `run(path)` passes in a process of its own, since examples change global settings."""
    assert sf.StreamingDataLoader  # imported once, before the forks
    process = multiprocessing.get_context("fork").Process(target=run_in, args=(folder, run, path))
    process.start()
    process.join(240)
    process.kill()
    return process.exitcode == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list(MANUAL.parse(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order_in_an_empty_folder(page, tmp_path):
    assert passes(run_page, page, tmp_path)


@pytest.fixture(scope="module")
def bucket(s3_server):
    """The s3://bucket that docstrings read from."""
    s3_server.client().create_bucket(Bucket="bucket")
    docstring_names.fill_bucket()


@pytest.mark.parametrize("module", MODULES, ids=lambda module: str(module.relative_to(ROOT / "streamfmt")))
def test_a_modules_docstring_examples_run(module, bucket, tmp_path):
    assert passes(run_docstrings, module, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("contents", ["README.md", "mkdocs.yml"])
def test_the_tables_of_contents_list_every_page(contents):
    listed = (ROOT / contents).read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in listed] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: streamfmt\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(sf.__all__)
