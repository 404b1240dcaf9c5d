"""Finds the files that are not data: descriptions, unfinished work, placeholders and second copies."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re

from streamfmt.errors import InputError
from streamfmt.sources import compressed, names, subsets
from streamfmt.sources.files import SourceFile
from streamfmt.sources.layouts.layout import SourceLayout, folder_of
from streamfmt.sources.reader import Context

_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([._](dataset|roboflow))?(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|index|sizes|_info|.*_stats)\.json"
    r"|(sample|gender)_?submission\.csv"  # Kaggle
    r"|_(success|\w*metadata)|.*_\$folder\$|.*\.(crc|_copying_)"  # Hadoop
    r"|.*\.(lock|incomplete|part|crdownload|tmp|bak|dvc)|.*~|~\$.*|.*:zone\.identifier"
)
_LFS_POINTER, _LFS_POINTER_SIZES = b"version https://git-lfs.github.com/spec/v1", range(120, 150)
_MOST_POINTERS_TRIED = 100


def is_companion(file: SourceFile) -> bool:
    """Say if a file only describes the data, or was left behind by a program that handled it."""
    return (
        not file.named and not names.medium(file.name) and bool(_COMPANION.fullmatch(file.basename.lower()))
    )


def refuse_pointers(layout: SourceLayout, context: Context) -> None:
    """Refuse what git leaves in place of a large file that it has not fetched. It would pass for text."""
    small = (file for file in itertools.chain(layout.files, layout.media) if file.size in _LFS_POINTER_SIZES)
    for file in itertools.islice(small, _MOST_POINTERS_TRIED):
        with contextlib.suppress(PermissionError):  # reading it will tell the user
            if context.files.read(file).startswith(_LFS_POINTER):
                raise InputError(f'{file} is only a Git LFS pointer. Fetch the data with "git lfs pull".')


def note_gaps_and_copies(layout: SourceLayout, context: Context) -> None:
    """Tell of shards that are missing, and of data that would be read twice."""
    counts = collections.Counter(file.path for file in layout.files)
    if repeated := [path for path, count in counts.items() if count > 1]:
        context.note(
            f"Files that several sources name are read each time: {len(repeated):,}, such as {repeated[0]}."
        )
    series: dict[str, dict[int, set[str]]] = {}
    for file in layout.files:
        if "-of-" in file.name and (shard := subsets.SHARD.fullmatch(file.basename)):
            prefix, number, total = f"{folder_of(file)}/{shard[1]}", shard[2], int(shard[3])
            series.setdefault(prefix, {}).setdefault(total, set()).add(number)
    for name, shards in series.items():
        total = max(shards)
        if len(shards) > 1:
            context.note(
                f"{name}-* has shards of {len(shards)} different saves, and all are joined. To take one, "
                f"give a glob such as '{name}-*-of-{total:05}*'."
            )
        elif len(shards[total]) < total and not any(file.named for file in layout.files):
            context.note(f"Only {len(shards[total]):,} of the {total:,} shards {name}-* are there.")
    packed = (path for path in counts if path.endswith(compressed.SUFFIXES))
    if copy := next((path for path in packed if names.split_extension(path)[0] in counts), None):
        context.note(
            f"{copy} lies beside an unpacked file of its name, and both are read. A glob can take one."
        )
    if layout.format in ("json", "csv", "text") and len(layout.files) > 1:
        for file in layout.files:
            if not file.size:
                context.note(f"{file} is empty.")
