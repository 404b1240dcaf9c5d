"""Finds the classes that a source's folders stand for, and keeps their numbers the same across splits."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Sequence

from streamfmt.sources import names
from streamfmt.sources.files import SourceFile, is_visible
from streamfmt.sources.labels import Labels, normalized
from streamfmt.sources.layouts.layout import Layout
from streamfmt.sources.reader import AmbiguousInputError, Context


def find_classes(
    layout: Layout, files: Sequence[SourceFile], of_all_subsets: set[str], context: Context
) -> Labels:
    """Return the labels of `files`. The folders `of_all_subsets` count too, so that all subsets agree."""
    options = context.options
    folders = {file.folder for file in files}
    if not options.labels:
        tops = sorted({folder.partition("/")[0] for folder in folders if folder})
        if not layout.has_classes or (
            len(tops) == 1 and names.is_media_folder(tops[0]) and tops == list(folders)
        ):
            return Labels()
        if not options.subset and all(map(names.as_split, tops)) and any("/" in folder for folder in folders):
            raise AmbiguousInputError(
                f"The subfolders of {files[0].root} ({', '.join(tops)}) look like splits, not classes. Give "
                f"--subset {tops[-1]} for one, --labels parent to join them, "
                "or --labels top to keep them as classes."
            )
    labels = Labels(options.labels or "top", options.subset)
    filled = set(map(labels.class_of, folders))
    if options.subset and not options.labels and not context.classes:
        everywhere = set(map(labels.class_of, of_all_subsets))
        filled = {None} if len(everywhere - {None}) < 2 else filled
    if filled == {None}:
        return Labels()
    empty = {file.folder for file in layout.empty_folders}
    found = {*filled, *map(labels.class_of, (empty | of_all_subsets))}
    # Classes that are known already keep their labels.
    labels.add([*context.classes, *sorted(filter(None, found))])
    layout.is_a("class folders")
    if None in filled:
        loose = [file for file in files if labels.class_of(file.folder) is None]
        context.note(f"Files in no subfolder get the label None: {len(loose):,}, such as {loose[0]}.")
    if vacant := sorted(filter(None, found - filled - set(context.classes))):
        context.note(f"Classes that have a folder and no file here still take a label: {vacant!r:.200}.")
    if options.classes_from and (new := labels.classes[len(context.classes) :]):
        context.note(f"Classes that --classes-from lacks take the next labels: {new!r:.200}.")
    if len(filled) == 1 and not options.labels and len({folder.rpartition("/")[2] for folder in folders}) > 1:
        context.note(
            f"All files get the class {filled.pop()!r}. To label them by their own folders, "
            "give --labels parent."
        )
    if files[0].local and not (context.classes or options.subset or options.labels):
        _compare_with_training(files[0].root, labels.classes, context)
    return labels


def class_folders(folder: str) -> list[str]:
    """Return the classes of a local folder."""
    with os.scandir(folder) as entries:
        return sorted(
            normalized(entry.name) for entry in entries if entry.is_dir() and is_visible(entry.name)
        )


def _compare_with_training(root: str, classes: list[str], context: Context) -> None:
    """Tell if val/ would number its classes otherwise than train/ beside it."""
    above, name = os.path.split(root)
    if names.split_in(name) in (None, "train"):
        return
    with contextlib.suppress(OSError):
        for other in (
            os.path.join(above, one) for one in class_folders(above) if names.split_in(one) == "train"
        ):
            if (
                (theirs := class_folders(other))
                and theirs[: len(classes)] != classes
                and set(theirs) & set(classes)
            ):
                context.note(
                    f"{other} has other classes, so its labels mean other things. To number them alike, give "
                    f"--classes-from {shlex.quote(other)}."
                )
