"""`streamfmt head`: the first samples, for a person or for a pipe."""

from __future__ import annotations

import contextlib
import shutil
import sys
from typing import Any

import click

from streamfmt.options import format_size

from .display import count, printable, shorten, table
from .shared import columns_option, retry_option, storage_option, version_option

_NARROWEST = 40


@click.command(
    "head",
    epilog="""\b
Examples:
  streamfmt head data/reviews
  streamfmt head s3://bucket/photos -n 3 --columns label,path
  streamfmt head data/reviews -n 100 | jq .text""",
)
@click.argument("dataset")
@click.option(
    "-n",
    "--samples",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    metavar="N",
    help="How many.",
)
@columns_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines on a terminal too.")
@version_option
@storage_option
@retry_option
def command(
    dataset: str,
    samples: int,
    columns: list[str] | None,
    as_json: bool,
    version: int | None,
    storage_options: dict[str, Any] | None,
    retry_seconds: float,
) -> None:
    """Print the first samples: shortened on a terminal, and as whole JSON Lines to a pipe or a file."""
    from streamfmt.exporting.extract import Extract
    from streamfmt.exporting.json_lines import to_line
    from streamfmt.storage.store import Store

    extract = Extract(Store(dataset, storage_options, retry_seconds), version, columns)
    as_json = as_json or not sys.stdout.isatty()
    with extract.converting():
        for index, sample in enumerate(extract.samples(stop=samples)):
            if as_json:
                sys.stdout.buffer.write(to_line(sample, lambda column, change: None))
            else:
                click.echo(show_sample(index, sample))
    if not as_json:
        click.echo(f"{min(samples, extract.count):,} of {count(extract.count, 'sample')}")


def show_sample(index: int, sample: Any) -> str:
    """Return a sample as lines that fit the terminal."""
    width = shutil.get_terminal_size().columns
    if type(sample) is not dict or not sample:
        return f"[{index}] {_preview(sample, width - len(f'[{index}] '))}"
    labels = [shorten(f"  {key}", _NARROWEST) for key in sample]
    room = width - max(map(len, labels)) - 2
    rows = [[label, _preview(value, room)] for label, value in zip(labels, sample.values())]
    return f"[{index}]\n{table(rows, '<<')}"


def _preview(value: Any, room: int) -> str:
    room = max(room, _NARROWEST)
    return shorten(printable(_describe(value, room)), room)


def _describe(value: Any, room: int) -> str:
    """Return a value as text that is whole, or longer than `room`."""
    from streamfmt.datasets.arrow.json_text import as_array
    from streamfmt.format.images import Image

    cls = type(value)
    if cls is str:
        return repr(value[:room])
    if cls is int and value.bit_length() > 4 * room:
        return f"<an int of {value.bit_length():,} bits>"
    if cls is bytes or cls is bytearray:
        return f"<{format_size(len(value))}> {bytes(value[:room])!r}"
    if cls in (list, tuple, dict):
        text = ""
        for item in value:
            text += (", " if text else "") + _describe(item, room)
            text += f": {_describe(value[item], room)}" if cls is dict else ""
            if len(text) > room:
                break
        return f"[{text}]" if cls is list else f"({text})" if cls is tuple else f"{{{text}}}"
    if cls is Image:
        return _describe_file(value.data)
    if (array := as_array(value)) is not None:
        kind = str(value.dtype).removeprefix("torch.")
        elements = ", ".join(map(str, array.flat[:room]))
        return f"{kind} {array.shape} [{elements}]" if array.ndim else elements
    if cls.__module__.startswith("PIL."):
        return f"<image, {value.mode}, {value.width} x {value.height}>"
    return str(value)


def _describe_file(data: bytes) -> str:
    # Without Pillow, or if it cannot read the file, the size is all there is to say.
    with contextlib.suppress(Exception):
        from streamfmt.format.images import identify_image

        image = identify_image(data)
        return (
            f"<{image.format} image, {image.mode}, {image.width} x {image.height}, {format_size(len(data))}>"
        )
    return f"<image file, {format_size(len(data))}>"
