"""Takes the subset that was asked for, or tells that splits are joined."""

from __future__ import annotations

import collections
import shlex

from streamfmt.errors import OptionError
from streamfmt.options import suggest
from streamfmt.sources import names, subsets
from streamfmt.sources.files import SourceFile
from streamfmt.sources.layouts.layout import SourceLayout
from streamfmt.sources.reader import Context


def in_subset(layout: SourceLayout, subset: str, files: list[SourceFile]) -> list[SourceFile]:
    """Return those of the files that are in the subset."""
    words = [names.as_split(word) or word for word in subset.split("/")]

    def holds(file: SourceFile) -> bool:
        if listed := layout.subsets.get(file.path):
            return all(word in listed or word == names.as_split(listed[0]) for word in words)
        return subsets.holds(subset, file.name)

    return list(filter(holds, files))


def take_subset(layout: SourceLayout, subset: str) -> None:
    chosen = in_subset(layout, subset, layout.files)
    if layout.file_columns and in_subset(layout, subset, layout.media):
        chosen = chosen or [file for file in layout.files if not _split(layout, file)]
    if not chosen:
        splits = filter(None, (_split(layout, file) for file in layout.files + layout.media))
        known = list(
            dict.fromkeys(splits) or dict.fromkeys(file.name.partition("/")[0] for file in layout.files)
        )
        raise OptionError(
            f"The input has no subset {subset!r}.{suggest(subset, known)} Give --subset one of "
            f"{known!r:.300}."
        )
    if any(map(names.as_split, subset.split("/"))):
        layout.training = in_subset(layout, "train", [*layout.files, *layout.media, *layout.empty_folders])
    layout.empty_folders = in_subset(layout, subset, layout.empty_folders)
    layout.keep(chosen, f"Files that are not in the subset {subset!r}")


def note_joined(layout: SourceLayout, context: Context) -> None:
    files = layout.media if layout.file_columns and len(layout.files) == 1 else layout.files
    splits = collections.Counter(_split(layout, file) for file in files)
    others = splits.pop(None, 0)
    # Among many photos, some are called train_station.jpg or test_tube.jpg.
    if len(splits) < 2 or (others > splits.total() and names.medium(files[0].name)):
        return
    first = "train" if "train" in splits else str(next(iter(splits)))
    are_classes = set(map(names.split_in, context.labels.classes)) >= splits.keys()
    taken = "taken for classes" if are_classes else "joined"
    context.note(
        f"The splits {', '.join(map(str, splits))} are {taken}, in one dataset. To convert one of them, give "
        f"--subset {shlex.quote(first)}."
    )


def _split(layout: SourceLayout, file: SourceFile) -> str | None:
    if layout.subsets and (listed := layout.subsets.get(file.path)):
        return names.as_split(listed[0]) or listed[0] or None
    return subsets.split_of(file.name)
