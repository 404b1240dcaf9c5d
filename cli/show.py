"""`streamfmt show`: samples as one HTML page."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from . import plan
from .display import count

if TYPE_CHECKING:
    from streamfmt.datasets.planning import PlannedEpoch
    from streamfmt.viewer.page import Section

_DEFAULT_SAMPLES = 24
_MOST_SAMPLES = 2000

# These options of `plan` decide which samples a step has, and nothing else.
_FOR_A_STEP = (
    *("batch_size", "nodes", "ranks_per_node", "shuffle", "shuffle_blocks"),
    *("drop_last", "pad_last", "epoch", "state", "group_by", "length"),
)


def _parse_range(ctx: click.Context, param: click.Parameter, text: str | None) -> slice | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        bounds = [int(word) if word.strip() else None for word in text.split(":")]
        if len(bounds) in (2, 3) and bounds[2:] != [0]:
            return slice(*bounds)
    raise click.BadParameter(f"{text!r} is no range. Write it as a slice in Python, such as 100:124 or -8:.")


@click.command(
    "show",
    epilog="""\b
Examples:
  streamfmt show s3://bucket/photos
  streamfmt show data/reviews --range 100:124 -o reviews.html
  streamfmt show data/speech --random -n 48 --seed 3
  streamfmt show s3://bucket/photos --batch-size 64 --nodes 4 --seed 7 --epoch 2 --step 1200 --rank 0""",
)
@click.option("-o", "--output", metavar="FILE", help='The page, or "-" to print it.  [default: NAME.html]')
@click.option("--overwrite", is_flag=True, help="Replace the file even if it is no page of this command's.")
@click.option(
    "-n",
    "--samples",
    type=click.IntRange(1, _MOST_SAMPLES),
    metavar="N",
    help=f"Show at most this many.  [default: {_DEFAULT_SAMPLES}, or all of a range or a step]",
)
@click.option("--range", "chosen", metavar="START:STOP", callback=_parse_range, help="Show these indices.")
@click.option("--random", is_flag=True, help="Draw the samples at random, as --seed decides.")
def command(output: str | None, overwrite: bool, **given: Any) -> None:
    """Write one HTML page with a grid of samples and a summary of each column. It needs no other file.

    It shows the first samples, a --range, a --random draw, or a --step of a job. Give a job or a mixture
    the options that "streamfmt plan" takes.
    """
    from streamfmt.exporting.export import STDOUT
    from streamfmt.exporting.output import open_output
    from streamfmt.storage.location import redact
    from streamfmt.storage.opening import open_stores
    from streamfmt.viewer.page import page

    _check_together(given)
    job = plan.planned_job(given)
    sections = _sections_by_index(job, given) if given["step"] is None else _sections_of_step(job, given)
    shown = sum(len(section.indices) for section in sections)
    if output in STDOUT:
        sys.stdout.buffer.write(page(job.mixture, sections).encode())
        return
    output = output or _name_for(job)
    *_, target = open_stores([*given["sources"], output], given["storage_options"], given["retry_seconds"])
    with open_output(
        output, target.storage_options, given["retry_seconds"], overwrite or _is_a_page(output)
    ) as file:
        file.write(page(job.mixture, sections).encode())
    click.echo(f"Wrote {count(shown, 'sample')} to {redact(output)}. Open it in a browser.")


def _take_options_of_plan() -> None:
    helps = {
        "step": "Show this step of the epoch, from 0.",
        "rank": "With --step, show only this rank's batch.",
    }
    for param in plan.command.params:
        if param.name != "as_json":
            option = copy.copy(param)
            command.params.append(option)
            if isinstance(option, click.Option):
                option.help = helps.get(option.name or "", option.help)
                option.show_default = "[default:" not in (option.help or "")


_take_options_of_plan()


def _check_together(given: dict[str, Any]) -> None:
    plan.check_together(given)
    if given["step"] is not None and (given["chosen"] or given["random"]):
        raise click.UsageError("--step excludes --range and --random. Give one way to choose the samples.")
    context = click.get_current_context()
    for name in _FOR_A_STEP:
        if given["step"] is None and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} describes a job. Give its --step too.")


def _sections_by_index(job: PlannedEpoch, given: dict[str, Any]) -> list[Section]:
    from random import Random

    import numpy as np

    from streamfmt.viewer.page import Section

    length = len(job.mixture)
    chosen = range(length)[given["chosen"] or slice(None)]
    if given["chosen"] and not chosen:
        raise click.UsageError(f"--range holds none of the {count(length, 'sample')}.")
    bounded = given["chosen"] and not given["random"]
    wanted = _check_sample_count(
        min(len(chosen), given["samples"] or (len(chosen) if bounded else _DEFAULT_SAMPLES))
    )
    if given["random"]:
        indices = sorted(Random(given["seed"]).sample(chosen, wanted))
        heading = f"{wanted:,} at random, with seed {given['seed']}"
    else:
        indices = list(chosen[:wanted])
        heading = f"Indices {indices[0]:,} to {indices[-1]:,}" if bounded else f"The first {wanted:,}"
    return [Section.at(heading, job.mixture, np.array(indices, np.int64))]


def _sections_of_step(job: PlannedEpoch, given: dict[str, Any]) -> list[Section]:
    import numpy as np

    from streamfmt.datasets.planning import samples_of_step
    from streamfmt.viewer.page import Section

    ranks = range(job.nodes * job.ranks_per_node) if given["rank"] is None else [given["rank"]]
    room, sections = _check_sample_count(given["samples"] or len(ranks) * job.batch_size), []
    for batch in samples_of_step(job, given["step"], ranks[:room]):
        sources, indices = (np.array(batch[name][:room], np.int64) for name in ("sources", "indices"))
        step = f"step {given['step'] % job.step_count():,}" + (" after the state" if job.position else "")
        heading = f"Epoch {job.epoch}, {step}, rank {batch['rank']}"
        if len(indices) < len(batch["indices"]):
            heading += f": the first {len(indices):,} of {len(batch['indices']):,}"
        elif batch["padding"]:
            heading += f" (repeats: the last {batch['padding']})"
        sections.append(Section(heading, sources, indices))
        room -= len(indices)
    return sections


def _check_sample_count(samples: int) -> int:
    if samples > _MOST_SAMPLES:
        raise click.UsageError(
            f"That is {samples:,} samples, and a page holds up to {_MOST_SAMPLES:,}. Give -n, a shorter "
            "--range, or with --step one --rank."
        )
    return samples


def _name_for(job: PlannedEpoch) -> str:
    name = PurePosixPath(job.mixture.views[0].table.url).name if job.mixture.recipe is None else "mixture"
    return (re.sub(r"[^\w.-]+", "_", name).strip("._-")[:100] or "samples") + ".html"


def _is_a_page(path: str) -> bool:
    from streamfmt.viewer.page import PAGE_START

    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with open(path, "rb") as file:
                return file.read(len(PAGE_START)) == PAGE_START.encode()
    return False
