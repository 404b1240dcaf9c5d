"""`streamfmt merge`: join datasets without recompressing them."""

from __future__ import annotations

import json
from typing import Any

import click

from .display import count
from .shared import mode_option, retry_option, storage_option


def _parse_metadata(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    metadata = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter("Write it as KEY=VALUE, such as source=web.")
        try:
            metadata[key] = json.loads(text)
        except ValueError as error:
            if text.lstrip().startswith(("[", "{")):
                raise click.BadParameter(f"The value of {key!r} is not valid JSON: {error}.") from error
            metadata[key] = text
    return metadata


@click.command(
    "merge",
    epilog="""\b
Examples:
  streamfmt merge data/january data/february data/winter
  streamfmt merge data/march s3://bucket/all --mode append
  streamfmt merge data/web data/books data/both --metadata source=mixed""",
)
@click.argument("places", metavar="SRC... DST", nargs=-1)
@mode_option
@click.option(
    "--metadata",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_metadata,
    help="Set a key of the metadata, as JSON or plain text. It settles a disagreement. Repeat it for more.",
)
@storage_option
@retry_option
def command(
    places: tuple[str, ...],
    mode: str,
    metadata: dict[str, Any],
    storage_options: dict[str, Any] | None,
    retry_seconds: float,
) -> None:
    """Join datasets, in order, into one at DST that needs none of them. Nothing is recompressed."""
    if len(places) < 2:
        raise click.UsageError(
            "Give the datasets to join, and then the folder or URL to write the result to."
        )
    from streamfmt.catalog import open_root
    from streamfmt.storage.store import Store
    from streamfmt.writing.merge import merge

    *sources, destination = places
    version = merge(
        sources,
        destination,
        mode=mode,
        metadata=metadata,
        storage_options=storage_options,
        retry_seconds=retry_seconds,
    )
    store = Store(destination, storage_options, retry_seconds)
    samples = count(open_root(store, version).samples, "sample")
    click.echo(f"Merged {count(len(sources), 'dataset')} into {store.url}. Version {version} has {samples}.")
