"""Fuzzes a parser, guided by coverage: `python -m testbed.fuzz NAME`. It needs atheris.

A finding is a crash, an exception that is not streamfmt's own, an input that takes a minute, or one that
takes 2 GiB of memory. libFuzzer saves the input in the work folder, and `--replay` runs it again.
"""

from __future__ import annotations

import random
import sys
import tempfile
import warnings
from pathlib import Path

import click

from streamfmt.errors import StreamfmtWarning, import_extra


@click.command(help=__doc__)
@click.argument(
    "name", type=click.Choice(["index", "block", "value", "parquet", "mds", "litdata", "megatron"])
)
@click.option("--seconds", default=600, show_default=True, help="How long to run.")
@click.option(
    "--work", type=click.Path(path_type=Path), default="build/fuzz", help="Keeps corpus and findings."
)
@click.option("--replay", type=click.Path(exists=True), help="Run this saved input, and no other.")
def main(name: str, seconds: int, work: Path, replay: str | None) -> None:
    atheris = import_extra("atheris", "fuzz", "Fuzzing")
    import torch  # noqa: F401 - first, because its import is slow under atheris's hook

    packages = ("format", "reading", "foreign", "sources")
    with atheris.instrument_imports(include=[f"streamfmt.{name}" for name in packages]):
        import streamfmt.foreign.finding
        import streamfmt.foreign.parquet  # noqa: F401 - or they would be imported when first used, unwatched
        from testbed.fuzz.targets import TARGETS

    warnings.simplefilter("ignore", StreamfmtWarning)
    (corpus := work / name).mkdir(parents=True, exist_ok=True)
    # libFuzzer ends the process itself, so the scratch folder lies where the user will clear it.
    target = TARGETS[name](Path(tempfile.mkdtemp(prefix=f"scratch-{name}-", dir=work)))
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def run(data: bytes) -> None:
        target(data)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        rng = random.Random(seed)
        return bytes(target.mutate(data, rng) if rng.random() < 0.6 else atheris.Mutate(data, most))[:most]

    limits = [f"-max_total_time={seconds}", "-timeout=60", "-rss_limit_mb=2048", "-max_len=32768"]
    output = [f"-artifact_prefix={work}/{name}-", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *limits, *output, replay or str(corpus)], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(prog_name="python -m testbed.fuzz")
