"""Labels from the names of folders."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from streamfmt.sources import names


class Labels:
    """The classes, and the rule by which a file's place gives it one."""

    def __init__(self, rule: str = "none", subset: str | None = None) -> None:
        self._rule = rule
        self._subset = subset
        self._numbers: dict[str, int] = {}

    @property
    def classes(self) -> list[str]:
        return list(self._numbers)

    def add(self, classes: Sequence[str]) -> None:
        """Number the classes that are new."""
        for name in classes:
            self._numbers.setdefault(name, len(self._numbers))

    def label(self, name: str) -> int | None:
        """Return the label of the file with this name."""
        return self._numbers.get(self.class_of(name.rpartition("/")[0]) or "")

    def class_of(self, folder: str) -> str | None:
        """Return the class of the files in a folder."""
        folders = folder.split("/") if folder else []
        if self._subset:  # its own folder is no class
            for depth, name in enumerate(folders):
                if names.split_in(name) or name == self._subset.rpartition("/")[2]:
                    # The class lies below it, as in train/cat, or else just above it, as in cat/train.
                    below, above = folders[depth + 1 :], folders[:depth]
                    folders = below or above[-1:]
                    break
        if not folders or self._rule == "none":
            return None
        return normalized(folders[-1 if self._rule == "parent" else 0])


def normalized(name: str) -> str:
    """Return a name as people type it. macOS writes the accents in names as separate characters."""
    return unicodedata.normalize("NFC", name)
