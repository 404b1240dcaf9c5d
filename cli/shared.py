"""Options that several commands share."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import click

from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS

# A password of digits is still text.
_ALWAYS_TEXT = ("key", "secret", "token", "password", "user", "name", "profile", "id")


def parse_storage_options(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
    """Return KEY=VALUE pairs as fsspec options. No message shows a value, which may be a secret."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        *parents, leaf = key.split(".")
        if not equals or not all([*parents, leaf]):
            raise click.BadParameter("Write it as KEY=VALUE, such as anon=true.")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise click.BadParameter(f"{parent!r} is given both a value and keys of its own.")
        level[leaf] = _storage_value(leaf, text)
    return options or None


def _storage_value(key: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.startswith("{") or not key.lower().endswith(_ALWAYS_TEXT):
        with contextlib.suppress(ValueError):
            return json.loads(text)
    return text


#: Gives the command a parameter `storage_options: dict[str, Any] | None`.
storage_option = click.option(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=parse_storage_options,
    help="An fsspec option, such as endpoint_url=URL or anon=true. Repeat it for more. "
    "A dotted key nests: client_kwargs.region_name=eu-west-1.",
)

#: Gives the command a parameter `retry_seconds: float`.
retry_option = click.option(
    "--retry-seconds",
    type=float,
    default=DEFAULT_RETRY_SECONDS,
    metavar="N",
    help=f"How long a failing store is tried again.  [default: {DEFAULT_RETRY_SECONDS:g}]",
)

#: Gives the command a parameter `mode: str`.
mode_option = click.option(
    "--mode",
    type=click.Choice(["create", "append", "overwrite"]),
    default="create",
    show_default=True,
    help="What to do if the destination already holds a dataset: refuse, add to it, or replace it.",
)

#: Gives the command a parameter `version: int | None`.
version_option = click.option(
    "--version", type=int, metavar="N", help="Read this version of the dataset, not the newest."
)


def parse_columns(ctx: click.Context, param: click.Parameter, lists: tuple[str, ...]) -> list[str] | None:
    """Return the names in comma-separated lists. As in CSV, a name in double quotes may hold a comma."""
    import csv

    try:
        names = [name for row in csv.reader(lists, skipinitialspace=True) for name in row if name]
    except csv.Error as error:
        raise click.BadParameter("Give column names on one line, separated by commas.") from error
    if lists and not names:
        raise click.BadParameter("Give one or more column names, separated by commas.")
    return list(dict.fromkeys(names)) or None


#: Gives the command a parameter `columns: list[str] | None`.
columns_option = click.option(
    "--columns", metavar="A,B", multiple=True, callback=parse_columns, help="Keep only these columns."
)
