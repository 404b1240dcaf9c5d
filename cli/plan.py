"""`streamfmt plan`: what a training job would read, from the indexes alone."""

from __future__ import annotations

import json
import math
from fractions import Fraction
from typing import Any

import click

from streamfmt.options import format_size

from .display import count, table
from .planned_job import is_given
from .planned_job import planned_job as planned_job
from .shared import columns_option, retry_option, storage_option, version_option

_POSITIVE = click.IntRange(min=1)

# Each of these options makes sense only with another.
_NEEDS = {
    **dict.fromkeys(("pack_column", "keep_end", "whole"), "seq_len"),
    "overflow": "whole",
    "length": "max_batch_length",
    "max_batch_length": "length",
    "rank": "step",
}


def _parse_weights(ctx: click.Context, param: click.Parameter, phases: tuple[str, ...]) -> Any:
    """Return weights, or a schedule, from words such as "0.7,0.3" and "5e6:0.5,0.5"."""
    schedule: dict[int | float, list[int | float | Fraction]] = {}
    for phase in phases:
        start, _, listed = phase.rpartition(":")
        try:
            key = _number(start or "0")
            weights = [Fraction(word) if "/" in word else _number(word) for word in listed.split(",")]
        except (ValueError, ZeroDivisionError):
            raise click.BadParameter(
                f"{phase!r} is not a list of numbers. Write 0.7,0.3, or 5e6:0.7,0.3 for the weights from "
                "sample 5,000,000 on."
            ) from None
        if schedule.setdefault(key, weights) is not weights:
            raise click.BadParameter(f"There are two lists for sample {key}. Write one as 0.7,0.3.")
    if list(schedule) == [0]:
        return schedule[0]
    return schedule or None


def _parse_epoch_size(ctx: click.Context, param: click.Parameter, word: str | None) -> Any:
    try:
        return word and _number(word)
    except ValueError:
        return word


def _number(word: str) -> int | float:
    # Floats, as in a training script, so that the order is the same to the last sample.
    return int(word) if word.strip().lstrip("+-").isdecimal() else float(word)


@click.command(
    "plan",
    context_settings={"show_default": True},
    epilog="""\b
Examples:
  streamfmt plan s3://bucket/photos --batch-size 64 --nodes 4 --ranks-per-node 8
  streamfmt plan data/web data/code --weights 0.7,0.3 --seq-len 2048 --batch-size 16
  streamfmt plan data/web data/code --weights 1,1 --weights 5e6:1,3 --epoch-size all_exhausted
  streamfmt plan data/reviews --batch-size 32 --seed 7 --epoch 2 --step 1200
  streamfmt plan data/web data/math --weights 0.8,0.2 --seq-len 2048 --state loader.json""",
)
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.option(
    "--weights",
    metavar="[FROM:]A,B",
    multiple=True,
    callback=_parse_weights,
    help="A weight for each source. Repeat it for a schedule: FROM counts samples since training began.",
)
@click.option(
    "--epoch-size",
    metavar="N|RULE",
    callback=_parse_epoch_size,
    help="Samples in a mixture's epoch, first_exhausted or all_exhausted.",
)
@click.option("--run-length", type=_POSITIVE, default=1, help="Samples drawn from one source at a time.")
@click.option("--seq-len", type=_POSITIVE, help="Pack each source into sequences of this many tokens.")
@click.option("--pack-column", metavar="NAME", help="The column that --seq-len packs.  [default: tokens]")
@click.option(
    "--keep-end", is_flag=True, help="With --seq-len, pad the last sequence: pack(drop_last=False)."
)
@click.option("--whole", is_flag=True, help="With --seq-len, cut no document that fits: pack(whole=True).")
@click.option(
    "--overflow",
    type=click.Choice(["split", "truncate", "drop", "raise"]),
    help="With --whole, what becomes of a longer document.  [default: split]",
)
@columns_option
@click.option("--batch-size", type=_POSITIVE, default=64, help="Samples in each rank's batch.")
@click.option("--group-by", metavar="COLUMN", help="Take each step from one value of this column.")
@click.option("--length", metavar="COLUMN", help="Take each step from samples of like length in this column.")
@click.option(
    "--max-batch-length",
    metavar="N",
    type=click.FloatRange(0, 1e300, min_open=True),
    help="With --length, in place of --batch-size: the most rows times the longest row.",
)
@click.option("--nodes", type=_POSITIVE, default=1, help="Machines, each with its own cache.")
@click.option("--ranks-per-node", type=_POSITIVE, default=1, help="Data-parallel ranks on each.")
@click.option("--shuffle/--no-shuffle", default=True, help="As the loader's shuffle.")
@click.option("--seed", type=int, default=0, help="The loader's seed.")
@click.option("--shuffle-blocks", type=_POSITIVE, default=256, help="Blocks that the cluster has open.")
@click.option("--drop-last", is_flag=True, help="Leave out a last step that is not full.")
@click.option("--pad-last", is_flag=True, help="Fill the last step with repeats.")
@click.option(
    "--state",
    type=click.File("rb"),
    metavar="FILE",
    help="Start where this loader's state stands, which is saved as JSON. It gives the seed and the epoch.",
)
@click.option("--epoch", type=click.IntRange(min=0), default=0, help="The epoch, from 0.")
@click.option(
    "--step", type=int, metavar="N", help="Also list the samples of this step of the epoch, from 0."
)
@click.option("--rank", type=click.IntRange(min=0), help="With --step, list only this rank's batch.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@version_option
@storage_option
@retry_option
def command(as_json: bool, **given: Any) -> None:
    """Show the steps in an epoch, the passes over each source, and each node's download and cache.

    Give the options that the training script gives the mixture and the loader. Only indexes are read,
    and the lengths or groups that decide the order.
    """
    from streamfmt.datasets.planning import samples_of_step, summarise

    check_together(given)
    job, batches = planned_job(given), None
    if given["step"] is not None:
        ranks = range(job.nodes * job.ranks_per_node) if given["rank"] is None else [given["rank"]]
        batches = samples_of_step(job, given["step"], ranks)
    plan = summarise(job)
    if given["length"] is not None:
        plan["batch_size"] = None
    if batches is not None:
        plan.update(step=given["step"] % plan["steps"], batches=batches)
    if as_json:
        click.echo(json.dumps(plan))
    else:
        noun = "sequence" if given["seq_len"] else "sample"
        sections = [
            _format_overview(plan, noun),
            _format_sources(plan, noun),
            _format_traffic(plan),
            _format_step(plan, noun),
        ]
        click.echo("\n\n".join(filter(None, sections)))


def check_together(given: dict[str, Any]) -> None:
    """Refuse options that contradict each other, or that lack an option which they depend on."""
    for option, needed in _NEEDS.items():
        if is_given(option) and not is_given(needed):
            raise click.UsageError(f"--{option} needs --{needed}.".replace("_", "-"))
    if is_given("length") and is_given("batch_size"):
        raise click.UsageError("--max-batch-length decides the size of each batch. Leave --batch-size out.")
    if math.isnan(given["max_batch_length"] or 0):
        raise click.UsageError("--max-batch-length is not a number. Give one above 0.")
    if given["drop_last"] and given["pad_last"]:
        raise click.UsageError("--drop-last and --pad-last exclude each other. Give one of them.")
    ranks = given["nodes"] * given["ranks_per_node"]
    if (given["rank"] or 0) >= ranks:
        raise click.UsageError(f"--rank {given['rank']} is outside a cluster of {count(ranks, 'rank')}.")


def _format_overview(plan: dict[str, Any], noun: str) -> str:
    ranks = plan["nodes"] * plan["ranks_per_node"]
    shape = f"{count(plan['nodes'], 'node')} of {count(plan['ranks_per_node'], 'rank')}"
    if size := plan["batch_size"]:
        batches = f"{size:,}: {count(ranks * size, noun)} a step"
    else:
        batches = f"{min(plan['groups'], default=0):,} to {max(plan['groups'], default=0):,} {noun}s"
    ending = [] if plan["groups"] is None else [f"in {count(len(plan['groups']), 'group')}"]
    if plan["last_batch_size"] and plan["last_batch_size"] != plan["batch_size"]:
        ending.append(f"the last has batches of {plan['last_batch_size']:,}")
    ending += [f"{count(plan[name], noun)} {name}" for name in ("repeated", "dropped") if plan[name]]
    start = f", from {noun} {plan['position']:,} on" if plan["position"] else ""
    rows = [
        ["Cluster", f"{shape}, batches of {batches}"],
        [
            f"Epoch {plan['epoch']}",
            f"{count(plan['epoch_size'], noun)}, {'shuffled' if plan['shuffle'] else 'in order'}{start}",
        ],
        ["Steps", f"{plan['steps']:,}" + (f" ({'; '.join(ending)})" if ending else "")],
    ]
    return table(rows, "<<")


def _format_sources(plan: dict[str, Any], noun: str) -> str:
    epoch_heading = "Still to come" if plan["position"] else "In this epoch"
    has_tokens = any(source["tokens"] is not None for source in plan["sources"])
    tokens = {"tokens": "Tokens", "tokens_in_epoch": f"Tokens {epoch_heading.lower()}"} if has_tokens else {}
    rows = [
        [
            str(number),
            source["url"],
            f"{source['samples']:,}",
            format_size(source["stored_bytes"]),
            f"{source['samples_in_epoch']:,}",
            f"{100 * source['samples_in_epoch'] / max(1, plan['epoch_size'] - plan['position']):.3g}%",
            *("-" if source[name] is None else f"{source[name]:,}" for name in tokens),
            *(_format_passes(source[name]) for name in ("passes_in_epoch", "passes_by_its_end")),
        ]
        for number, source in enumerate(plan["sources"])
    ]
    heading = ["#", "Source", f"{noun.title()}s", "Size", epoch_heading, "Share", *tokens.values()]
    heading += ["Passes", "Since the start"]
    return table([heading, *rows], "><".ljust(len(heading), ">"))


def _format_passes(passes: float) -> str:
    return f"{passes:,.2f}" if passes >= 0.1 or not passes else f"{passes:.2g}"


def _format_traffic(plan: dict[str, Any]) -> str:
    from streamfmt.order.steps import FEWEST_LANES_A_NODE

    each, total, cache, full = (
        format_size(plan[name])
        for name in (
            "download_bytes_per_node",
            "download_bytes",
            "cache_bytes_per_node",
            "full_cache_bytes_per_node",
        )
    )
    rows = [
        ["Download", f"about {each} a node, {total} in all, into empty caches"],
        ["Cache", f"{cache} a node for the open blocks; {full} keeps all that it downloads"],
    ]
    lines = [table(rows, "<<")]
    if any(source["local"] for source in plan["sources"]):
        lines.append("A local source is read in place. It is counted here as if it were remote.")
    if plan["shuffle"] and plan["nodes"] > 1 and plan["lanes_per_node"] < FEWEST_LANES_A_NODE:
        lines.append(
            f"Each node draws on only {count(plan['lanes_per_node'], 'block')} at a time, which is a weak "
            f"shuffle. Give --shuffle-blocks {FEWEST_LANES_A_NODE * plan['nodes']} or more."
        )
    return "\n".join(lines)


def _format_step(plan: dict[str, Any], noun: str) -> str:
    if "batches" not in plan:
        return ""
    mixed = len(plan["sources"]) > 1
    lines = [f"Step {plan['step']:,}: each {noun}'s {'source (#) and index' if mixed else 'index'}"]
    for batch in plan["batches"]:
        pairs = zip(batch["sources"], batch["indices"])
        words = [f"{source}:{index}" if mixed else str(index) for source, index in pairs]
        repeats = f" (repeats: the last {batch['padding']})" if batch["padding"] else ""
        lines.append(f"Rank {batch['rank']}: {' '.join(words)}{repeats}")
    return "\n".join(lines)
