"""Folders of images, audio, videos or any files: a sample for each file, labelled by its subfolder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from streamfmt.format.limits import MAX_SAMPLE_BYTES
from streamfmt.sources import media
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import fields
from streamfmt.sources.reader import Context, Reader, Records
from streamfmt.sources.text.passages import read_text


class FilesReader(Reader[SourceFile]):
    settings: ClassVar[tuple[str, ...]] = ("labels", "classes_from", "pair", "encoding")
    column: ClassVar[str] = "data"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        self.classes = context.labels.classes
        self._attached = list({column: None for file in sources for column, _ in file.attached})
        self.columns = (self.column, *(["label"] if self.classes else []), *self._attached, "path")

    def cuts(self, file: SourceFile, total_size: int) -> bool:
        return False

    def cut(self, file: SourceFile) -> Iterator[SourceFile]:
        yield file

    def read(self, file: SourceFile, piece: SourceFile) -> Records:
        with fields.reading(file):
            sample = {self.column: self.load(file)}
        if self.classes:
            sample["label"] = self.context.labels.label(file.name)
        if self._attached:
            sample |= dict.fromkeys(self._attached)
            for column, other in file.attached:
                if self.wants(column):
                    sample[column] = fields.load(other, self.context)
        yield None, sample | {"path": file.name}

    def load(self, file: SourceFile) -> Any:
        return self.files.read(file)


class AudioReader(FilesReader):
    column = "audio"


class ImagesReader(FilesReader):
    column = "image"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        media.pillow()  # a missing extra should stop the run before it starts
        super().__init__(sources, context)

    def load(self, file: SourceFile) -> Any:
        return media.checked_image(self.files.read(file))


class VideosReader(FilesReader):
    column = "video"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        media.pyav()  # a missing extra should stop the run before it starts
        super().__init__(sources, context)

    def load(self, file: SourceFile) -> Any:
        return media.checked_video(self.files.read(file))


class DocumentsReader(FilesReader):
    settings = (*FilesReader.settings, "split")
    column = "text"

    def load(self, file: SourceFile) -> Any:
        return read_text(file, self.context)


class ArraysReader(FilesReader):
    settings = (*FilesReader.settings, "split")
    column = "array"

    def load(self, file: SourceFile) -> Any:
        with open_content(self.files, file) as (stream, _):
            header = media.ArrayHeader.read(stream)
            return header.array(stream.read(min(header.size, MAX_SAMPLE_BYTES) + 1))
