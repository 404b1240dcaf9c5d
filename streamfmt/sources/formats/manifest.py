"""A table whose rows name files. The files' contents join the rows."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streamfmt.errors import InputError, NotFoundError, OptionError
from streamfmt.sources import names, subsets
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import fields
from streamfmt.sources.reader import AmbiguousInputError, Bad, Context, ExtendedReader, Reader, Records

_Rows = list[tuple[int | None, Any]]

_TEMPLATE = re.compile(r"([^{}]*)\{([^{}]+)\}([^{}]*)")
_FILE_WORDS_AT_END = re.compile(
    r"(?:(?:^|[_ -])(?:file|path|filepath|filename|name|id|wav)s?)+$", re.IGNORECASE
)
_INVALID_IN_NAMES = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for raw bytes
_PIECE_ROWS = 16
_USUAL_ROW_BYTES = 64


@dataclass(frozen=True)
class FileColumn:
    """A column that names files."""

    column: str
    before: str = ""  # what a cell lacks of a file's name, such as a folder
    after: str = ""
    target: str = ""  # the column for the files' contents

    @classmethod
    def parse(cls, text: str) -> FileColumn:
        """Return what a --files option means: COLUMN, or a pattern such as clips/{COLUMN}.mp3."""
        if match := _TEMPLATE.fullmatch(text):
            return cls(match[2], match[1], match[3])
        if "{" in text or not text:
            raise OptionError(f"--files {text!r} should be a column, or hold one, as in 'images/{{id}}.jpg'.")
        return cls(text)

    def targeted(self, row: dict[str, Any], taken: Sequence[str]) -> FileColumn:
        """Choose the target by a first row: "mask" for mask_path, and "image" for a file_name of images."""
        cell = row.get(self.column)
        medium = next(filter(None, map(names.medium, self.file_names(cell))), "data")
        fallback = f"{medium}s" if isinstance(cell, list) else medium
        stem = _FILE_WORDS_AT_END.sub("", self.column) or fallback
        folder = self.before.strip("/").rpartition("/")[2]
        candidates = (
            stem,
            folder or stem,
            *(f"{stem}_{number}" for number in range(2, len(row) + len(taken) + 3)),
        )
        free = (name for name in candidates if name not in taken and (name not in row or name == self.column))
        return dataclasses.replace(self, target=next(free))

    def file_names(self, cell: Any) -> list[str]:
        """Return the names in a cell, as Windows or any other system wrote them."""
        cells = cell if isinstance(cell, list) else [cell]
        texts = (str(item).strip().replace("\\", "/") for item in cells if isinstance(item, str | int))
        return [self.before + text + self.after for text in texts if text]


def place_of(table: SourceFile, name: str) -> str:
    """Return where a name in a table leads, seen from the table's root. It starts with "../" if outside."""
    if name.startswith(f"{table.root}/"):
        name = name[len(table.root) + 1 :]
    elif "://" in name:
        return name
    elif name.startswith("/") and table.local:
        name = os.path.relpath(name, table.root)
    elif table.folder:
        name = f"{table.folder}/{name}"
    return posixpath.normpath(name)


class ManifestReader(ExtendedReader[_Rows]):
    """The main process reads the table, and the workers read the files that a few rows name."""

    def __init__(
        self, inner: Reader[Any], columns: Sequence[FileColumn], subset: str | None, context: Context
    ) -> None:
        """With a `subset`, the table serves all subsets, and rows are chosen by the files that they name."""
        self._subset = subset
        self._labelled = bool(context.labels.classes)
        added = [*(column.target for column in columns), "path", *(["label"] if self._labelled else [])]
        super().__init__(inner, added, context)
        self.classes = context.labels.classes or inner.classes
        self._columns = columns
        self._real_paths: dict[str, str] = {}

    def cuts(self, file: SourceFile, total_size: int) -> bool:
        return True

    def estimate_pieces(self, file: SourceFile) -> int:
        return math.ceil(file.size / _USUAL_ROW_BYTES / _PIECE_ROWS)

    def cut(self, file: SourceFile) -> Iterator[_Rows]:
        for piece in self.inner.cut(file):
            rows = self.inner.read(file, piece)
            while group := list(itertools.islice(rows, _PIECE_ROWS)):
                yield group

    def read(self, file: SourceFile, piece: _Rows) -> Records:
        for number, row in piece:
            try:
                sample = row if isinstance(row, Bad) else self._join(file, row)
            except AmbiguousInputError:
                raise
            except InputError as error:
                sample = Bad(str(error))
            if sample is not None:
                yield number, sample

    def _join(self, table: SourceFile, row: Any) -> dict[str, Any] | None:
        """Return a row with the contents of its files, or None if they are of another subset."""
        first = self._columns[0]
        named = first.file_names(row.get(first.column)) if isinstance(row, dict) else []
        if not named:
            raise InputError(f"it names no file in the column {first.column!r}.")
        path = place_of(table, named[0])
        if self._subset and not subsets.holds(self._subset, path):
            return None
        sample = dict(row)
        for column in self._columns:
            cell = row.get(column.column)
            if not self.options.files:  # as `datasets` does with the file_name of its metadata
                sample.pop(column.column, None)
            if self.wants(column.target):
                values = [
                    fields.load(self._find(table, name), self.context) for name in column.file_names(cell)
                ]
                sample[column.target] = values if isinstance(cell, list) else next(iter(values), None)
        if self._labelled:
            sample["label"] = self.context.labels.label(path)
        sample.setdefault("path", path)
        return sample

    def _find(self, table: SourceFile, name: str) -> SourceFile:
        place = place_of(table, name)
        if not self.options.allow_outside and self._is_outside(table, place):
            raise InputError(
                f"{name!r} leads outside the source, {table.path.removesuffix(table.name)}. If you trust the "
                "table, give --allow-outside."
            )
        if "://" in place:
            try:
                return self.files.find([place])[0]
            except NotFoundError as error:
                raise InputError(str(error)) from error
        # A disk that macOS wrote has the accents in names as separate characters.
        spellings = (
            place,
            *(unicodedata.normalize(form, place) for form in ("NFC", "NFD") if not place.isascii()),
        )
        for spelling in spellings:
            if file := self.files.look_up(table.root, spelling):
                return file
        raise InputError(f"it names {name!r}, and there is no such file in {table.path.rpartition('/')[0]}.")

    def _is_outside(self, table: SourceFile, place: str) -> bool:
        if "://" in place or not table.local:
            return "://" in place or place.startswith(("../", "/"))
        if _INVALID_IN_NAMES.search(place):
            return False  # no file has this name
        path = f"{table.root}/{place}"
        folder, _, name = path.rpartition("/")
        real = os.path.realpath(path) if os.path.islink(path) else f"{self._real(folder)}/{name}"
        # In the Hub's cache, the table and its files are all links into one folder.
        allowed = self._real(table.root), os.path.dirname(self._real(table.path))
        return not real.startswith(tuple(os.path.join(allowed_folder, "") for allowed_folder in allowed))

    def _real(self, path: str) -> str:
        if path not in self._real_paths:
            self._real_paths[path] = os.path.realpath(path)
        return self._real_paths[path]
