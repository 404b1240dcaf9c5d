"""WebDataset: tar shards, in which neighbouring files with one stem are the fields of one sample."""

from __future__ import annotations

import collections
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from streamfmt.errors import InputError
from streamfmt.format.limits import MAX_COLUMNS, MAX_SAMPLE_BYTES
from streamfmt.sources import compressed, names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import fields
from streamfmt.sources.reader import PIECE_BYTES, Bad, Reader, Records

_Sample = tuple[int, str, list[tuple[str, bytes]]]  # its number, its key, and its fields

_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_EXTRA_HEADERS = (b"L", b"K", b"x", b"X", b"g")  # long names and attributes, which `tarfile` reads whole
_MOST_HEADER_BYTES = 1 << 20
_MOST_KEYS_REMEMBERED = 1 << 18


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

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in _EXTRA_HEADERS and self.size > _MOST_HEADER_BYTES:
            raise tarfile.ReadError(f"a header has {self.size:,} bytes, and the limit is 1 MiB")
        return super()._proc_member(archive)  # type: ignore[misc]  # the hook that subclasses are to use


class _NameChecker:
    """Notes signs in a shard's file names that they group into other samples than its maker meant."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._keys: set[str] = set()
        self._fields: collections.Counter[str] = collections.Counter()
        self._scattered = False

    def add(self, key: str, field: str, starts_sample: bool) -> None:
        if starts_sample and key in self._keys and not self._scattered:
            self._scattered = True
            self._note(
                f"files of one stem, such as {key!r}, are not neighbours, and so make separate samples. "
                "Pack them again with tar --sort=name, or unpack them and convert the folder."
            )
        if len(self._keys) < _MOST_KEYS_REMEMBERED:
            self._keys.add(key)
            self._fields[field] += 1

    def finish(self) -> None:
        rare = [field for field, count in self._fields.items() if count == 1 and "." in field]
        if len(rare) > 2:
            self._note(
                f"a stem ends at its first dot, which makes {len(rare):,} columns such as "
                f"{rare[0]!r} that one "
                "sample alone has. Take the dots out of the stems, "
                "or unpack the files and convert the folder."
            )
        folders = {key.rpartition("/")[0] for key in self._keys}
        if len(folders) > 1 and all(names.medium(f".{field}") for field in self._fields):
            self._note("its folders give no labels. If they are classes, unpack it and convert the folder.")


class WebDatasetReader(Reader[list[_Sample]]):
    unit = "sample"

    def cut(self, file: SourceFile) -> Iterator[list[_Sample]]:
        piece: list[_Sample] = []
        size = sample_size = number = 0
        checker = _NameChecker(lambda message: self.context.note(f"{file}: {message}"))
        with compressed.open_content(self.files, file) as (stream, _):
            try:
                for key, field, length, content in self._members(file, stream):
                    starts_sample = not piece or key != piece[-1][1]
                    checker.add(key, field, starts_sample)
                    if starts_sample:
                        if size >= PIECE_BYTES:
                            yield piece
                            piece, size = [], 0
                        number, sample_size = number + 1, 0
                        piece.append((number, key, []))
                    sample_size += length
                    if sample_size > MAX_SAMPLE_BYTES or len(piece[-1][2]) >= MAX_COLUMNS:
                        yield piece[:-1]
                        raise InputError(
                            f"with {key}.{field}, the sample {key!r} is past the limit of 1 GiB or of "
                            f"{MAX_COLUMNS:,} columns. A stem ends at its first dot."
                        )
                    piece[-1][2].append((field, content.read()))
                    size += tarfile.BLOCKSIZE + length
            except (tarfile.TarError, RecursionError) as error:  # each extra header is a call deeper
                yield piece[:-1]  # the last may lack fields
                place = f"in or after sample {number:,}" if number else "at its start"
                raise InputError(f"the tar file is damaged or cut short {place} ({error}).") from error
        checker.finish()
        yield piece

    def read(self, file: SourceFile, piece: list[_Sample]) -> Records:
        for number, key, members in piece:
            sample: dict[str, Any] = {"__key__": key}
            try:
                for field, data in members:
                    if field in sample:
                        raise InputError("it appears twice.")
                    if self.wants(field):
                        sample[field] = fields.decode(field, data, self.context)
                    else:
                        sample[field] = None  # only its name is needed
            except ValueError as error:
                yield number, Bad(f"{key}.{field}: {str(error).removesuffix('.')}.")
            else:
                yield number, sample

    def _members(self, file: SourceFile, stream: IO[bytes]) -> Iterator[tuple[str, str, int, IO[bytes]]]:
        """Yield the key, field, size and content of each file."""
        others = []
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_CheckedInfo) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it grows with the shard
                if member.isdir() or member.name.rpartition("/")[2].startswith("."):
                    continue
                match = _KEY_AND_FIELD.fullmatch(member.name.removeprefix("./"))
                if match and member.isfile() and (content := archive.extractfile(member)):
                    yield match[1], match[2].lower(), member.size, content
                else:
                    others.append(member.name)
        while stream.read(PIECE_BYTES):  # a compressed stream's checksum is at its end
            pass
        if others:
            self.context.note(
                f"{file}: links and files with no extension are left out: {len(others):,}, "
                f"such as {others[0]}."
            )
