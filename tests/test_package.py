"""The package as a user gets it: built, installed outside the checkout, and light to import."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_built_wheel_holds_every_module_and_runs_the_command_and_the_readmes_example(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for folder in ("streamfmt", "cli"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    [wheel] = tmp_path.glob("*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "--target",
        site,
        wheel,
    )

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert modules(site / "streamfmt") == modules(ROOT / "streamfmt")
    assert modules(site / "streamfmt_cli") == modules(ROOT / "cli")
    assert not (site / "cli").exists()

    work.mkdir()
    outside = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site)}}
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run(sys.executable, "-c", example + "print(sf.__file__)", **outside).splitlines()
    assert printed == ["157 torch.Size([16, 8])", str(site / "streamfmt/__init__.py")]
    assert "10,000" in run(site / "bin/streamfmt", "info", "data/toy", **outside)


def test_writing_loads_neither_torch_nor_s3fs(tmp_path):
    script = """
import sys, streamfmt as sf
with sf.Writer("a") as writer:
    writer.write({"x": 1})
sf.optimize(abs, [1, 2], "b", num_workers=0, progress=False)
sf.merge(["a", "b"], "c")
print(sorted({"torch", "s3fs", "numpy"} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path) == "['numpy']\n"
