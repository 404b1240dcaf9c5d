"""Finds the classes that a source's folders stand for, and keeps their numbers the same across splits."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterable, Sequence

from streamfmt.sources import names
from streamfmt.sources.files import SourceFile, is_visible
from streamfmt.sources.labels import Labels, normalized
from streamfmt.sources.layouts.layout import SourceLayout
from streamfmt.sources.reader import AmbiguousInputError, Context


def find_classes(layout: SourceLayout, files: Sequence[SourceFile], context: Context) -> Labels:
    """Return the labels of `files`, and note anything about them that the user may not expect."""
    options = context.options
    folders = {file.folder for file in files}
    if not options.labels and not (
        layout.has_classes and _may_be_classes(folders, files[0].path.removesuffix(files[0].name), context)
    ):
        return Labels()
    labels = Labels(options.labels or "top", options.subset)
    with_files = set(map(labels.class_of, folders))
    found = with_files | {labels.class_of(folder.folder) for folder in layout.empty_folders}
    # Classes that are known already keep their labels, and a subset has those of the training split.
    kinds = {names.kind(file.name) for file in files} if layout.training else set()
    training = {
        file.folder for file in layout.training if not file.basename or names.kind(file.name) in kinds
    }
    labels.add([*context.classes, *_in_order(map(labels.class_of, training)), *_in_order(found)])
    if with_files == {None} or (options.subset and not options.labels and len(labels.classes) < 2):
        return Labels()
    layout.add_trait("class folders")
    if None in with_files:
        loose = [file for file in files if labels.class_of(file.folder) is None]
        context.note(f"Files in no subfolder get the label None: {len(loose):,}, such as {loose[0]}.")
    if empty := _in_order(found - with_files - set(context.classes)):
        context.note(f"Classes that have a folder and no file still take a label: {empty!r:.200}.")
    if options.classes_from and (new := labels.classes[len(context.classes) :]):
        context.note(f"Classes that --classes-from lacks take the next labels: {new!r:.200}.")
    if (
        len(with_files) == 1
        and not options.labels
        and len({folder.rpartition("/")[2] for folder in folders}) > 1
    ):
        context.note(
            f"All files get the class {with_files.pop()!r}. To label them by their own folders, "
            "give --labels parent."
        )
    if not options.labels and len(with_files) > 1 and any(map(names.is_media_folder, _in_order(with_files))):
        context.note(
            f"The folders {_in_order(with_files)!r:.200} are taken for classes, since their files' stems "
            "do not pair up. For no labels, give --labels none."
        )
    if files[0].local and not (context.classes or options.subset or options.labels):
        _compare_with_training(files[0].root, labels.classes, context)
    return labels


def _may_be_classes(folders: set[str], root: str, context: Context) -> bool:
    tops = _in_order(folder.partition("/")[0] for folder in folders)
    if not context.options.subset and all(map(names.as_split, tops)) and any("/" in name for name in folders):
        raise AmbiguousInputError(
            f"The subfolders of {root} ({', '.join(tops)}) look like splits, not classes. Give --subset "
            f"{'train' if 'train' in map(names.as_split, tops) else tops[0]} for one, "
            "--labels parent to join "
            "them, or --labels top to keep them as classes."
        )
    return not (len(folders) == 1 and names.is_media_folder(min(folders)))


def _in_order(classes: Iterable[str | None]) -> list[str]:
    return sorted(set(filter(None, classes)))


def class_folders(folder: str) -> list[str]:
    """Return the classes of a local folder."""
    with os.scandir(folder) as entries:
        return sorted(
            normalized(entry.name) for entry in entries if entry.is_dir() and is_visible(entry.name)
        )


def _compare_with_training(root: str, classes: list[str], context: Context) -> None:
    """Note if val/ would number its classes differently from the train/ beside it."""
    above, name = os.path.split(root)
    if names.split_in(name) in (None, "train"):
        return
    with contextlib.suppress(OSError):
        for other in class_folders(above):
            theirs = class_folders(os.path.join(above, other)) if names.split_in(other) == "train" else []
            if theirs[: len(classes)] != classes and set(theirs) & set(classes):
                context.note(
                    f"The classes of {name}/ and {other}/ differ, and so would their labels. To number them "
                    f"alike, give --classes-from {shlex.quote(os.path.join(above, other))}."
                )
