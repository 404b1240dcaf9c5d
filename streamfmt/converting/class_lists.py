"""The classes that --classes-from names: those of a dataset, of a folder, or in a text file."""

from __future__ import annotations

import os

from streamfmt import catalog
from streamfmt.errors import OptionError
from streamfmt.sources.labels import normalized
from streamfmt.sources.reader import Context
from streamfmt.sources.text.passages import read_text
from streamfmt.storage.location import redact


def read_classes(place: str, context: Context) -> list[str]:
    """Return the classes in the order of their labels."""
    if context.files.look_up(place if "://" in place else os.path.expanduser(place), "index.json"):
        classes = catalog.open_root(context.files.store(place)).metadata.get("classes") or []
    elif (found := context.files.find([place]))[0].named and found[0].basename:
        classes = [
            normalized(line.strip()) for line in read_text(found[0], context).split("\n") if line.strip()
        ]
    else:
        classes = sorted({normalized(file.folder.partition("/")[0]) for file in found if file.folder})
    if not classes or len(set(classes)) < len(classes):
        raise OptionError(
            f"{redact(place)} {'repeats a class' if classes else 'has no classes'}. Give --classes-from a "
            "dataset with labels, a folder of class folders, or a text file with a class on each line."
        )
    return list(classes)
