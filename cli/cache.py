"""`streamfmt cache`: show or clear the download cache."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import click

from streamfmt.options import format_size

from .display import count

if TYPE_CHECKING:
    from streamfmt.cache import Cache, Usage

_cache_dir_option = click.option(
    "--cache-dir",
    type=click.Path(file_okay=False),
    help="The cache_dir that the datasets were opened with. "
    "Default: $STREAMFMT_CACHE_DIR, else the user's cache folder.",
)


@click.group(
    "cache",
    epilog="""\b
Examples:
  streamfmt cache info
  streamfmt cache clear --cache-dir /scratch""",
)
def command() -> None:
    """Show or clear the cache of blocks downloaded from remote datasets."""


@command.command(epilog="Example: streamfmt cache info --json")
@_cache_dir_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object: folder, files and bytes.")
def info(cache_dir: str | None, as_json: bool) -> None:
    """Show where the cache is, and how much it holds."""
    usage = _open(cache_dir).info()
    click.echo(json.dumps(usage._asdict()) if as_json else f"{usage.folder}: {_describe(usage)}")


@command.command(epilog="Example: streamfmt cache clear --cache-dir /scratch")
@_cache_dir_option
def clear(cache_dir: str | None) -> None:
    """Delete the cached blocks that no running job is using."""
    cache = _open(cache_dir)
    click.echo(f"Deleted {_describe(cache.clear())} from {cache.folder}.")
    if (left := cache.info()).files:
        click.echo(f"Kept {_describe(left)} in use.")


def _open(cache_dir: str | None) -> Cache:
    # Imported here so that --help does not wait for NumPy.
    from streamfmt.cache import Cache

    return Cache(cache_dir)


def _describe(usage: Usage) -> str:
    return f"{count(usage.files, 'file')} ({format_size(usage.bytes)})"
