"""Folders of images, audio or any files: a sample for each file, labelled by its subfolder."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from streamfmt.errors import InputError
from streamfmt.format.limits import MAX_SAMPLE_BYTES
from streamfmt.sources import media
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import AmbiguousInputError, Context, Reader, Records
from streamfmt.sources.text.encodings import UNDECODABLE
from streamfmt.sources.text.passages import open_text, too_large

_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


class FilesReader(Reader[SourceFile]):
    settings: ClassVar[tuple[str, ...]] = ("labels",)
    column: ClassVar[str] = "data"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        if self.options.labels is None:
            _refuse_splits(sources)
        found = {self._class_of(file) for file in sources}
        # Classes that the dataset already has keep their labels.
        new = sorted(name for name in found - set(context.classes) if name is not None)
        self.classes = [*context.classes, *new] if found != {None} else []
        self._labels = {name: label for label, name in enumerate(self.classes)}
        self.columns = (self.column, "label", "path") if self.classes else (self.column, "path")
        if self.classes and None in found:
            loose = [file for file in sources if self._class_of(file) is None]
            context.note(f"Files in no subfolder get the label None: {len(loose):,}, such as {loose[0]}.")

    def cuts(self, file: SourceFile, total_size: int) -> bool:
        return False

    def cut(self, file: SourceFile) -> Iterator[SourceFile]:
        yield file

    def read(self, file: SourceFile, piece: SourceFile) -> Records:
        if file.size > MAX_SAMPLE_BYTES:
            raise InputError(f"it has {file.size:,} bytes, and the limit is 1 GiB a sample.")
        try:
            sample = {self.column: self.load(file)}
        except (PermissionError, FileNotFoundError) as error:
            if not file.local:
                raise
            raise InputError(f"it cannot be read: {error.strerror}.") from error
        if self.classes:
            sample["label"] = self._labels.get(self._class_of(file) or "")
        yield None, sample | {"path": file.name}

    def load(self, file: SourceFile) -> Any:
        return self.files.read(file)

    def _class_of(self, file: SourceFile) -> str | None:
        folders = file.name.split("/")[:-1]
        if not folders or self.options.labels == "none":
            return None
        # macOS writes the accents in names as separate characters.
        return unicodedata.normalize("NFC", folders[-1 if self.options.labels == "parent" else 0])


class AudioReader(FilesReader):
    column = "audio"


class ImagesReader(FilesReader):
    column = "image"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        media.pillow()  # a missing extra should stop the run before it starts
        super().__init__(sources, context)

    def load(self, file: SourceFile) -> Any:
        return media.checked_image(self.files.read(file))


class DocumentsReader(FilesReader):
    settings = ("labels", "split", "encoding")
    column = "text"

    def load(self, file: SourceFile) -> Any:
        with open_text(file, self.context) as text:
            data, whole = text.head(self.options.max_record_size)
        if not whole:
            raise InputError(too_large(self.options.max_record_size))
        try:
            return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode()
        except UnicodeDecodeError:
            raise InputError(UNDECODABLE) from None


class ArraysReader(FilesReader):
    settings = ("labels", "split")
    column = "array"

    def load(self, file: SourceFile) -> Any:
        with open_content(self.files, file) as (stream, _):
            header = media.ArrayHeader.read(stream)
            return header.array(stream.read(min(header.size, MAX_SAMPLE_BYTES) + 1))


def _refuse_splits(sources: Sequence[SourceFile]) -> None:
    tops = sorted({file.name.split("/")[0] for file in sources if "/" in file.name})
    if {top.lower() for top in tops} <= _SPLIT_NAMES and any(file.name.count("/") > 1 for file in sources):
        raise AmbiguousInputError(
            f"The subfolders of {sources[0].root} ({', '.join(tops)}) look like splits, not classes. Convert "
            "each on its own, or give --labels parent to join them, or --labels top to keep them as classes."
        )
