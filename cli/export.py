"""`streamfmt export`: a dataset to JSON Lines or Parquet."""

from __future__ import annotations

from typing import Any

import click

from .display import count, printable
from .shared import columns_option, retry_option, storage_option, version_option


@click.command(
    "export",
    epilog="""\b
Examples:
  streamfmt export data/reviews reviews.jsonl.gz
  streamfmt export data/photos s3://bucket/photos.parquet
  streamfmt export data/reviews --columns id,text | grep refund""",
)
@click.argument("dataset")
@click.argument("file", default="-")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "parquet"], case_sensitive=False),
    help="By default, the file's name decides.",
)
@columns_option
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@version_option
@storage_option
@retry_option
def command(dataset: str, file: str, **options: Any) -> None:
    """Write a dataset as one file of JSON Lines or Parquet. Without FILE, print JSON Lines.

    FILE is a path or a URL that ends in .jsonl, .jsonl.gz, .jsonl.zst or .parquet, and appears whole or not
    at all. A note says so wherever a value had to take another type.
    """
    from streamfmt.exporting.export import STDOUT, export
    from streamfmt.storage.location import redact

    exported = export(dataset, file, **options)
    for note in exported.notes:
        click.echo(printable(f"Note: {note}"), err=True)
    if file not in STDOUT:
        click.echo(f"Wrote {count(exported.samples, 'sample')} to {redact(file)}.")
