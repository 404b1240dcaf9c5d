"""WebDataset: tar shards, in which neighbouring files with one stem are the fields of one sample."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator
from typing import IO, Any, Self

from streamfmt.errors import InputError
from streamfmt.format.limits import MAX_SAMPLE_BYTES
from streamfmt.sources import compressed, media, names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import PIECE_BYTES, Bad, Reader, Records
from streamfmt.sources.text import json_values

_Sample = tuple[int, str, list[tuple[str, bytes]]]  # its number, its key, and its fields

_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_PICKLES = (".pkl", ".pickle", ".pyd", ".pth", ".pt")
_TEXTS = (".txt", ".text", ".transcript")
_INTEGERS = (".cls", ".cls2", ".class", ".count", ".index", ".inx", ".id")


class _CheckedInfo(tarfile.TarInfo):
    """A member's header. `tarfile` itself takes a damaged or missing one for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the class is not public
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from error


class WebDatasetReader(Reader[list[_Sample]]):
    unit = "sample"

    def cut(self, file: SourceFile) -> Iterator[list[_Sample]]:
        piece: list[_Sample] = []
        size = number = 0
        with compressed.open_content(self.files, file) as (stream, _):
            try:
                for key, field, data in self._fields(file, stream):
                    if not piece or key != piece[-1][1]:
                        if size >= PIECE_BYTES:
                            yield piece
                            piece, size = [], 0
                        number += 1
                        piece.append((number, key, []))
                    piece[-1][2].append((field, data))
                    size += tarfile.BLOCKSIZE + len(data)
            except tarfile.TarError as error:
                yield piece[:-1]  # the last may lack fields
                place = f"in or after sample {number:,}" if number else "at its start"
                raise InputError(f"the tar file is damaged or cut short {place} ({error}).") from error
        yield piece

    def read(self, file: SourceFile, piece: list[_Sample]) -> Records:
        for number, key, fields in piece:
            sample: dict[str, Any] = {"__key__": key}
            try:
                for field, data in fields:
                    if field in sample:
                        raise InputError("it appears twice.")
                    if self.options.columns is None or field in self.options.columns:
                        sample[field] = self._decode(field, data)
                    else:
                        sample[field] = None  # only its name is needed
            except ValueError as error:
                yield number, Bad(f"{key}.{field}: {str(error).removesuffix('.')}.")
            else:
                yield number, sample

    def _fields(self, file: SourceFile, stream: IO[bytes]) -> Iterator[tuple[str, str, bytes]]:
        others = []
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_CheckedInfo) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it grows with the shard
                if member.isdir() or member.name.rpartition("/")[2].startswith("."):
                    continue
                match = _KEY_AND_FIELD.fullmatch(member.name.removeprefix("./"))
                if member.size > MAX_SAMPLE_BYTES:
                    raise InputError(f"{member.name} has {member.size:,} bytes, and the limit is 1 GiB.")
                if match and member.isfile() and (content := archive.extractfile(member)):
                    yield match[1], match[2].lower(), content.read()
                else:
                    others.append(member.name)
        while stream.read(PIECE_BYTES):  # a compressed stream's checksum is at its end
            pass
        if others:
            self.context.note(
                f"{file}: links and files with no extension are left out: {len(others):,}, "
                f"such as {others[0]}."
            )

    def _decode(self, field: str, data: bytes) -> Any:
        if field.endswith(compressed.SUFFIXES):
            return data
        name = f"sample.{field}"
        suffix = names.suffix(name)
        if suffix in _TEXTS:
            return data.decode()
        if suffix in _INTEGERS:
            return int(data)
        if suffix == ".npy":
            return media.load_array(data)
        if suffix in (".json", ".jsn"):
            value = json_values.parse(data)
            if isinstance(value, Bad):
                raise InputError(value.reason)
            return value
        if suffix in _PICKLES:
            self.context.note(f"The field {field!r} is pickled. It is never loaded, and is kept as bytes.")
        return media.checked_image(data) if names.kind(name) == "images" else data
