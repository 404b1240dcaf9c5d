"""What is known about a source: who made it, which of its files are data, and why the others are not."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from streamfmt.errors import NotFoundError
from streamfmt.sources import names
from streamfmt.sources.files import Files, SourceFile
from streamfmt.sources.formats.manifest import FileColumn

_MOST_INDEX_BYTES = 256 << 20


class SourceLayout:
    """The files of the sources. Each step that knows something about them narrows it."""

    def __init__(self, found: Iterable[SourceFile]) -> None:
        #: The files to read, in order.
        self.files: list[SourceFile] = []
        self.empty_folders: list[SourceFile] = []
        for file in found:
            if file.basename:
                self.files.append(file)
            else:
                self.empty_folders.append(file)
        #: Each way in which the files are arranged, in words.
        self.traits: list[str] = []
        self.format = ""
        #: The other files, under a sentence's start that says why they are left out.
        self.left_out: dict[str, list[SourceFile]] = {}
        #: By path, the format and the subsets of the files that an index lists.
        self.formats: dict[str, str] = {}
        self.subsets: dict[str, tuple[str, ...]] = {}
        #: Whether the names of folders may be classes.
        self.has_classes = True
        #: Where a subset is taken, the files and empty folders of the training split.
        self.training: list[SourceFile] = []
        #: For a manifest, the columns that name files, and the files that are there to be named.
        self.file_columns: list[FileColumn] = []
        self.media: list[SourceFile] = []
        self._not_media = [file for file in self.files if not names.medium(file.name)]
        self._by_path: dict[str, SourceFile] = {}

    def matching(self, pattern: str) -> Iterator[SourceFile]:
        """Yield the files that were found, media aside, whose path ends with whole names that match."""
        search = re.compile(rf"/(?:{pattern})$").search
        return (file for file in self._not_media if search(file.path))

    def beside(self, file: SourceFile, name: str) -> SourceFile | None:
        """Return the file that was found under this name, which starts from the folder of `file`."""
        self._by_path = self._by_path or {file.path: file for file in self._not_media}
        start, scheme, folder = folder_of(file).rpartition("://")
        return self._by_path.get(start + scheme + posixpath.normpath(f"{folder}/{name}"))

    def listed(self, index: SourceFile, *copies: str, needs_index: bool = False) -> SourceFile:
        """Return a file that an index lists: the first of its copies that is there."""
        for name in copies:
            if file := self.beside(index, name):
                return file
        otherwise = "give the other files by a glob that leaves out the index"
        if needs_index:
            otherwise = "take its entry out of the index"
        raise NotFoundError(
            f"{folder_of(index)}/{copies[-1]} is missing, though {index} lists it. Fetch it, or {otherwise}."
        )

    def add_trait(self, trait: str) -> None:
        """Record a phrase that describes the layout, for --dry-run to show."""
        if trait not in self.traits:
            self.traits.append(trait)

    def format_of(self, file: SourceFile) -> str | None:
        return (self.formats.get(file.path) if self.formats else None) or names.kind(file.name)

    def keep(self, files: Iterable[SourceFile], reason: str) -> None:
        """Read only these files, and record the rest as left out for `reason`."""
        before, self.files = self.files, list(files)
        if before != self.files:
            kept = {file.path for file in self.files}
            self.leave_out([file for file in before if file.path not in kept], reason)

    def drop(self, files: Iterable[SourceFile], reason: str | None) -> None:
        """Do not read these files as data. With no `reason`, as for an index, the user is not told."""
        if paths := {file.path for file in files}:
            if reason:
                self.leave_out([file for file in self.files if file.path in paths], reason)
            self.files = [file for file in self.files if file.path not in paths]

    def follow(self, indexes: dict[str, list[SourceFile]], format: str, reason: str) -> None:
        """Below each folder, read only the files that its index lists, and in that order."""
        if not indexes:
            return
        waiting = dict(indexes)
        files: list[SourceFile] = []
        for file in self.files:
            owners = [folder for folder in _folders_above(file.path) if folder in indexes]
            if not owners:
                files.append(file)
            for owner in owners:
                files += waiting.pop(owner, ())
        self.formats |= {file.path: format for listed in indexes.values() for file in listed}
        self.keep({file.path: file for file in files}.values(), reason)

    def leave_out(self, files: list[SourceFile], reason: str) -> None:
        if files:
            self.left_out.setdefault(reason, []).extend(files)


def folder_of(file: SourceFile) -> str:
    return file.path.rpartition("/")[0]


def read_json(files: Files, file: SourceFile, key: str) -> Any:
    """Return the value under a key of a JSON file, or None if it is another program's file."""
    try:
        return json.loads(files.read(file))[key] if file.size <= _MOST_INDEX_BYTES else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _folders_above(path: str) -> Iterator[str]:
    """Yield the path of each folder that holds `path`, from the top down."""
    return (path[: slash.start()] for slash in re.finditer("/", path))
