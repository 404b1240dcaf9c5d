"""What `streamfmt convert --dry-run` prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from streamfmt.converting.convert import DryRun
from streamfmt.options import format_size
from streamfmt.sources.files import SourceFile

from .display import count, shorten, table
from .head import show_sample

_FILES_SHOWN = 5
_SAMPLES_SHOWN = 3


def describe(preview: DryRun) -> str:
    """Return the layout, the files that are taken and left out, the columns and the first samples."""
    layout = preview.layout
    joined = [*(other for file in layout.files for _, other in file.attached), *layout.media]
    rows = [["Layout", "; ".join(layout.traits) or "plain files"], ["Format", layout.format]]
    rows += _list_files("Taken", "", layout.files) + _list_files("Joined", "", list(dict.fromkeys(joined)))
    for reason, files in layout.left_out.items():
        rows += _list_files("Left out", f": {reason[0].lower()}{reason[1:]}", files)
    rows += [["" if place else "Columns", column] for place, column in enumerate(_columns(preview.samples))]
    rows += [
        [key.capitalize().replace("_", " "), shorten(str(value), 200)]
        for key, value in preview.metadata.items()
    ]
    samples = [show_sample(index, sample) for index, sample in enumerate(preview.samples[:_SAMPLES_SHOWN])]
    ending = "Nothing was written. Later records may add columns, or change a column's type."
    return "\n\n".join([table(rows, "<<"), "\n".join(samples), ending])


def _list_files(title: str, reason: str, files: Sequence[SourceFile]) -> list[list[str]]:
    if not files:
        return []
    summary = f"{count(len(files), 'file')}, {format_size(sum(file.size for file in files))}{reason}"
    shown = [*map(str, files[:_FILES_SHOWN]), *(["..."] if len(files) > _FILES_SHOWN else [])]
    return [[title, summary], *(["", f"  {name}"] for name in shown)]


def _columns(samples: Sequence[Any]) -> list[str]:
    types: dict[str, dict[str, None]] = {}
    for sample in samples:
        for name, value in sample.items() if isinstance(sample, dict) else ():
            kind = f"{value.dtype} array" if getattr(value, "ndim", 0) else type(value).__name__
            types.setdefault(name, {})["None" if value is None else kind] = None
    return [f"{name}: {' or '.join(kinds)}" for name, kinds in types.items()]
