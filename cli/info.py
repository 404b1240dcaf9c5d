"""`streamfmt info`: what a dataset holds, from its indexes alone."""

from __future__ import annotations

import json
from typing import Any

import click

from streamfmt.options import format_size

from .display import count, shorten, table
from .shared import retry_option, storage_option, version_option

_LISTED_VERSIONS = 10
_METADATA_WIDTH = 90


@click.command(
    "info",
    epilog="""\b
Examples:
  streamfmt info data/reviews
  streamfmt info s3://bucket/photos --storage-option anon=true
  streamfmt info 'hf://datasets/team/web/data/train-*.parquet'
  streamfmt info data/reviews --version 1 --json""",
)
@click.argument("dataset")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with nothing left out.")
@version_option
@storage_option
@retry_option
def command(
    dataset: str,
    as_json: bool,
    version: int | None,
    storage_options: dict[str, Any] | None,
    retry_seconds: float,
) -> None:
    """Show a dataset's columns, counts, sizes, metadata and versions. It reads only the indexes."""
    from streamfmt.foreign.summary import summarise
    from streamfmt.storage.store import Store

    summary = summarise(Store(dataset, storage_options, retry_seconds), version)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        own = (_overview, _columns, _metadata, _versions)
        sections = (_foreign_overview, _foreign_columns, _metadata) if "format" in summary else own
        click.echo("\n\n".join(filter(None, (section(summary) for section in sections))))


def _foreign_overview(summary: dict[str, Any]) -> str:
    rows = [
        ["Dataset", summary["url"]],
        ["Format", f"{summary['format']}, read in place"],
        ["Samples", f"{summary['samples']:,}"],
        ["Size", f"{format_size(summary['stored_bytes'])} stored"],
        ["Layout", f"{count(summary['files'], 'file')}, {count(summary['blocks'], 'block')}"],
        ["Checksums", summary["checksums"]],
        ["Fingerprint", summary["fingerprint"]],
    ]
    return table(rows, "<<")


def _foreign_columns(summary: dict[str, Any]) -> str:
    rows = [
        [_name(column), ", ".join(column["types"]) or "(not in the index)", _shape(column)]
        for column in summary["columns"]
    ]
    return table([["Column", "Type", "Shape"], *rows], "<<<") if rows else ""


def _name(column: dict[str, Any]) -> str:
    return "(the sample)" if column["name"] is None else str(column["name"])


def _overview(summary: dict[str, Any]) -> str:
    forms = ", ".join(count(number, form) for form, number in summary["forms"].items())
    stored, raw = format_size(summary["stored_bytes"]), format_size(summary["raw_bytes"])
    rows = [
        ["Dataset", summary["url"]],
        ["Version", f"{summary['version']}, written {summary['created']}"],
        ["Samples", f"{summary['samples']:,}" + ("" if set(summary["forms"]) <= {"dict"} else f" ({forms})")],
        ["Size", f"{stored} stored, {raw} uncompressed"],
        ["Layout", f"{count(summary['chunks'], 'chunk')}, {count(summary['blocks'], 'block')}"],
        ["Fingerprint", summary["fingerprint"]],
    ]
    return table(rows, "<<")


def _columns(summary: dict[str, Any]) -> str:
    rows = [
        [
            _name(column),
            _types(column["types"]),
            _shape(column),
            f"{column['missing']:,}",
            format_size(column["raw_bytes"]),
            format_size(column["stored_bytes"]),
        ]
        for column in summary["columns"]
    ]
    heading = ["Column", "Type", "Shape", "Missing", "Uncompressed", "Stored"]
    return table([heading, *rows], "<<<>>>") if rows else ""


def _types(types: dict[str, int]) -> str:
    return ", ".join(label if len(types) == 1 else f"{label} ({number:,})" for label, number in types.items())


def _shape(column: dict[str, Any]) -> str:
    shape = column["shape"]
    if shape == [None] and column["elements"]:
        return f"(?), {column['elements']:,} in all"
    return f"({', '.join('?' if size is None else str(size) for size in shape)})" if shape else ""


def _metadata(summary: dict[str, Any]) -> str:
    rows = [
        [key, shorten(json.dumps(value, ensure_ascii=False), _METADATA_WIDTH)]
        for key, value in summary["metadata"].items()
    ]
    return table([["Metadata", "Value"], *rows], "<<") if rows else ""


def _versions(summary: dict[str, Any]) -> str:
    versions = summary["versions"]
    rows = [
        [str(entry["version"]), "unreadable", ""]
        if "error" in entry
        else [str(entry["version"]), entry["created"], f"{entry['samples']:,}"]
        for entry in versions[-_LISTED_VERSIONS:]
    ]
    lines = [table([["Version", "Written", "Samples"], *rows], "<<>")]
    if hidden := len(versions) - len(rows):
        lines.append(f"and {count(hidden, 'earlier version')}, which --json lists")
    if any("error" in entry for entry in versions):
        lines.append('Some versions cannot be read. "streamfmt verify" says why.')
    return "\n".join(lines)
