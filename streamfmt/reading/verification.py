"""Checks every stored byte of a dataset, straight from its store."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt import catalog
from streamfmt.errors import AccessError, CorruptDataError, FormatVersionError, NotFoundError, StorageError
from streamfmt.format import frames, limits
from streamfmt.format.blocks import Coding, parse_header
from streamfmt.format.contents import chunk_path, dictionary_path
from streamfmt.format.index import NEWEST_PATH, Root, parse_root, parse_table, version_path
from streamfmt.options import check_int
from streamfmt.progress import progress_bar
from streamfmt.reading.blocks import BlockBytes
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.store import Store

_CHUNK_FILE = re.compile(r"chunks/[0-9a-f]{32}")


@dataclass
class Findings:
    """What a check covered, and what it found."""

    versions: list[int] = field(default_factory=list)
    #: The size of each file that was looked at, or 0 if that is not known.
    sizes: dict[str, int] = field(default_factory=dict)
    #: By file: words that follow its name, such as "is missing".
    faults: dict[str, str] = field(default_factory=dict)
    #: By file: an intact file from which it can be restored.
    copies: dict[str, str] = field(default_factory=dict)
    #: The versions that need a file with a fault.
    spoiled: list[int] = field(default_factory=list)


class _ChunkCheck(NamedTuple):
    name: str
    size: int
    #: Its records in the table, or None if no readable table names it.
    blocks: NDArray[Any] | None
    dictionaries: frozenset[str]


def verify(store: Store, version: int | None = None) -> Findings:
    """Check one version, or all that are kept. Damage is a finding; a store that is down is an error."""
    return _Verifier(store).run(None if version is None else check_int("version", version, 1))


class _Verifier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._found = Findings()
        self._decoders: dict[Coding, frames.Decompressor] = {"": frames.PLAIN}
        # By name and records, so that a chunk is read once however many versions share it.
        self._chunks: dict[tuple[str, bytes], _ChunkCheck] = {}
        self._has_unknown_chunks = False  # because some version's table cannot be read

    def run(self, only: int | None) -> Findings:
        found = self._found
        roots = self._read_roots(only)
        for root in filter(None, roots.values()):
            self._read_index(root)
        if only is None and (self._has_unknown_chunks or None in roots.values()):
            self._add_listed_chunks()
        chunks = list(self._chunks.values())
        largest = max((chunk.size for chunk in chunks), default=1)
        with progress_bar("Verifying", sum(chunk.size for chunk in chunks)) as bar:
            for size in in_parallel(self._check_chunk, chunks, largest):
                bar.update(size)
        found.versions = list(roots)
        if found.faults:
            found.faults = dict(sorted(found.faults.items()))
            found.spoiled = [version for version, root in roots.items() if self._is_spoiled(version, root)]
        return found

    @contextlib.contextmanager
    def _checking(self, name: str, size: int = 0) -> Iterator[None]:
        """Record what goes wrong with one file, and go on."""
        self._found.sizes[name] = size
        faults = self._found.faults
        try:
            yield
        except NotFoundError:
            faults[name] = "is missing"
        except CorruptDataError as error:
            faults[name] = f"is damaged: {error}"
        except FormatVersionError as error:
            faults[name] = f"is damaged, or needs a newer streamfmt: {error}"
        except StorageError as error:
            if not self._store.local_root and not isinstance(error, AccessError):
                raise
            faults[name] = f"cannot be read: {str(error).partition(f'{name}: ')[2].rstrip('.') or error}"

    def _read_roots(self, only: int | None) -> dict[int, Root | None]:
        """Return the root of each version to check, or None where it is lost."""
        faults, copies = self._found.faults, self._found.copies
        newest = self._read_root(NEWEST_PATH)
        kept = catalog.kept_versions(self._store, newest.version if newest else only or 1)
        if newest is None and not kept:
            catalog.open_root(self._store)  # it says why this is no dataset
        # Pruning drops the oldest versions, so a gap is a loss. index.json may lag, but is never ahead.
        known = {*kept, *([newest.version] if newest else [])}
        gaps = {version + 1 for version in known if version < max(known)}
        versions = sorted(known | gaps)
        if only is not None:
            if only not in versions:
                raise NotFoundError(
                    f"{self._store.url} has no version {only}. "
                    f'"streamfmt info {self._store.url}" lists the versions.'
                )
            versions = [only]
        roots = dict(zip(versions, in_parallel(self._read_version, versions)))
        if newest is not None and newest.version in roots:
            name, root = version_path(newest.version), roots[newest.version]
            if root is None:
                roots[newest.version], copies[name] = newest, NEWEST_PATH
            elif root.commit != newest.commit:
                faults[NEWEST_PATH] = f"is damaged: it differs from {name}"
        if NEWEST_PATH in faults and roots.get(max(known, default=0)):
            copies[NEWEST_PATH] = version_path(max(known))
        return roots

    def _read_version(self, version: int) -> Root | None:
        root = self._read_root(version_path(version))
        if root is not None and root.version != version:
            self._found.faults[version_path(version)] = f"is damaged: it holds version {root.version}"
            return None
        return root

    def _read_root(self, name: str) -> Root | None:
        with self._checking(name):
            with contextlib.suppress(CorruptDataError, FormatVersionError):
                return catalog.read_root(self._store, name)
            # Once more, for the fault without a reader's advice.
            return parse_root(self._store.read(name, limit=limits.MAX_ROOT_BYTES))
        return None

    def _read_index(self, root: Root) -> None:
        """Check a version's dictionaries and table, and note its chunks."""
        for name, size in root.dictionaries.items():
            if (path := dictionary_path(name)) not in self._found.sizes:
                with self._checking(path, size):
                    self._decoders[name] = frames.Decompressor(catalog.read_whole(self._store, path, size))
        contents = None
        with self._checking(root.table_path, root.table_size):
            contents = parse_table(root, catalog.read_whole(self._store, root.table_path, root.table_size))
        if contents is None:
            self._has_unknown_chunks = True
            return
        dictionaries = frozenset(root.dictionaries)
        for number, (first, last) in enumerate(itertools.pairwise(contents.chunk_starts.tolist())):
            name, blocks = chunk_path(contents.chunk_name(number)), contents.blocks[first:last]
            if (key := (name, blocks.tobytes())) not in self._chunks:
                size = int(blocks["size"].sum(dtype=np.int64))
                self._chunks[key] = _ChunkCheck(name, size, blocks.copy(), dictionaries)

    def _add_listed_chunks(self) -> None:
        """Note the chunks that a lost index may have named. They can be checked, as each name is a hash."""
        named = {name for name, _ in self._chunks}
        with contextlib.suppress(AccessError):
            for entry in self._store.list("chunks"):
                if _CHUNK_FILE.fullmatch(entry.name) and entry.name not in named:
                    self._chunks[entry.name, b""] = _ChunkCheck(entry.name, entry.size, None, frozenset())

    def _check_chunk(self, chunk: _ChunkCheck) -> int:
        with self._checking(chunk.name, chunk.size):
            data = memoryview(catalog.read_whole(self._store, chunk.name, chunk.size))
            for number, record in enumerate(() if chunk.blocks is None else chunk.blocks):
                block, data = data[: record["size"]], data[record["size"] :]
                try:
                    self._check_block(block, record, chunk.dictionaries)
                except CorruptDataError as error:
                    raise CorruptDataError(f"block {number}: {error}") from None
        return chunk.size

    def _check_block(self, block: memoryview, record: Any, dictionaries: frozenset[str]) -> None:
        """Check that a block is what its table says, and that all of it decompresses."""
        header = block[: record["header_size"]]
        checksums = int(frames.checksums([block])[0]), frames.checksum(header)
        if checksums != (int(record["checksum"]), int(record["header_checksum"])):
            raise CorruptDataError("its checksum is not the one in the table")
        data = BlockBytes([block], [0])
        for segment in parse_header(header, int(record["rows"]), len(block)).values():
            try:
                stored = data.checked_frames(segment.frames)
            except CorruptDataError:
                raise CorruptDataError(f"a frame of the column {segment.key!r} fails its checksum") from None
            if segment.coding and segment.coding not in dictionaries:
                raise CorruptDataError("it names a dictionary that the index does not")
            if decoder := self._decoders.get(segment.coding):  # none if raw, or if its dictionary is lost
                decoder.stream(stored, segment.raw_sizes)

    def _is_spoiled(self, version: int, root: Root | None) -> bool:
        faults = self._found.faults
        if root is None or version_path(version) in faults or root.table_path in faults:
            return True
        return not faults.keys().isdisjoint(catalog.read_contents(self._store, root).files())
