"""`streamfmt prune`: delete what dead writers left behind, and older versions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from streamfmt.options import format_size

from .display import count, name_versions
from .shared import retry_option, storage_option

if TYPE_CHECKING:
    from streamfmt.storage.store import ListedFile

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _parse_age(text: str) -> float:
    if text == "0":
        return 0.0
    # A bare number is refused: seconds taken for days would delete a live writer's files.
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text)):
        raise click.BadParameter(
            f"{text!r} is not an age. Give a number and a unit, such as 90s, 30m, 12h, 7d or 2w.",
            param_hint="--older-than",
        )
    return float(match[1]) * _SECONDS[match[2]]


@click.command(
    "prune",
    epilog="""\b
Examples:
  streamfmt prune s3://bucket/photos --dry-run
  streamfmt prune s3://bucket/photos --keep-versions 3
  streamfmt prune data/reviews --keep-versions 1 --older-than 0""",
)
@click.argument("dataset")
@click.option(
    "--older-than",
    default="7d",
    show_default=True,
    metavar="AGE",
    help="Spare every file that is younger, and every version that was replaced since, such as 12h or 2w. "
    "Give more than any running job has been at work, and 0 only if none is running.",
)
@click.option(
    "--keep-versions",
    type=click.IntRange(min=1),
    metavar="N",
    help="Also drop all but the newest N versions, and the files that only they need.  [default: keep all]",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@storage_option
@retry_option
def command(
    dataset: str,
    older_than: str,
    keep_versions: int | None,
    dry_run: bool,
    storage_options: dict[str, Any] | None,
    retry_seconds: float,
) -> None:
    """Delete the files that streamfmt's writers left in a dataset's folder, and that no version needs.

    Files of your own are never touched.
    """
    age = _parse_age(older_than)
    from streamfmt.storage.store import Store
    from streamfmt.writing.prune import prune

    store = Store(dataset, storage_options, retry_seconds)
    pruned = prune(store, age, keep_versions, dry_run)
    if dry_run:
        for entry in pruned.deleted:
            click.echo(store.show(entry.name))
    if pruned.deleted:
        deleted = _describe(pruned.deleted, pruned.dropped_versions)
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {deleted}.")
    else:
        click.echo("Nothing to delete." if dry_run else "Deleted nothing.")
    if pruned.spared or pruned.spared_versions:
        click.echo(
            f"Spared {_describe(pruned.spared, pruned.spared_versions)}, which a writer of the last "
            f"{older_than}, or a reader, may still need. If none is running, give --older-than 0."
        )


def _describe(files: Sequence[ListedFile], versions: Sequence[int]) -> str:
    size = format_size(sum(entry.size for entry in files))
    parts = [
        name_versions(versions) if versions else "",
        f"{count(len(files), 'file')} ({size})" if files else "",
    ]
    return " and ".join(filter(None, parts))
