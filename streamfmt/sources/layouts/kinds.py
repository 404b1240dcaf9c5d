"""Decides the format of a source, from the names of its files or else from their first bytes."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Sequence

from streamfmt.errors import InputError
from streamfmt.sources import names
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats.choose import SPLITS
from streamfmt.sources.layouts.layout import SourceLayout
from streamfmt.sources.layouts.leftovers import is_companion
from streamfmt.sources.options import FORMATS
from streamfmt.sources.reader import AmbiguousInputError, Context

_MAGIC = {
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1|\xff\xff\xff\xff",
    "npy": rb"\x93NUMPY",
    "webdataset": rb"(?s:.{257})ustar",
    "json": rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"',
}
# No extension stands for "videos": they are read as "files" unless that format is given.
_WITH_VIDEOS = ("files", "videos")


def choose_format(layout: SourceLayout, context: Context) -> None:
    """Settle the format, and leave out the files that are not of it."""
    data = [file for file in layout.files if not is_companion(file)]
    kind = layout.format = layout.format or _detect(data or layout.files, layout, context)
    videos = [file for file in data if names.medium(file.name) == "video"] if kind in _WITH_VIDEOS else []
    if kind == "files":
        if len(videos) * 2 > len(data) and not context.options.format:
            context.note(
                "The videos are stored unchecked, in the column 'data'. To check them and name the column "
                "'video', give --format videos."
            )
        return
    # Keep the files whose names fit the format. If none does, the names are no guide, and all are kept.
    if videos:
        data = [file for file in data if file.named or names.medium(file.name) == "video"]
    elif any(layout.format_of(file) == kind for file in data):
        data = [file for file in data if file.named or layout.format_of(file) == kind]
    elif kind == "tokens":
        data = [file for file in data if file.named or names.suffix(file.name) in (".bin", ".npy")] or data
    layout.keep(data or layout.files, f"Files that are not {_label(kind)} data")


def _detect(data: Sequence[SourceFile], layout: SourceLayout, context: Context) -> str:
    """Return the format that most of the files have, or raise if the input mixes formats."""
    indexed = {layout.formats[file.path] for file in data if file.path in layout.formats}
    if indexed:
        data = [file for file in data if file.named or layout.format_of(file) in indexed]
    kinds = collections.Counter(layout.format_of(file) or "files" for file in data)
    (kind, count), *others = kinds.most_common()
    if kind == "files" and not others:
        return _detect_by_samples(data, context)
    if kind == "files" and _looks_like_classes(data):
        return kind
    if any(file.named for file in data):
        clear = not others
    elif kind in ("images", "audio", "files"):
        clear = count > len(data) - count
    else:
        clear = all(other == "files" for other, _ in others) and count * 2 >= len(data)
    if not clear or kind == "files":
        listing = ", ".join(f"{count:,} {_label(kind)}" for kind, count in kinds.most_common())
        raise AmbiguousInputError(
            f"The input mixes kinds of file: {listing}. Give --format to take one kind from a folder, or "
            "--format files to store each file as it is. To join several kinds, use --mode append."
        )
    if kind in SPLITS and not context.options.split and _looks_like_classes(data):
        raise AmbiguousInputError(
            f"The {kind} files lie in subfolders, which may be classes. Give --split file to make each file "
            f"one labelled sample, or --split {SPLITS[kind][0]} to make each {SPLITS[kind][0]} a sample. "
            "--format files stores the files' bytes."
        )
    partitioned = any("=" in file.folder for file in data)
    if kind in names.TABLES and _looks_like_classes(data) and not partitioned:
        context.note(
            f"The {kind} files of several folders are joined, and the folders' names are not kept. "
            "To take one folder, give --subset "
            f"{shlex.quote(next(file.folder for file in data if file.folder))}."
        )
    return kind


def _detect_by_samples(data: Sequence[SourceFile], context: Context) -> str:
    """Return the format of files whose names tell none. In a folder, one may start like a table by chance."""
    filled = [file for file in data if file.size] or data
    places = [0] if filled[0].named else sorted({0, len(filled) // 2, len(filled) - 1})
    kinds = {_detect_by_content(filled[place], context) for place in places}
    return kinds.pop() if len(kinds) == 1 else "files"


def _detect_by_content(file: SourceFile, context: Context) -> str:
    try:
        with open_content(context.files, file) as (stream, _):
            head = stream.read(4096)
    except InputError:
        head = b""
    kind = next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)
    if head.startswith(b"PK\x03\x04") and file.named and file.local and file.name.lower().endswith(".zip"):
        raise AmbiguousInputError(
            f"{file} is an archive. Unpack it, or give the source as {shlex.quote(f'zip://::{file}')}."
        )
    if kind is None and file.named:
        raise AmbiguousInputError(
            f"{file}: neither its name nor its start shows its format. Give --format, one of "
            f"{', '.join(FORMATS)}."
        )
    return kind or "files"


def _looks_like_classes(files: Sequence[SourceFile]) -> bool:
    tops = {file.name.split("/")[0] for file in files if "/" in file.name and not file.named}
    return len(tops) > 1


def _label(kind: str) -> str:
    return {"files": "other", "images": "image", "videos": "video"}.get(kind, kind)
