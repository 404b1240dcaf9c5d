"""The manual stays true: its examples run, its links lead somewhere, and its signatures are the real ones."""

import ast
import inspect
import multiprocessing
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import streamfmt as sf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("spec/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_as_script(page, folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.chdir(folder)
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), vars(script))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order_in_an_empty_folder(page, tmp_path):
    process = multiprocessing.get_context("fork").Process(target=run_as_script, args=(page, tmp_path))
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_gives_the_real_signature_of_every_public_name():
    text = "".join(blocks(ROOT / "docs/api.md", "py"))
    documented = {
        name: ast.unparse(ast.parse(f"def f({arguments}): ...").body[0].args)
        for name, arguments in re.findall(r"^sf\.(\w+)\((.*?)\)$", text, re.MULTILINE | re.DOTALL)
    }
    real = {}
    for name in set(sf.__all__) - {"StreamfmtError", "StreamfmtWarning"}:
        parameters = inspect.signature(getattr(sf, name)).parameters.values()
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        real[name] = str(bare)[1:-1]
    assert documented == real
