"""`streamfmt verify`: check every stored byte."""

from __future__ import annotations

from typing import Any

import click

from streamfmt.errors import CorruptDataError
from streamfmt.options import format_size

from .display import count, name_versions, printable
from .shared import retry_option, storage_option


@click.command(
    "verify",
    epilog="""\b
Examples:
  streamfmt verify data/reviews
  streamfmt verify https://example.com/photos --version 3""",
)
@click.argument("dataset")
@click.option("--version", type=int, metavar="N", help="Check only this version, not all that are kept.")
@storage_option
@retry_option
def command(
    dataset: str, version: int | None, storage_options: dict[str, Any] | None, retry_seconds: float
) -> None:
    """Check every stored byte, and name each file that is damaged or missing.

    It reads from the store, never from the cache. The exit status is 1 if anything is wrong.
    """
    from streamfmt.reading import verify
    from streamfmt.storage.store import Store

    store = Store(dataset, storage_options, retry_seconds)
    found = verify(store, version)
    files = count(len(found.sizes), "file")
    if not found.faults:
        size = format_size(sum(found.sizes.values()))
        click.echo(f"{store.url} is sound: checked {files} ({size}) of {name_versions(found.versions)}.")
        return
    for name, fault in found.faults.items():
        advice = f" To mend it, copy {found.copies[name]} to {name}." if name in found.copies else ""
        click.echo(printable(f"{store.show(name)} {fault.rstrip('.')}.{advice}"))
    verdict = [f"{len(found.faults):,} of {files} failed the check."]
    if found.spoiled:
        verdict.append(f"That spoils {name_versions(found.spoiled)}.")
    if intact := sorted(set(found.versions) - set(found.spoiled)):
        verdict.append(f"The samples of {name_versions(intact)} are whole.")
    if found.faults.keys() - found.copies.keys():
        verdict.append("Restore the files from a copy, or write the dataset again.")
    raise CorruptDataError(" ".join(verdict))
