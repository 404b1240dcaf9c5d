"""`streamfmt convert`: raw files to a dataset."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import click

from streamfmt.options import parse_size
from streamfmt.sources.options import CELL_TYPES, FORMATS, LABELS, SPLITS, TOKEN_DTYPES, ReadOptions

from .display import count, printable
from .shared import columns_option, mode_option, parse_columns, retry_option, storage_option

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_TYPE_NAMES = {"string": "str", "text": "str", "integer": "int", "boolean": "bool"}


def _parse_character(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None or (text == "none" and param.name != "delimiter"):
        return text
    text = _DELIMITER_NAMES.get(text.lower(), text)
    if len(text) != 1 or not text.isascii() or text in "\r\n\0" or text.isalnum():
        raise click.BadParameter("Give one ASCII character that is no letter or digit.")
    return text


def _parse_decimal_mark(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    marks = {None: None, "point": ".", ".": ".", "comma": ",", ",": ","}
    if text not in marks:
        raise click.BadParameter("Give point or comma.")
    return marks[text]


def _parse_types(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    types = {}
    for pair in pairs:
        column, _, name = pair.rpartition("=")
        types[column] = _TYPE_NAMES.get(name, name)
        if not column or types[column] not in CELL_TYPES:
            raise click.BadParameter(f"Write it as COLUMN=TYPE, with one of {', '.join(CELL_TYPES)}.")
    return types


def _note(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(printable(f"Note: {message}"), file=sys.stderr)


@click.command(
    "convert",
    epilog="""\b
Examples:
  streamfmt convert reviews.jsonl.gz data/reviews
  streamfmt convert photos/ --dry-run
  streamfmt convert photos/ s3://bucket/photos --subset train --max-side 512
  streamfmt convert speech/manifest.jsonl data/speech --files audio_filepath
  streamfmt convert 's3://bucket/raw/*.parquet' data/text --columns id,text
  streamfmt convert books/ data/tokens --tokenize openai-community/gpt2
  streamfmt convert chats.jsonl data/chats --tokenize HuggingFaceTB/SmolLM2-135M-Instruct --chat
  streamfmt convert sales.csv data/sales --type zip=str --null n/a --on-error skip
  streamfmt convert 'shards/train-{000..127}.tar' data/train --executor ray

After an interruption, the same command continues where it stopped.""",
)
@click.argument("places", metavar="SRC... DST", nargs=-1)
@click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    metavar="FORMAT",
    help=f"One of {', '.join(FORMATS)}. By default, the files' names and content decide.",
)
@click.option(
    "--dry-run", is_flag=True, help="Show the layout, the files and the first samples. Write nothing."
)
@click.option(
    "--subset", metavar="NAME", help="Take only this split, configuration or folder, such as train."
)
@columns_option
@click.option("--arrays", is_flag=True, help="Store lists of numbers as NumPy arrays.")
@click.option(
    "--max-side", type=click.IntRange(min=1), metavar="N", help="Shrink images whose longer side is over N."
)
@click.option(
    "--tokenize", metavar="NAME_OR_FILE", help="Store text as token ids: a Hub name or a tokenizer.json."
)
@click.option(
    "--chat", is_flag=True, help="Tokenize conversations by the chat template, into tokens and labels."
)
@click.option(
    "--split-special-tokens", is_flag=True, help="Keep text that spells a special token as ordinary text."
)
@click.option("--text-column", metavar="NAME", help="The column to tokenize.  [default: text]")
@click.option("--eos-token", metavar="TOKEN", help="The token that ends each text; for token files, its id.")
@click.option("--workers", type=click.IntRange(min=0), metavar="N", help="Processes.  [default: one a core]")
@click.option("--executor", type=click.Choice(["process", "ray"]), default="process", show_default=True)
@mode_option
@click.option("--compression", default="zstd", show_default=True, metavar="zstd[:LEVEL]|none")
@click.option(
    "--chunk-bytes", default="64MiB", show_default=True, metavar="SIZE", help="Data in a stored file."
)
@click.option(
    "--chunk-size", type=click.IntRange(min=1), metavar="N", help="The most samples in a stored file."
)
@click.option(
    "--block-bytes", default="2MiB", show_default=True, metavar="SIZE", help="The unit of download."
)
@click.option(
    "--on-error",
    type=click.Choice(["raise", "skip"]),
    default="raise",
    show_default=True,
    help="Stop at a bad record, or leave it out and list it.",
)
@click.option("--restart", is_flag=True, help="Start afresh, and do not continue an interrupted run.")
@click.option("--progress/--quiet", default=None, help="Show a progress bar.  [default: on a terminal]")
@storage_option
@retry_option
@click.option(
    "--max-record-size",
    default="64MiB",
    show_default=True,
    metavar="SIZE",
    help="Text, JSON, CSV: the limit.",
)
@click.option("--encoding", metavar="NAME", help="Text, JSON, CSV: such as cp1251.  [default: detected]")
@click.option("--split", type=click.Choice(SPLITS), help="Text, .npy: what makes one sample.")
@click.option("--labels", type=click.Choice(LABELS), help="Folders: which folder names a file's class.")
@click.option(
    "--classes-from", metavar="PLACE", help="Folders: number classes as this dataset, folder or list does."
)
@click.option(
    "--pair", metavar="A,B", multiple=True, callback=parse_columns, help="Folders: join their files by stem."
)
@click.option(
    "--files",
    metavar="COLUMN",
    multiple=True,
    help="Tables: store the files that a column names, or a pattern such as 'images/{id}.jpg'. "
    "Repeat it for more.",
)
@click.option("--allow-outside", is_flag=True, help="Tables: let those names lead outside the source.")
@click.option(
    "--token-dtype", type=click.Choice(TOKEN_DTYPES), help="Token files with no header: their dtype."
)
@click.option("--json-key", metavar="KEY", help="JSON: the samples are the list under this key.")
@click.option(
    "--delimiter",
    metavar="CHAR",
    callback=_parse_character,
    help="CSV: such as ';' or tab.  [default: detected]",
)
@click.option("--quote", metavar="CHAR|none", callback=_parse_character, help='CSV: the quote.  [default: "]')
@click.option(
    "--escape",
    metavar="CHAR|none",
    callback=_parse_character,
    help="CSV: what makes a quote text, such as '\\'.",
)
@click.option("--keep-crlf", is_flag=True, help="CSV: keep CRLF inside cells, where all lines end so.")
@click.option("--decimal", metavar="point|comma", callback=_parse_decimal_mark, help="CSV: the decimal mark.")
@click.option(
    "--header-line", type=click.IntRange(min=0), metavar="N", help="CSV: the header's line; 0 for none."
)
@click.option("--names", metavar="A,B", multiple=True, callback=parse_columns, help="CSV: name the columns.")
@click.option(
    "--type",
    metavar="COLUMN=TYPE",
    multiple=True,
    callback=_parse_types,
    help=f"CSV: a column's type, one of {', '.join(CELL_TYPES)}. Repeat it for more.",
)
@click.option("--null", metavar="TEXT", multiple=True, help="CSV: a cell that means no value, such as n/a.")
def command(
    places: tuple[str, ...],
    compression: str,
    restart: bool,
    dry_run: bool,
    progress: bool | None,
    **given: Any,
) -> None:
    """Turn files, folders, globs or URLs into a dataset at DST.

    It reads JSON Lines, JSON arrays, CSV, TSV and text (also as .gz, .zst, .bz2 or .xz), Parquet, Arrow,
    .npy, folders of images, audio, videos or any files with their annotations, WebDataset, MDS and litdata
    shards, and token files.
    """
    if len(places) < (1 if dry_run else 2):
        raise click.UsageError("Give what to convert, and then the folder or URL to write the dataset to.")
    from streamfmt.converting.convert import convert, preview
    from streamfmt.storage.location import redact

    *sources, destination = places if len(places) > 1 else (*places, "")
    given["max_record_size"] = parse_size("--max-record-size", given["max_record_size"], minimum=16)
    quote = given["quote"] or '"'
    if given["delimiter"] == quote:
        raise click.UsageError("--delimiter and --quote must differ.")
    if given["escape"] not in (None, "none") and given["escape"] in (given["delimiter"], quote):
        raise click.UsageError("--escape must differ from the delimiter and the quote.")
    options = ReadOptions(**{field.name: given.pop(field.name) for field in dataclasses.fields(ReadOptions)})
    if dry_run:
        from .preview import describe

        preview_options = {
            name: given[name] for name in ("mode", "on_error", "storage_options", "retry_seconds")
        }
        click.echo(describe(preview(sources, destination, options, note=_note, **preview_options)))
        return
    try:
        report = convert(
            sources,
            destination,
            options,
            note=_note,
            compression=None if compression.lower() == "none" else compression,
            resume=not restart,
            progress=sys.stderr.isatty() if progress is None else progress,
            **given,
        )
    except KeyboardInterrupt as interruption:
        interruption.add_note("Run the same command to continue.")
        raise
    for failure in report.failures:
        click.echo(printable(f"Skipped {failure.error}"), err=True)
    skipped = f" Skipped {count(len(report.failures), 'bad record')}." if report.failures else ""
    wrote = f"Wrote {count(report.samples, 'sample')} to {redact(destination)}"
    click.echo(f"{wrote} (version {report.version}).{skipped}")
